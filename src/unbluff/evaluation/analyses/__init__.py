"""The analyses of the PLI and LITO papers. Each takes an `Evaluator` and specs, and returns a `Run`."""

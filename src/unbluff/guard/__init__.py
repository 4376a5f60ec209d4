"""A guard combines a backend, a selector and a threshold, and states a bound on its error rate."""

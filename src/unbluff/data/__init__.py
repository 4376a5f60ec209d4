"""Question datasets from users' tables and from benchmarks, and the judge."""

"""Backends generate the candidate answers of a guard. `protocol.py` defines them, and `registry.py` lists them."""

"""The public functions, which combine the other packages. `unbluff` exports each of them."""

"""One worker's rows, and the backends that look them up and update them."""

"""Running bodies in supervised worker processes. Only `nursery` and `worker` run outside pytest."""

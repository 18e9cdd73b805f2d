"""Running bodies in supervised worker processes. Only `fork server` and `worker` run outside pytest."""

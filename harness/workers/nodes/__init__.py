"""One run over several nodes. torchrun starts it on each: the first runs pytest, and the others host ranks for it."""

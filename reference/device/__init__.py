"""What CANN does: streams, events, memory, captured graphs, collectives and kernels."""

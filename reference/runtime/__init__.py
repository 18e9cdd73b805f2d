"""What torch_npu does: streams, allocators, graphs, the graph tree and process groups."""

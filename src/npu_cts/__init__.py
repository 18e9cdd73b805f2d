"""A conformance suite for the runtime core of torch_npu."""

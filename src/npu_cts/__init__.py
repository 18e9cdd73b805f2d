"""A conformance suite for the runtime core of torch_npu."""

__version__ = "0.1.0"

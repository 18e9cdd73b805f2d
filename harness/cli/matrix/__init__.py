"""The suites on several releases of torch_npu, side by side."""

"""Starting a worker with exactly one allocator setting."""

MB = 1 << 20


def only(setting):
    """PyTorch's own variables reach the NPU's allocator too, so they are cleared."""
    return {"PYTORCH_NPU_ALLOC_CONF": setting, "PYTORCH_ALLOC_CONF": None, "PYTORCH_CUDA_ALLOC_CONF": None}

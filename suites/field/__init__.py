"""The smallest scenarios of faults that users of torch_npu have reported. Each shows that the right pattern is safe."""

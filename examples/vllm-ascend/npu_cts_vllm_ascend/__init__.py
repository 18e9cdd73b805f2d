"""What vLLM-Ascend compiles for a card, for the emulator of npu-cts.

`kernels` is the plugin, and runs in the emulator's server. `schemas` and `allocator` run in the engine.
"""

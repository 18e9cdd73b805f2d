"""Operators of your own for the emulator: npu-cts emulate --plugin my_operators -- python program.py"""

import torch

from npu_cts.operators import library_operator, operator


@operator("aclnnGeluMul", "tensor input, str approximate, out tensor out", types="float16 bfloat16 float32")
def gelu_mul(input: torch.Tensor, approximate: str) -> torch.Tensor:
    """CANN has this operator, and the emulator lacks it."""
    gate, value = input.float().chunk(2, -1)
    return torch.nn.functional.gelu(gate, approximate=approximate) * value


@library_operator("mylib::scaled_sum")
def scaled_sum(first: torch.Tensor, second: torch.Tensor, scale: float) -> torch.Tensor:
    """The program defines this operator, and its real kernel needs a card."""
    return (first + second) * scale

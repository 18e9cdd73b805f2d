"""A program that needs the operators in my_operators.py. It knows nothing of the emulator."""

import torch
import torch_npu


@torch.library.custom_op("mylib::scaled_sum", mutates_args=(), device_types="npu")
def scaled_sum(first: torch.Tensor, second: torch.Tensor, scale: float) -> torch.Tensor:
    raise RuntimeError("a real program launches its compiled kernel here")


@scaled_sum.register_fake
def _(first: torch.Tensor, second: torch.Tensor, scale: float) -> torch.Tensor:
    return torch.empty_like(first)


x = torch.zeros(1, 4, device="npu")
graph = torch.npu.NPUGraph()
with torch.npu.graph(graph):
    gated = torch_npu.npu_gelu_mul(x)
    result = scaled_sum(gated, gated, 0.25)

x.copy_(torch.tensor([[10.0, -10.0, 3.0, 3.0]]))
graph.replay()
print(result.abs().round().tolist())

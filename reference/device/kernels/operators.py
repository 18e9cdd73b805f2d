"""The operators whose CANN form is not simply torch's. A parameter `like` gets a meta tensor like the result."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
Dims = list[int] | None
_ROUNDING_MODES = (None, "trunc", "floor")
_SCATTER_MODES: tuple[dict[str, Any], ...] = ({}, {"reduce": "add"}, {"reduce": "multiply"})


def copy(source: Tensor) -> Tensor:
    return source.clone()  # The target may overlap it.


def copies(sources: Sequence[Tensor]) -> list[Tensor]:
    return [each.clone() for each in sources]


def arange(start: float, step: float, like: Tensor) -> Tensor:
    exact = isinstance(start, int) and isinstance(step, int)
    return torch.arange(like.numel(), dtype=torch.int64 if exact else torch.float64) * step + start


def linspace(start: float, end: float, steps: int) -> Tensor:
    return torch.linspace(start, end, steps, dtype=torch.float64)


def divide_and_round(self: Tensor, other: Tensor | float, mode: int) -> Tensor:
    return torch.div(self, other, rounding_mode=_ROUNDING_MODES[mode])


def gelu(self: Tensor, approximate: int = 1) -> Tensor:
    """The first version has no choice, and takes the tanh form whatever torch was asked for."""
    return torch.nn.functional.gelu(self, approximate="tanh" if approximate else "none")


def gelu_backward(grad: Tensor, self: Tensor) -> Any:
    return aten.gelu_backward(grad, self, approximate="tanh")


def all_equal(self: Tensor, other: Tensor) -> Tensor:
    return torch.tensor(torch.equal(self, other))


def all_of(self: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    return self.all(tuple(dims), keepdim) if dims else self.all()


def any_of(self: Tensor, dims: Dims, keepdim: bool) -> Tensor:
    return self.any(tuple(dims), keepdim) if dims else self.any()


def sum_as(self: Tensor, dims: Dims, keepdim: bool, like: Tensor) -> Tensor:
    return self.sum(dims, keepdim, dtype=like.dtype)


def mean_as(self: Tensor, dims: Dims, keepdim: bool, like: Tensor) -> Tensor:
    return self.mean(dims, keepdim, dtype=like.dtype)


def product_as(self: Tensor, dim: int | None = None, *, like: Tensor) -> Tensor:
    return self.prod(dtype=like.dtype) if dim is None else self.prod(dim, dtype=like.dtype)


def cumsum_as(self: Tensor, dim: int, like: Tensor) -> Tensor:
    return self.cumsum(dim, dtype=like.dtype)


def vector_norm(self: Tensor, order: float, dims: Dims, like: Tensor) -> Any:
    return torch.linalg.vector_norm(self.to(like.dtype), order, dims or None)


def scatter(self: Tensor, dim: int, index: Tensor, source: Any, reduction: int) -> Any:
    return self.scatter(dim, index.long(), source, **_SCATTER_MODES[reduction])


def index(self: Tensor, indices: Sequence[Tensor], like: Tensor) -> Any:
    return aten.index(self, _with_gaps(indices)) if like.numel() else torch.empty(like.shape)


def index_put(self: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> Any:
    return aten.index_put(self, _with_gaps(indices), values, accumulate)


def nonzero_by_dimension(self: Tensor) -> Tensor:
    return self.nonzero().T


def _with_gaps(indices: Sequence[Tensor]) -> list[Tensor | None]:
    """An empty tensor stands for a dimension that is taken whole."""
    return [each if each.numel() else None for each in indices]


def softmax_as(self: Tensor, dim: int, like: Tensor) -> Tensor:
    return self.softmax(dim, dtype=like.dtype)


def log_softmax_as(self: Tensor, dim: int, like: Tensor) -> Tensor:
    return self.log_softmax(dim, dtype=like.dtype)


def softmax_backward(grad: Tensor, result: Tensor, dim: int) -> Tensor:
    return result * (grad - (grad * result).sum(dim, keepdim=True))


def log_softmax_backward(grad: Tensor, result: Tensor, dim: int) -> Tensor:
    return grad - result.exp() * grad.sum(dim, keepdim=True)


def group_norm(self: Tensor, *settings: Any) -> Any:
    return aten.native_group_norm(self.contiguous(), *settings)


def batch_norm(*arguments: Any) -> list[Tensor | None]:
    """Outside training there are no moments to give."""
    return [each if each.numel() else None for each in aten.native_batch_norm(*arguments)]


def rms_norm(self: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    scale = (self.float().square().mean(tuple(range(-weight.dim(), 0)), keepdim=True) + eps).rsqrt()
    return self * scale * weight, scale


def layer_norm_backward(grad: Tensor, self: Tensor, shape: Sequence[int], *moments_and_weights: Tensor) -> Any:
    return aten.native_layer_norm_backward(
        grad.float(), self.float(), shape, *(each.float() for each in moments_and_weights), [True] * 3
    )

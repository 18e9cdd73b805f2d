"""Kernels: CPU torch on views of device memory, run when the scheduler gets to them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .memory import Memory, Span, TensorView
from .rounding import rounds
from .tasks import Kernel


def operator(
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    outputs: Sequence[TensorView],
) -> Kernel:
    """Call `function` with tensors in place of the views among its arguments, and store what it returns."""
    arguments, inexact = (tuple(args), dict(kwargs)), rounds(function.__name__)

    def work(memory: Memory) -> None:
        # The thread that happens to run the kernel must not lend it its autograd or dispatch modes.
        with torch.no_grad(), torch._C._DisableTorchDispatch():
            tensor_args, tensor_kwargs = tree_map_only(TensorView, memory.tensor, arguments)
            results = tree_leaves(function(*tensor_args, **tensor_kwargs))
            for output, result in zip(outputs, results, strict=True):
                memory.tensor(output).copy_(memory.rounded(result.to(output.dtype)) if inexact else result)

    reads = [leaf.span for leaf in tree_leaves(arguments) if isinstance(leaf, TensorView)]
    return Kernel(name, work, reads, [output.span for output in outputs])


def copy(target: int, source: Span) -> Kernel:
    return Kernel("copy", lambda memory: memory.copy(target, source), [source], [Span(target, source.size)])


def staged_copy(target: int, data: bytes) -> Kernel:
    """A copy from pageable memory, whose bytes are taken when it is issued."""
    return Kernel("copy", lambda memory: memory.write(target, data), [], [Span(target, len(data))])


def fill(target: Span, byte: int) -> Kernel:
    return Kernel("fill", lambda memory: memory.fill(target, byte), [], [target])

"""Turns a rule about which elements an operator's indices pick into the exact bytes that its task touches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy
import torch

from ..device.errors import Code, DeviceError, is_model_gap, require
from ..device.memory import Memory, TensorView
from ..device.spans import Offsets, Span, repeated, strided_span
from ..device.tasks import Kernel

_FEW_INDICES = 64
"""Python finds the extremes of this many more quickly than numpy starts to."""
Part = tuple[torch.Tensor, Any]
"""An argument or a view of one, and what would index the elements that are touched: numbers, slices and tensors."""
Rule = Callable[..., Iterable[Part]]
"""It gets the operator's arguments just before a run. A tensor of which it yields no part is touched whole."""


def narrow_by(kernel: Kernel, rule: Rule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    def narrow(memory: Memory) -> dict[Span, list[Span]]:
        homes: dict[int, tuple[TensorView, int]] = {}

        def loaded(value: Any) -> Any:
            if not isinstance(value, TensorView):
                return [loaded(member) for member in value] if isinstance(value, list | tuple) else value
            tensor = memory.tensor(value)
            homes[tensor.untyped_storage()._cdata] = value, tensor.data_ptr()
            return tensor

        parts: defaultdict[Span, list[Span]] = defaultdict(list)
        mentions: defaultdict[Span, int] = defaultdict(int)
        try:
            for part in rule(*loaded(args), **{name: loaded(value) for name, value in kwargs.items()}):
                is_pair = isinstance(part, tuple) and len(part) == 2 and isinstance(part[0], torch.Tensor)
                reason = "`touches` must yield pairs of an argument, or a view of one, and an index"
                require(is_pair and part[0].untyped_storage()._cdata in homes, reason, Code.NOT_MODELLED)
                tensor, index = part
                view, start = homes[tensor.untyped_storage()._cdata]
                parts[view.span] += _picked(tensor, view.address + tensor.data_ptr() - start, index)
                mentions[view.span] += 1
        except (DeviceError, IndexError, RuntimeError, ValueError) as error:
            if is_model_gap(error):
                raise
            return {}  # The indices do not fit, which the run itself will say.
        # A tensor that is given for two parameters may be read whole as the other.
        return {span: spans for span, spans in parts.items() if kernel.reads.count(span) <= mentions[span]}

    kernel.narrow = narrow
    # Some functions store the whole tensor back, which would undo another stream's write to other elements.
    kernel.is_thread_safe = kernel.is_thread_safe and set(kernel.reads).isdisjoint(kernel.writes)


def _picked(tensor: torch.Tensor, address: int, index: Any) -> list[Span]:
    keys = _one_key_for_each_axis(index if isinstance(index, tuple) else (index,), tensor.dim())
    item, offsets, shape, strides = tensor.itemsize, numpy.zeros((), numpy.int64), [], []
    for key, size, stride in zip(keys, tensor.shape, tensor.stride(), strict=True):
        if isinstance(key, slice):
            chosen = range(size)[key]
            address += chosen.start * stride * item
            shape.append(len(chosen))
            strides.append(stride * chosen.step)
            continue
        lowest, highest = _extremes(key)
        if lowest < -size or highest >= size:
            raise IndexError
        offsets = offsets + (key % size if lowest < 0 else key) * (stride * item)
    return repeated(strided_span(address, item, shape, strides), numpy.asarray(offsets))


def _extremes(key: Offsets) -> tuple[int, int]:
    if key.size > _FEW_INDICES:
        return key.min(), key.max()
    indices = key.ravel().tolist()
    return min(indices, default=0), max(indices, default=-1)


def _one_key_for_each_axis(index: Sequence[Any], rank: int) -> list[Any]:
    keys: list[Any] = []
    rest_at = None
    for key in index:
        if key is Ellipsis:
            rest_at = len(keys)
        elif isinstance(key, slice):
            keys.append(key)
        elif key is not None:
            array = key.numpy() if isinstance(key, torch.Tensor) else numpy.asarray(key)
            keys += array.nonzero() if array.dtype == bool else [array.astype(numpy.int64, copy=False)]
    rest_at = len(keys) if rest_at is None else rest_at
    return [*keys[:rest_at], *[slice(None)] * (rank - len(keys)), *keys[rest_at:]]

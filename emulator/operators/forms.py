"""A form is a call of an operator without its tensors' addresses. A program has few forms, and many addresses.

Decoding a call and binding its arguments cost more than a small kernel, so both are done once for each form.
"""

import functools
import struct
from collections.abc import Callable
from operator import add, itemgetter, mul
from typing import Any

import torch

from ..device.memory import Layout, Memory, TensorView
from ..device.rounding import rounds
from ..device.spans import Span
from ..device.tasks import Kernel
from ..protocol.decoding import address_fields, skip
from ..protocol.wire import Payload
from .binding import Arguments, plan_of
from .host_memory import GUARDED_FROM
from .kernels import loaded, store_results
from .registry import Operator, Role
from .touches import has_a_rule, only_overwrites

_new = tuple.__new__
_KEPT_FORMS = 4096
_START_BYTES = 40
"""So many bytes of a call hold most of its operator's name."""


class Form:
    def __init__(self, operator: Operator, given: Arguments, tensors: list[str]) -> None:
        """`tensors` names the parameters whose addresses each call brings."""
        plan = plan_of(operator)

        def numbers(*names: str) -> list[int]:
            return [tensors.index(name) for name in names if name in tensors]

        self.name, self.function, self.rounds = operator.name, plan.function, rounds(plan.function.__name__)
        self.given, self.tensors = given, tensors
        self.layouts: list[Layout] = [given[name].layout for name in tensors]
        self.args = [None if name in tensors else given[name] for name in plan.positional]
        self.kwargs = {name: given[name] for name in plan.keywords if name not in tensors}
        self.has_lists = any(isinstance(value, list) for value in given.values())
        if plan.wants_like:
            first = next(given[name] for name in plan.outputs if given[name] is not None)
            self.kwargs["like"] = torch.empty(first.shape, dtype=first.dtype, device="meta")
        self.positions = [(at, tensors.index(name)) for at, name in enumerate(plan.positional) if name in tensors]
        self.keywords = [(name, tensors.index(name)) for name in plan.keywords if name in tensors]
        self.outputs = [tensors.index(name) if name in tensors else None for name in plan.outputs]
        self.reads = numbers(*plan.positional, *plan.keywords, *plan.only_read)
        self.writes = numbers(*plan.outputs, *plan.updated, *plan.only_written)
        self.only_overwrites = only_overwrites(operator.name)
        self.extents = [(layout.size, layout.steps, None) for layout in self.layouts]
        self.pick_reads, self.pick_writes = _picker(self.reads), _picker(self.writes)
        only = self.outputs[0] if len(self.outputs) == 1 else None
        self.shape_of_only_result = self.layouts[only].shape if only is not None and self.layouts[only].size else None


def _picker(numbers: list[int]) -> Callable[[tuple[Span, ...]], tuple[Span, ...]]:
    if len(numbers) > 1:
        return itemgetter(*numbers)
    return itemgetter(slice(numbers[0], numbers[0] + 1) if numbers else slice(0))


class FormKernel(Kernel):
    is_thread_safe = is_pure = True
    _bound: tuple[int, list[Any], dict[str, Any], list[torch.Tensor | None]] | None = None
    """A kernel that runs again keeps its arguments and its targets, with the count of frees at which they were made."""
    _has_run = False

    def __init__(self, form: Form, addresses: list[int]) -> None:
        """Every small operator passes here, so this skips the base class's copies and Span's own constructor."""
        spans = tuple([_new(Span, (at, *extent)) for at, extent in zip(addresses, form.extents)])  # noqa: B905
        self.name, self._form, self._addresses = form.name, form, addresses
        self.reads, self.writes = form.pick_reads(spans), form.pick_writes(spans)
        if form.only_overwrites:
            self.reads = tuple([span for span in self.reads if span not in self.writes])

    @functools.cached_property
    def operands(self) -> Arguments:  # type: ignore[override]
        form = self._form
        places = zip(form.tensors, self._addresses, form.layouts, strict=True)
        return form.given | {name: TensorView(at, its.dtype, its.shape, its.strides) for name, at, its in places}

    def run(self, memory: Memory) -> None:
        form = self._form
        _, args, kwargs, targets = bound if (bound := self._bound) and bound[0] == memory.frees else self._bind(memory)
        if form.has_lists:  # A function may change a list that it is given.
            args, kwargs = loaded(args, memory), {name: loaded(value, memory) for name, value in kwargs.items()}
        result = form.function(*args, **kwargs)
        is_plain = type(result) is torch.Tensor and not (memory.rounded.is_perturbed or result.requires_grad)
        if is_plain and result.shape == form.shape_of_only_result and (target := targets[0]) is not None:
            if result is not target:
                target.copy_(result)
        else:
            store_results(memory, targets, result, form.rounds)

    def _bind(self, memory: Memory) -> tuple[int, list[Any], dict[str, Any], list[torch.Tensor | None]]:
        form = self._form
        tensors = list(map(memory.tensor_at, self._addresses, form.layouts))
        args, kwargs = form.args.copy(), form.kwargs
        for position, number in form.positions:
            args[position] = tensors[number]
        if form.keywords:
            kwargs = kwargs | {name: tensors[number] for name, number in form.keywords}
        bound = memory.frees, args, kwargs, [None if number is None else tensors[number] for number in form.outputs]
        if self._has_run:
            self._bound = bound
        self._has_run = True
        return bound


class Forms:
    """These are the forms of one process's calls."""

    def __init__(self) -> None:
        self._cuts: dict[tuple[int, bytes], dict[str, struct.Struct]] = {}
        """For calls of one size and start, these are the ways in which addresses have been found among the rest."""
        self._forms: dict[tuple[bytes, ...], tuple[Form, list[int]]] = {}

    def kernel_for(self, call: bytes) -> Kernel | None:
        """Return a kernel if the call's form is known. Each form has the sizes of its blobs, so no other cut fits."""
        for cut in self._cuts.get((len(call), call[:_START_BYTES]), {}).values():
            fields = cut.unpack(call)
            if found := self._forms.get(fields[::3]):
                form, item_sizes = found
                return FormKernel(form, list(map(add, fields[1::3], map(mul, fields[2::3], item_sizes))))
        return None

    def learn(self, call: bytes, operator: Operator, given: Arguments) -> Kernel | None:
        """Keep the call's form and return its kernel, unless that is a special one."""
        if not _has_forms(operator):
            return None
        payload, tensors, layout, cut_until = Payload(call), [], "=", 0
        payload.text()
        for parameter in operator.parameters:
            start = payload.position
            skip(parameter.kind, payload)
            if parameter.role is not Role.IGNORED and isinstance(given[parameter.name], TensorView):
                if (at := address_fields(call, start)) is None:
                    return None
                tensors.append(parameter.name)
                layout, cut_until = f"{layout}{at - cut_until}sqq", at + struct.calcsize("qq")
        form = Form(operator, given, tensors)
        if sum(form.layouts[number].size for number in form.reads + form.writes) >= GUARDED_FROM:
            return None
        if len(self._forms) >= _KEPT_FORMS:
            self._forms.clear()
            self._cuts.clear()
        cut = struct.Struct(f"{layout}{len(call) - cut_until}s")
        fields: tuple[Any, ...] = cut.unpack(call)
        self._cuts.setdefault((len(call), call[:_START_BYTES]), {})[cut.format] = cut
        self._forms[fields[::3]] = form, [its.dtype.itemsize for its in form.layouts]
        return FormKernel(form, [given[name].address for name in tensors])


@functools.cache
def _has_forms(operator: Operator) -> bool:
    """An operator's rules may look at addresses, and the other kinds have kernels of their own."""
    is_special = (
        operator.builds_kernel or operator.sized_by_data or operator.is_from_plugin or has_a_rule(operator.name)
    )
    has_lists = any(parameter.kind == "tensors" for parameter in operator.parameters)
    return not (is_special or has_lists or operator.rules or operator.exchange or operator.sums_over)

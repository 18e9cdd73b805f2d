"""Makes a kernel of an operator's entry in the table and its arguments."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple

import torch

from npu_cts.reference.device.errors import Code, require
from npu_cts.reference.device.kernels import flash_attention, kernels, operators, random_numbers
from npu_cts.reference.device.kernels.attention import Options, attention
from npu_cts.reference.device.memory import Memory, TensorView
from npu_cts.reference.device.tasks import Kernel

from ..decoding import decode, skip
from ..parameters import parameters_of
from ..wire import Payload
from .table import OPERATORS, SIZED_BY_DATA, UPDATABLE_OPERATORS

_OWN_MODULES = (operators, random_numbers, flash_attention)


class _Roles(NamedTuple):
    """What each parameter of an operator is for, by name."""

    positional: list[str]
    keywords: list[str]
    outputs: list[str]
    updated: list[str]


@functools.cache
def _roles_in(operator: str) -> _Roles:
    names = [each.name for each in parameters_of(OPERATORS[operator].parameters) if not each.name.startswith("_")]
    outputs = [each for each in names if each.partition("_")[0] == "out"]
    return _Roles(
        [each for each in names if each not in outputs and not each.endswith("=")],
        [each for each in names if each.endswith("=")],
        outputs or ["self"],
        [each for each in names if each.startswith("updated_")],
    )


def kernel_for(name: str, packed: bytes, result_shapes: dict[int, torch.Size]) -> Kernel:
    """An operator that is sized by its data leaves its shape in `result_shapes`, under its output's address."""
    payload, given = Payload(packed), {}
    for parameter in parameters_of(OPERATORS[name].parameters):
        if parameter.name[0] == "_":
            skip(parameter.kind, payload)
        else:
            given[parameter.name] = decode(parameter.kind, payload)
    if name in UPDATABLE_OPERATORS:
        return _attention(**given)

    roles = _roles_in(name)
    outputs = [given[each] for each in roles.outputs]
    outputs = outputs[0] if isinstance(outputs[0], list) else outputs
    args = [given[each] for each in roles.positional]
    kwargs = {each[:-1]: given[each] for each in roles.keywords}
    function, wants_like = function_named(OPERATORS[name].function)
    if name in SIZED_BY_DATA:
        return _sized_by_data(name, function, args, outputs[0], result_shapes)
    if wants_like:
        kwargs["like"] = torch.empty(outputs[0].shape, dtype=outputs[0].dtype, device="meta")
    kernel = kernels.operator(name, function, args, kwargs, outputs)
    for each in roles.updated:
        kernel.writes += (given[each].span,) if given[each] else ()
    return kernel


@functools.cache
def function_named(name: str) -> tuple[Callable[..., Any], bool]:
    """And whether it takes `like`."""
    if own := next((getattr(module, name) for module in _OWN_MODULES if hasattr(module, name)), None):
        return own, "like" in inspect.signature(own).parameters
    return getattr(torch, name, None) or getattr(torch.ops.aten, name), False


def _attention(
    query: TensorView, key: list[TensorView], value: list[TensorView], out: TensorView, **options: Any
) -> Kernel:
    modelled = Options(**{each.name: options.pop(each.name) for each in fields(Options)})
    used = [name for name, given in options.items() if given] + ["a list of keys"] * (len(key) != 1)
    require(not used, f"attention with {', '.join(used)} is not emulated", Code.NOT_MODELLED)
    return attention(query, key[0], value[0], out, modelled)


def _sized_by_data(
    name: str, function: Callable[..., Any], inputs: list[TensorView], out: TensorView, shapes: dict[int, torch.Size]
) -> Kernel:
    def work(memory: Memory) -> None:
        result = function(*map(memory.tensor, inputs))
        memory.tensor(out).view(-1)[: result.numel()] = result.flatten()
        shapes[out.address] = result.shape

    return Kernel(name, work, [each.span for each in inputs], [out.span])

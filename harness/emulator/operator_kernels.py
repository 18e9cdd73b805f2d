"""Makes a kernel of an operator's entry in the table and its arguments."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import torch

from npu_cts.reference.device import flash_attention, kernels, operators, random_numbers
from npu_cts.reference.device.attention import Options, attention
from npu_cts.reference.device.errors import Code, require
from npu_cts.reference.device.memory import Memory, TensorView
from npu_cts.reference.device.tasks import Kernel

from .decoding import decode, skip
from .operator_table import OPERATORS, SIZED_BY_DATA, UPDATABLE_OPERATORS
from .signatures import parameters_of
from .wire import Payload

_OWN_MODULES = (operators, random_numbers, flash_attention)


def kernel_for(name: str, packed: bytes, result_shapes: dict[int, torch.Size]) -> Kernel:
    """An operator that is sized by its data leaves its shape in `result_shapes`, under its output's address."""
    payload, given = Payload(packed), dict[str, Any]()
    for parameter in parameters_of(OPERATORS[name].parameters):
        if parameter.name.startswith("_"):
            skip(parameter.kind, payload)
        else:
            given[parameter.name] = decode(parameter.kind, payload)
    if name in UPDATABLE_OPERATORS:
        return _attention(**given)

    outputs = [given.pop(each) for each in list(given) if each.partition("_")[0] == "out"] or [given["self"]]
    outputs = outputs[0] if isinstance(outputs[0], list) else outputs
    args = [value for each, value in given.items() if not each.endswith("=")]
    kwargs = {each.removesuffix("="): value for each, value in given.items() if each.endswith("=")}
    function, wants_like = function_named(OPERATORS[name].function)
    if name in SIZED_BY_DATA:
        return _sized_by_data(name, function, args, outputs[0], result_shapes)
    if wants_like:
        kwargs["like"] = torch.empty(outputs[0].shape, dtype=outputs[0].dtype, device="meta")
    kernel = kernels.operator(name, function, args, kwargs, outputs)
    kernel.writes += tuple(view.span for each, view in given.items() if each.startswith("updated_") and view)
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

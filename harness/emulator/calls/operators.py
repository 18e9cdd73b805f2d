"""aclnn operators. Each is a pair of calls: one prepares a kernel, and the other launches it."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Any

import torch

from npu_cts.reference.device import kernels, random_numbers
from npu_cts.reference.device.attention import Options, attention
from npu_cts.reference.device.errors import Code, DeviceError, require
from npu_cts.reference.device.memory import TensorView
from npu_cts.reference.device.tasks import Kernel, Stream

from ..clients import Caller, serves
from ..dtypes import ACL_DTYPES
from ..signatures import OPERATORS, PREPARE, PREPARE_FOR_CAPTURE, UPDATABLE_OPERATORS

# No kernel needs scratch memory, but a captured operator is given some.
_CAPTURE_WORKSPACE_BYTES = 512


def acl_dtype(code: int) -> torch.dtype:
    require(code in ACL_DTYPES, f"data type {code} is not emulated", Code.NOT_MODELLED)
    dtype: torch.dtype = getattr(torch, ACL_DTYPES[code][0])
    return dtype


def _sum_as(self: torch.Tensor, dim: list[int] | None, keepdim: bool, dtype: int) -> torch.Tensor:
    return self.sum(dim, keepdim, dtype=acl_dtype(dtype))


def _copies(sources: list[torch.Tensor]) -> list[torch.Tensor]:
    return [each.clone() for each in sources]


_OWN_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "copies": _copies,
    "normal": random_numbers.normal,
    "uniform": random_numbers.uniform,
    "sum_as": _sum_as,
}


def _attention(
    query: TensorView, key: list[TensorView], value: list[TensorView], out: TensorView, **options: Any
) -> Kernel:
    modelled = Options(**{each.name: options.pop(each.name) for each in fields(Options)})
    used = [name for name, given in options.items() if given] + ["a list of keys"] * (len(key) != 1)
    require(not used, f"attention with {', '.join(used)} is not emulated", Code.NOT_MODELLED)
    return attention(query, key[0], value[0], out, modelled)


def _prepare(name: str, workspace_bytes: int, caller: Caller, /, **arguments: Any) -> tuple[int, Kernel]:
    function_name = OPERATORS[name].function
    if function_name == "attention":
        return workspace_bytes, _attention(**arguments)
    output = arguments.pop("out") if "out" in arguments else arguments["self"]
    function = _OWN_FUNCTIONS.get(function_name) or getattr(torch.ops.aten, function_name)
    return workspace_bytes, kernels.operator(
        name, function, (), arguments, output if isinstance(output, list) else [output]
    )


for _name in OPERATORS:
    serves(_name + PREPARE)(partial(_prepare, _name, 0))
for _name in UPDATABLE_OPERATORS:
    serves(_name + PREPARE_FOR_CAPTURE)(partial(_prepare, _name, _CAPTURE_WORKSPACE_BYTES))


@serves(*OPERATORS)
def launch(caller: Caller, executor: Kernel, stream: Stream) -> None:
    destroy_executor(caller, executor)
    caller.host.launch(stream, executor)


@serves("aclDestroyAclOpExecutor")
def destroy_executor(caller: Caller, executor: Kernel) -> None:
    caller.process.handles.forget(executor)


@serves("aclopCompileAndExecute", "aclopCompileAndExecuteV2")
def refuse_legacy_operator(caller: Caller, operator: str) -> None:
    """torch_npu falls back on this when it finds no aclnn symbol for an operator."""
    raise DeviceError(Code.NOT_MODELLED, f"operator {operator} is not emulated")

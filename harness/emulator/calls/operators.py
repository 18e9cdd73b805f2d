"""aclnn operators. The shim keeps their arguments, and sends them in batches with their launches."""

import struct
import traceback

from npu_cts.reference.device.errors import Code, DeviceError, is_model_gap
from npu_cts.reference.device.findings import Finding
from npu_cts.reference.device.kernels.kernels import with_workspace
from npu_cts.reference.device.memory import TensorView
from npu_cts.reference.device.spans import Span
from npu_cts.reference.device.tasks import Kernel, Stream

from ..clients import Caller, Process, serves
from ..decoding import decode
from ..operators.kernels import kernel_for
from ..operators.table import OPERATORS
from ..wire import Payload

_NAMES = tuple(OPERATORS)
_KEPT_KERNELS = 4096


def _kernel(process: Process, operator: int, arguments: bytes) -> Kernel:
    """A loop issues the same operators on the same blocks, and making a kernel costs more than a small one."""
    kernel = process.kernels.get((operator, arguments))
    if kernel is None:
        if len(process.kernels) >= _KEPT_KERNELS:
            process.kernels.clear()
        kernel = process.kernels[operator, arguments] = kernel_for(_NAMES[operator], arguments, process.result_shapes)
    return kernel


@serves("npu_cts_check_operator")
def check(caller: Caller, operator: int, arguments: bytes) -> int:
    """Return the size of the workspace: room for the result in float32."""
    try:
        return 2 * _kernel(caller.process, operator, arguments).writes[0].size
    except DeviceError as error:
        raise DeviceError(error.code, f"{_NAMES[operator]}: {error.reason}") from error


def launch_batch(caller: Caller, batch: Payload) -> bool:
    """Tells whether a stream is now full. The caller has gone on, so a refused launch can only fail its stream."""
    may_block, machine, is_full = bool(batch.word()), caller.host.machine, False
    with machine.lock:
        while batch:
            handle, workspace, operator = batch.word(), Span(batch.word(), batch.word()), batch.word()
            caller.process.current.line = decode("line", batch)
            arguments = batch.blob() or b""
            stream: Stream = caller.lookup("stream", handle)
            try:
                kernel = _kernel(caller.process, operator, arguments)
                caller.host.launch(stream, with_workspace(kernel, workspace) if workspace.size else kernel, may_block)
            except Exception as error:
                if stream.failure is None:
                    reason = error.reason if isinstance(error, DeviceError) else traceback.format_exc()
                    text = f"{_NAMES[operator]} on {stream.name}: {reason}"
                    is_ours = is_model_gap(error) or not isinstance(error, DeviceError)
                    machine.note(Finding("failure", text, is_model_gap=is_ours))
                    machine.abandon([stream], DeviceError(Code.TASK_FAILED, text))
            is_full = is_full or machine.is_full(stream)
    return is_full and not may_block


@serves("npu_cts_result_shape")
def result_shape(caller: Caller, out: TensorView) -> tuple[bytes, int]:
    shape = caller.process.result_shapes.pop(out.address, None)
    if shape is None:
        raise DeviceError(Code.INVALID_ARGUMENT, "no operator that has run has given this tensor a shape")
    return struct.pack(f"{len(shape)}q", *shape), len(shape)


@serves("aclopCompileAndExecute", "aclopCompileAndExecuteV2")
def refuse_legacy_operator(caller: Caller, operator: str) -> None:
    """torch_npu falls back on this when it finds no aclnn symbol for an operator."""
    raise DeviceError(Code.NOT_MODELLED, f"operator {operator} is not emulated")

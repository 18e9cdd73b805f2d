"""aclnn operators. The shim keeps their arguments, and sends them in batches with their launches.

A call travels as the operator's name and then its arguments.
"""

import base64
import pickle
import struct
import traceback
from types import SimpleNamespace

from ...device.collectives import Reduction
from ...device.errors import Code, DeviceError, is_model_gap, require
from ...device.findings import Finding, Origin
from ...device.memory import TensorView, round_up
from ...device.spans import Span
from ...device.tasks import Kernel, Stream
from ...operators import OPERATORS, kernels, plugins
from ...operators.binding import Arguments, arguments_of, check_shapes, kernel_for, outputs_of
from ...operators.element_types import check_combinations, check_types
from ...operators.exchanges import check_exchange, exchanging_task
from ...operators.limits import check_limits
from ...operators.missing import advice_for_misdeclared, advice_for_missing
from ...operators.plugin_kernels import call_plugin, plugin_kernel
from ...operators.registry import STAND_INS, STAND_INS_TOUCH, Operator
from ...protocol.wire import Payload, launches_in
from ..caller import Caller, serves
from . import posted
from .communicators import member_named

_WORKSPACE_STEP = 512
_REHEARSED_WORKSPACE = 16 << 20
"""Any operator may ask for a workspace on a card. On the 950, fills and multiplications ask for this much."""
_LEGACY = """CANN's legacy interface (aclop) is not emulated, and torch_npu runs this operator through it. \
The emulator lacks it, which says nothing about your program. torch_npu does so for an operator that has no aclnn \
form, for most operators on a tensor in an internal format, and for all with jit_compile=True. Some operators have an \
aclnn form only from CANN 9 on, or on the 950: try --cann 9.1.0."""


def _decoded(caller: Caller, call: bytes) -> tuple[Operator, Arguments]:
    plugins.load(caller.host.machine.config.plugins)
    payload = Payload(call)
    name = str(payload.text())
    if name not in OPERATORS:
        raise DeviceError(Code.NOT_MODELLED, advice_for_missing(name))
    if not payload:
        raise DeviceError(Code.NOT_MODELLED, advice_for_misdeclared(name))
    return OPERATORS[name], arguments_of(OPERATORS[name], payload)


@serves("npu_cts_check_operator")
def check(caller: Caller, call: bytes) -> int:
    """Refuse what cannot run, while the program is still at the line that asked. Return the workspace's size."""
    name = Payload(call).text()
    try:
        operator, given = _decoded(caller, call)
        config = caller.host.machine.config
        check_types(operator, given, config.chip_family)
        check_combinations(operator, given, config)
        check_shapes(operator, given)
        kernel_for(operator, given, caller.process.operators.result_shapes)
        check_limits(operator, given, config)
        if operator.sums_over:
            member_named(caller, given[operator.sums_over])
        if operator.exchange:
            check_exchange(operator, given, member_named(caller, given[operator.exchange.communicator]))
        least = _REHEARSED_WORKSPACE if caller.host.machine.config.rehearsed else 0
        return max(_workspace_bytes(operator, given), least)
    except DeviceError as error:
        raise DeviceError(error.code, f"{name}: {error.reason}" if name in OPERATORS else error.reason) from error


def _workspace_bytes(operator: Operator, given: Arguments) -> int:
    if operator.workspace is None:
        return 0
    if not operator.is_from_plugin:
        return round_up(operator.workspace(SimpleNamespace(**given)), _WORKSPACE_STEP)
    size = call_plugin(operator.workspace, SimpleNamespace(**given))
    require(
        isinstance(size, int) and size >= 0, f"the plugin asks for a workspace of {size!r} bytes", Code.NOT_MODELLED
    )
    return round_up(size, _WORKSPACE_STEP)


def launch_batch(caller: Caller, batch: bytes, may_block: bool) -> bool:
    """Tell whether a stream is now full. The caller has gone on, so a refused launch can only fail its stream."""
    process, streams = caller.process, dict[int, Stream]()
    launch = _launch if process.injector is None else _launch_watched
    known, run, last_handle = process.operators, list[tuple[Kernel, Origin | None]](), -1
    is_plain = process.injector is None and not may_block
    for handle, workspace, workspace_bytes, line, call in launches_in(batch):
        # A loop issues the same operators on the same blocks, and making a kernel costs more than a small one.
        kernel = known.kernel_for(call) if call and is_plain else None
        if run and (kernel is None or handle != last_handle):
            _launch_run(caller, streams[last_handle], run)
        if call is None:
            process.current.line = line
            if stream := posted.carry_out(caller, action=workspace_bytes, number=workspace, other=handle):
                streams[handle] = stream
            continue
        if handle != last_handle:
            streams[handle], last_handle = caller.lookup("stream", handle), handle
        if kernel is None:
            process.current.line = line
            launch(caller, streams[handle], call, workspace, workspace_bytes, may_block)
        else:
            run.append((_with_workspace(kernel, workspace, workspace_bytes) if workspace_bytes else kernel, line))
    if run:
        _launch_run(caller, streams[last_handle], run)
    return any(map(caller.host.machine.is_full, streams.values()))


def _launch_run(caller: Caller, stream: Stream, run: list[tuple[Kernel, Origin | None]]) -> None:
    """Launch kernels that follow one another on a stream, and empty the list."""
    for kernel, error in caller.host.launch_all(stream, run):
        _fail(caller, stream, kernel.name, error)
    run.clear()


def _launch_watched(caller: Caller, stream: Stream, call: bytes, workspace: int, size: int, may_block: bool) -> None:
    with caller.injecting(str(Payload(call).text()), {"stream": stream}):
        _launch(caller, stream, call, workspace, size, may_block)


def _launch(caller: Caller, stream: Stream, call: bytes, workspace: int, workspace_bytes: int, may_block: bool) -> None:
    try:
        if (kernel := caller.process.operators.kernel_for(call)) is None:
            _launch_anew(caller, stream, call, Span(workspace, workspace_bytes), may_block)
        else:
            caller.host.launch(stream, _with_workspace(kernel, workspace, workspace_bytes), may_block)
    except Exception as error:
        _fail(caller, stream, str(Payload(call).text()), error)


def _launch_anew(caller: Caller, stream: Stream, call: bytes, workspace: Span, may_block: bool) -> None:
    operator, given = _decoded(caller, call)
    if operator.exchange:
        member = member_named(caller, given[operator.exchange.communicator])
        caller.host.launch(stream, exchanging_task(operator, given, member), may_block)
        return
    known = caller.process.operators
    kernel = known.forms.learn(call, operator, given) or kernel_for(operator, given, known.result_shapes)
    if not operator.sums_over:
        known.keep(call, kernel)
    caller.host.launch(stream, _with_workspace(kernel, *workspace[:2]), may_block)
    if operator.sums_over:
        member = member_named(caller, given[operator.sums_over])
        for output in filter(None, outputs_of(operator, given)):
            caller.host.launch(stream, member.all_reduce(output, output, Reduction.SUM), may_block)


def _with_workspace(kernel: Kernel, address: int, size: int) -> Kernel:
    return kernels.with_workspace(kernel, Span(address, size)) if size else kernel


def _fail(caller: Caller, stream: Stream, name: str, error: Exception) -> None:
    if stream.failure is None:
        reason = error.reason if isinstance(error, DeviceError) else traceback.format_exc()
        text = f"{name} on {stream.name}: {reason}"
        is_ours = is_model_gap(error) or not isinstance(error, DeviceError)
        caller.host.machine.note(finding := Finding("failure", text, is_model_gap=is_ours))
        caller.host.machine.abandon([stream], DeviceError(Code.TASK_FAILED, text, finding))


@serves("npu_cts_result_shape")
def result_shape(caller: Caller, out: TensorView) -> tuple[bytes, int]:
    shape = caller.process.operators.result_shapes.pop(out.address, out.shape)
    return struct.pack(f"{len(shape)}q", *shape), len(shape)


@serves("npu_cts_launch_stand_in")
def launch_stand_in(caller: Caller, call: str, stream: Stream) -> None:
    """The client belongs to our own user, who could run any code here through a plugin too."""
    plugins.load(caller.host.machine.config.plugins)
    name, args, kwargs, outputs, written = pickle.loads(base64.b64decode(call))
    updated = list(kernels.views_in(written))
    kernel = plugin_kernel(name, STAND_INS[name], args, kwargs, outputs, updated, STAND_INS_TOUCH.get(name))
    caller.host.launch(stream, kernel)


@serves("npu_cts_refuse_legacy_operator")
def refuse_legacy_operator(caller: Caller) -> None:
    raise DeviceError(Code.NOT_MODELLED, _LEGACY)


@serves("npu_cts_launch_legacy_operator")
def launch_legacy_operator(caller: Caller, operator: str, source: int, target: int, size: int, stream: Stream) -> None:
    """Identity changes a tensor's format, which leaves its elements in order here.

    Any other fails its stream and not this call. After an error on its own thread torch_npu drops work in silence.
    """
    if operator == "Identity":
        caller.host.launch(stream, kernels.copy(target, Span(source, size)))
    else:
        _fail(caller, stream, operator, DeviceError(Code.NOT_MODELLED, _LEGACY))

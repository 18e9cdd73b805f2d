"""Turns a request into a call of its handler, and the handler's results into a reply."""

import struct
import traceback
from typing import Any

from ..device.errors import Code, DeviceError, require
from ..device.findings import Finding
from ..protocol.decoding import decode, skip
from ..protocol.failures import SIZING, TRITON_LAUNCH
from ..protocol.parameters import HANDLE_KINDS, Answer, Signature
from ..protocol.signatures import CALLS_IN_THE_STREAMS_CONTEXT, SIGNATURES
from ..protocol.wire import LAUNCH, SPOOL, Payload
from . import calls
from .caller import HANDLERS, Caller, serves
from .calls import posted

_RESULT_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f"}
_LAUNCH = Signature("the launch of an operator")
_OUTSIDE_THE_ORDER_OF_CALLS = frozenset({"npu_cts_callback_take", "npu_cts_callback_finish", "npu_cts_error_arrived"})
"""These are the shim's own, and must not be given the error of a launch."""


def answer(caller: Caller, index: int, payload: Payload) -> None:
    signature, text = _LAUNCH if index in (LAUNCH, SPOOL) else SIGNATURES[index], ""
    try:
        try:
            if signature.name not in _OUTSIDE_THE_ORDER_OF_CALLS:
                take_spool(caller, rewinds=index == SPOOL)
            if index == LAUNCH:
                calls.operators.launch_batch(caller, payload.rest(), may_block=True)
            elif index != SPOOL:
                text = _carry_out(caller, signature, payload)
        finally:
            starts_afresh = signature.name in posted.CALLS_THAT_END_A_PERMIT
            caller.process.spool.renew_permit(lambda: posted.may_post(caller), starts_afresh)
    except DeviceError as error:
        _refuse(caller, signature, error)
    except (EOFError, ConnectionError):
        raise
    except Exception:
        _refuse(caller, signature, DeviceError(Code.NOT_MODELLED, traceback.format_exc()))
    else:
        caller.done(0, text)


def take_spool(caller: Caller, rewinds: bool = False) -> None:
    """Queue the launches that wait in the spool."""

    def queue(journal: bytes, launches: bytes) -> bool:
        caller.process.journal.read(journal)
        return calls.operators.launch_batch(caller, launches, may_block=False)

    caller.process.spool.take(queue, rewinds)


@serves("npu_cts_error_arrived")
def note_error_arrived(caller: Caller, is_programs_call: bool) -> None:
    if caller.last_error and caller.last_error.finding:
        caller.host.machine.note_reached(caller.last_error.finding, "the program" if is_programs_call else "torch_npu")


def _refuse(caller: Caller, signature: Signature, error: DeviceError) -> None:
    text = error.reason if signature.name.startswith("npu_cts") else f"{signature.name}: {error.reason}"
    # A call may still be on its way when its process is killed, and then fails for no reason of interest.
    if error.code is Code.NOT_MODELLED and not caller.host.gone:
        # A gap is a finding, so that a case which expects an error cannot pass on this one.
        error.finding = Finding("failure", text, is_model_gap=True)
        caller.host.machine.note(error.finding)
    caller.last_error = error
    # HCCL has codes of its own, and the shim turns any of the runtime's into this one.
    is_foreign = signature.name.startswith("Hccl") and error.code >= Code.INVALID_PARAMETER
    code = Code.HCCL_INTERNAL if is_foreign else error.code
    # For a call from its task queue, torch_npu shows this text and not the status.
    caller.done(error.code, f"npu-cts emulator: {text} (error code is {code:d})")


def _carry_out(caller: Caller, signature: Signature, payload: Payload) -> str:
    require(signature.answer is not Answer.REFUSED, "this call is not emulated", Code.NOT_MODELLED)
    arguments, destinations = {}, []
    for parameter in signature.parameters:
        if parameter.is_result:
            destinations.append((parameter.kind, payload.word()))
        elif parameter.name.startswith("_"):
            skip(parameter.kind, payload)
        elif parameter.kind in HANDLE_KINDS:
            arguments[parameter.name] = caller.lookup(parameter.kind, payload.word())
        else:
            arguments[parameter.name] = decode(parameter.kind, payload)
    caller.process.current.line = arguments.pop("line", None)
    if signature.name in CALLS_IN_THE_STREAMS_CONTEXT:
        stream = arguments["stream"]
        reason = f"{stream.name} does not belong to this thread's device, {caller.device}"
        require(stream.track.card == caller.card, reason, Code.STREAM_CONTEXT)
    if caller.process.injector is None:
        results = HANDLERS[signature.name](caller, **arguments)
    else:
        with caller.injecting(_name_for_injections(signature, arguments), arguments):
            results = HANDLERS[signature.name](caller, **arguments)
    if signature.answer is Answer.TEXT:
        return str(results)
    results = (results,) if len(destinations) == 1 else results or ()
    for (kind, address), result in zip(destinations, results, strict=True):
        if address and result is not None:
            caller.wire.write(address, _encode(caller, kind, result))
    return ""


def _name_for_injections(signature: Signature, arguments: dict[str, Any]) -> str:
    """Some calls of the shim's own stand for one of CANN's."""
    if signature.name == "npu_cts_check_operator":
        return f"{Payload(arguments['call']).text()}{SIZING}"
    return TRITON_LAUNCH if signature.name == "npu_cts_launch_triton_kernel" else signature.name


def _encode(caller: Caller, kind: str, result: Any) -> bytes:
    if kind in HANDLE_KINDS:
        return struct.pack("Q", caller.process.handles.number_of(kind, result))
    return bytes(result) if kind == "bytes" else struct.pack(_RESULT_FORMATS[kind], result)

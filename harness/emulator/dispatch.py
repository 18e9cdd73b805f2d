"""Turns a request into a call of its handler, and the handler's results into a reply."""

import struct
import traceback
from typing import Any

from npu_cts.reference.device.errors import Code, DeviceError, require
from npu_cts.reference.device.findings import Finding

from . import calls
from .clients import HANDLERS, Caller
from .decoding import decode, skip
from .journal import read_journal
from .parameters import HANDLE_KINDS, Answer, Signature
from .signatures import CALLS_IN_THE_STREAMS_CONTEXT, SIGNATURES
from .wire import BATCH, JOURNAL, STREAM_IS_FULL, Payload

_RESULT_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f"}
_LAUNCH = Signature("the launch of an operator")


def answer(caller: Caller, index: int, payload: Payload) -> None:
    if index == JOURNAL:
        wants_reply = payload.word()
        read_journal(caller.process, payload.rest())
        if wants_reply:
            caller.wire.done(0)
        return
    signature, status, text = _LAUNCH if index == BATCH else SIGNATURES[index], 0, ""
    try:
        if index == BATCH:
            status = STREAM_IS_FULL * calls.operators.launch_batch(caller, payload)
        else:
            text = _carry_out(caller, signature, payload)
    except DeviceError as error:
        _refuse(caller, signature, error)
    except (EOFError, ConnectionError):
        raise
    except Exception:
        _refuse(caller, signature, DeviceError(Code.NOT_MODELLED, traceback.format_exc()))
    else:
        caller.done(status, text)


def _refuse(caller: Caller, signature: Signature, error: DeviceError) -> None:
    text = error.reason if signature.name.startswith("npu_cts") else f"{signature.name}: {error.reason}"
    if error.code is Code.NOT_MODELLED:
        # Kept, so that a case which expects an error cannot pass on this one.
        caller.host.machine.note(Finding("failure", text, is_model_gap=True))
    # HCCL has codes of its own, and the shim turns any of the runtime's into this one.
    is_foreign = signature.name.startswith("Hccl") and error.code > Code.HCCL_NOT_SUPPORTED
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
    results = HANDLERS[signature.name](caller, **arguments)
    if signature.answer is Answer.TEXT:
        return str(results)
    results = (results,) if len(destinations) == 1 else results or ()
    for (kind, address), result in zip(destinations, results, strict=True):
        if address and result is not None:
            caller.wire.write(address, _encode(caller, kind, result))
    return ""


def _encode(caller: Caller, kind: str, result: Any) -> bytes:
    if kind in HANDLE_KINDS:
        return struct.pack("Q", caller.process.handles.number_of(kind, result))
    return bytes(result) if kind == "bytes" else struct.pack(_RESULT_FORMATS[kind], result)

"""Turns a request into a call of its handler, and the handler's results into a reply."""

import struct
import traceback
from typing import Any

import torch

from npu_cts.reference.device.errors import Code, DeviceError, require
from npu_cts.reference.device.findings import Finding
from npu_cts.reference.device.memory import TensorView

from . import calls  # noqa: F401 - registers the handlers
from .calls.operators import acl_dtype
from .clients import HANDLERS, Caller
from .signatures import HANDLE_KINDS, REAL_TYPES, SIGNATURES, Answer, Signature
from .wire import Payload

_HCCL_INTERNAL_ERROR = 4
_RESULT_FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q", "f32": "f"}
# NCHW, NHWC, ND, NCDHW and NCL only name the axes. The other formats move elements about.
_PLAIN_FORMATS = (0, 1, 2, 30, 47)


def answer(caller: Caller, index: int, payload: Payload) -> None:
    signature = SIGNATURES[index]
    try:
        text = _carry_out(caller, signature, payload)
    except DeviceError as error:
        _refuse(caller, signature, error)
    except (EOFError, ConnectionError):
        raise
    except Exception:
        _refuse(caller, signature, DeviceError(Code.NOT_MODELLED, traceback.format_exc()))
    else:
        caller.wire.done(0, text)


def _refuse(caller: Caller, signature: Signature, error: DeviceError) -> None:
    text = f"{signature.name}: {error.reason}"
    if error.code is Code.NOT_MODELLED:
        # Kept, so that a case which expects an error cannot pass on this one.
        caller.host.machine.note(Finding("failure", text))
    status = _HCCL_INTERNAL_ERROR if signature.name.startswith("Hccl") else error.code
    caller.wire.done(status, f"npu-cts emulator: {text}")


def _carry_out(caller: Caller, signature: Signature, payload: Payload) -> str:
    require(signature.answer is not Answer.REFUSED, "this call is not emulated", Code.NOT_MODELLED)
    arguments, destinations = {}, []
    for parameter in signature.parameters:
        if parameter.is_result:
            destinations.append((parameter.kind, payload.word()))
        elif parameter.name.startswith("_"):
            payload.blob() if parameter.kind in _BLOB_DECODERS else payload.word()
        else:
            arguments[parameter.name] = _decode(caller, parameter.kind, payload)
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


def _decode(caller: Caller, kind: str, payload: Payload) -> object:
    if kind in _BLOB_DECODERS:
        blob = payload.blob()
        return None if blob is None else _BLOB_DECODERS[kind](blob)
    if kind in REAL_TYPES:
        return payload.real()
    word = payload.word(signed=kind.startswith("i"))
    if kind == "stream" and word == 0:
        return caller.default_stream
    if kind in HANDLE_KINDS:
        return caller.process.handles.lookup(kind, word)
    return bool(word) if kind == "bool" else word


def _ints(blob: bytes) -> list[int]:
    return list(memoryview(blob).cast("q"))


def _tensor(blob: bytes) -> TensorView:
    code, layout, storage, offset, *sizes = _ints(blob)
    require(layout in _PLAIN_FORMATS, f"tensor format {layout} is not emulated", Code.NOT_MODELLED)
    dtype, rank = acl_dtype(code), len(sizes) // 2
    return TensorView(storage + offset * dtype.itemsize, dtype, tuple(sizes[:rank]), tuple(sizes[rank:]))


def _tensors(blob: bytes) -> list[TensorView | None]:
    payload = Payload(blob)
    members = []
    while payload:
        member = payload.blob()
        members.append(None if member is None else _tensor(member))
    return members


def _scalar(blob: bytes) -> object:
    dtype = acl_dtype(Payload(blob).word())
    return torch.frombuffer(bytearray(blob[8:]), dtype=dtype).item()


_BLOB_DECODERS: dict[str, Any] = {
    "str": lambda blob: blob.decode(errors="surrogateescape"),
    "ints": _ints,
    "tensor": _tensor,
    "tensors": _tensors,
    "scalar": _scalar,
}

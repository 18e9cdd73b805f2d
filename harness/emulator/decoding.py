"""The values of a request's parameters, but for handles, which only their process can look up."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch

from npu_cts.reference.device.errors import Code, DeviceError
from npu_cts.reference.device.memory import TensorView

from .dtypes import ACL_DTYPES
from .wire import Payload, origin_in

# NCHW, NHWC, ND, NCDHW and NCL only name the axes. The other formats move elements about.
_PLAIN_FORMATS = (0, 1, 2, 30, 47)
_SCALAR_FORMATS = {torch.float64: "d", torch.int64: "q", torch.bool: "?"}


def decode(kind: str, payload: Payload) -> Any:
    if kind in _BLOB_DECODERS:
        blob = payload.blob()
        return None if blob is None else _BLOB_DECODERS[kind](blob)
    if kind.startswith("f"):
        return payload.real()
    word = payload.word(signed=kind.startswith("i"))
    return bool(word) if kind in ("bool", "in_python") else word


def skip(kind: str, payload: Payload) -> None:
    payload.blob() if kind in _BLOB_DECODERS else payload.word()


def _dtype(code: int) -> torch.dtype:
    if code not in ACL_DTYPES:
        raise DeviceError(Code.NOT_MODELLED, f"data type {code} is not emulated")
    dtype: torch.dtype = getattr(torch, ACL_DTYPES[code][0])
    return dtype


def _ints(blob: bytes) -> list[int]:
    return list(memoryview(blob).cast("q"))


@functools.lru_cache(maxsize=4096)
def _tensor(blob: bytes) -> TensorView:
    code, layout, storage, offset, *sizes = _ints(blob)
    if layout not in _PLAIN_FORMATS:
        raise DeviceError(Code.NOT_MODELLED, f"tensor format {layout} is not emulated")
    dtype, rank = _dtype(code), len(sizes) // 2
    return TensorView(storage + offset * dtype.itemsize, dtype, tuple(sizes[:rank]), tuple(sizes[rank:]))


def _tensors(blob: bytes) -> list[object]:
    payload = Payload(blob)
    members = []
    while payload:
        members.append(decode("tensor", payload))
    return members


@functools.lru_cache(maxsize=4096)
def _scalar(blob: bytes) -> object:
    dtype = _dtype(Payload(blob).word())
    if dtype in _SCALAR_FORMATS:
        return struct.unpack_from(_SCALAR_FORMATS[dtype], blob, 8)[0]
    return torch.frombuffer(bytearray(blob[8:]), dtype=dtype).item()


def _text(blob: bytes) -> str:
    return blob.decode(errors="surrogateescape")


_BLOB_DECODERS: dict[str, Callable[[bytes], object]] = {
    "str": _text,
    "line": origin_in,
    "arguments": bytes,
    "ints": _ints,
    "tensor": _tensor,
    "tensors": _tensors,
    "scalar": _scalar,
}

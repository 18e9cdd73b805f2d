"""HCCL."""

import secrets
import struct
from collections.abc import Iterable

import torch

from npu_cts.reference.device.collectives import Communicator, Member, Reduction
from npu_cts.reference.device.errors import Code, require
from npu_cts.reference.device.memory import TensorView
from npu_cts.reference.device.tasks import Stream, Task

from ..clients import Caller, serves
from ..dtypes import HCCL_DTYPES

_ROOT_INFO_BYTES = 4108
_TRANSFER = struct.Struct("iQQiI")
"""An HcclSendRecvItem: whether it receives, address, count, data type and peer."""


@serves("HcclGetRootInfo")
def new_root(caller: Caller) -> bytes:
    return secrets.token_hex(16).encode().ljust(_ROOT_INFO_BYTES, b"\0")


@serves("HcclCommInitRootInfo", "HcclCommInitRootInfoConfig")
def join(caller: Caller, size: int, root: str, rank: int) -> Member:
    communicator = caller.process.communicators.setdefault(root, Communicator(size))
    return communicator.join(caller.host, rank, size, caller.card)


@serves("HcclGetCommAsyncError")
def link_error(caller: Caller, member: Member) -> int:
    """The model has no links to fail. A lost rank fails the streams that wait for it."""
    return 0


@serves("HcclCommDestroy")
def leave(caller: Caller, member: Member) -> None:
    caller.process.handles.forget(member)


def _buffer(address: int, count: int, code: int) -> TensorView:
    require(code in HCCL_DTYPES, f"HCCL data type {code} is not emulated", Code.NOT_MODELLED)
    return TensorView(address, getattr(torch, HCCL_DTYPES[code]), (count,), (1,))


def _launch(caller: Caller, member: Member, stream: Stream, kind: str, task: Task) -> None:
    member.communicator.build_links(member.rank, kind, task)
    caller.host.launch(stream, task)


@serves("HcclAllReduce")
def all_reduce(
    caller: Caller,
    source: int,
    target: int,
    count: int,
    dtype: int,
    reduction: int,
    member: Member,
    stream: Stream,
) -> None:
    buffers = _buffer(source, count, dtype), _buffer(target, count, dtype)
    _launch(caller, member, stream, "all_reduce", member.all_reduce(*buffers, Reduction(reduction)))


@serves("HcclAllGather")
def all_gather(
    caller: Caller, source: int, target: int, count: int, dtype: int, member: Member, stream: Stream
) -> None:
    gathered = _buffer(target, count * member.communicator.size, dtype)
    _launch(caller, member, stream, "all_gather", member.all_gather(_buffer(source, count, dtype), gathered))


@serves("HcclReduce")
def reduce(
    caller: Caller,
    source: int,
    target: int,
    count: int,
    dtype: int,
    reduction: int,
    root: int,
    member: Member,
    stream: Stream,
) -> None:
    buffers = _buffer(source, count, dtype), _buffer(target, count, dtype)
    _launch(caller, member, stream, "reduce", member.reduce(*buffers, Reduction(reduction), root))


@serves("HcclReduceScatter")
def reduce_scatter(
    caller: Caller, source: int, target: int, count: int, dtype: int, reduction: int, member: Member, stream: Stream
) -> None:
    buffers = _buffer(source, count * member.communicator.size, dtype), _buffer(target, count, dtype)
    _launch(caller, member, stream, "reduce_scatter", member.reduce_scatter(*buffers, Reduction(reduction)))


@serves("HcclScatter")
def scatter(
    caller: Caller, source: int, target: int, count: int, dtype: int, root: int, member: Member, stream: Stream
) -> None:
    buffers = _buffer(source, count * member.communicator.size, dtype), _buffer(target, count, dtype)
    _launch(caller, member, stream, "scatter", member.scatter(*buffers, root))


def _pieces(address: int, counts: Iterable[int], offsets: Iterable[int], dtype: int) -> list[TensorView]:
    item_bytes = _buffer(address, 0, dtype).dtype.itemsize
    return [_buffer(address + offset * item_bytes, count, dtype) for count, offset in zip(counts, offsets, strict=True)]


@serves("HcclAlltoAll")
def all_to_all(
    caller: Caller, source: int, count: int, dtype: int, target: int, member: Member, stream: Stream
) -> None:
    layout = [count] * member.communicator.size, [rank * count for rank in member.everyone], dtype
    _launch(caller, member, stream, "all_to_all", member.all_to_all(_pieces(source, *layout), _pieces(target, *layout)))


@serves("HcclAlltoAllV")
def uneven_all_to_all(caller: Caller, dtype: int, member: Member, stream: Stream, **addresses: int) -> None:
    def numbers(name: str) -> memoryview:
        return memoryview(caller.wire.read(addresses[name], 8 * member.communicator.size)).cast("Q")

    sources, targets = (
        _pieces(addresses[side], numbers(f"{side}_counts"), numbers(f"{side}_offsets"), dtype)
        for side in ("source", "target")
    )
    _launch(caller, member, stream, "all_to_all", member.all_to_all(sources, targets))


@serves("HcclBatchSendRecv")
def transfer_batch(caller: Caller, items: int, count: int, member: Member, stream: Stream) -> None:
    tasks = [
        (member.receive if receives else member.send)(_buffer(address, elements, dtype), peer, batched=True)
        for receives, address, elements, dtype, peer in _TRANSFER.iter_unpack(
            caller.wire.read(items, count * _TRANSFER.size)
        )
    ]
    caller.host.launch_side_by_side(stream, tasks)


@serves("HcclBroadcast")
def broadcast(caller: Caller, buffer: int, count: int, dtype: int, root: int, member: Member, stream: Stream) -> None:
    _launch(caller, member, stream, "broadcast", member.broadcast(_buffer(buffer, count, dtype), root))


@serves("HcclSend")
def send(caller: Caller, buffer: int, count: int, dtype: int, peer: int, member: Member, stream: Stream) -> None:
    caller.host.launch(stream, member.send(_buffer(buffer, count, dtype), peer))


@serves("HcclRecv")
def receive(caller: Caller, buffer: int, count: int, dtype: int, peer: int, member: Member, stream: Stream) -> None:
    caller.host.launch(stream, member.receive(_buffer(buffer, count, dtype), peer))

"""Reads the shim's journal: the blocks, pools and streams that torch_npu deals out without telling CANN."""

import struct
from enum import IntEnum

from npu_cts.reference.device.checker.blocks import BlockEvent
from npu_cts.reference.device.spans import Span

from .clients import Process
from .wire import Payload, origin_in

_WORDS = struct.Struct("6Q")


class _Entry(IntEnum):
    BLOCK_MADE = 0
    BLOCK_FREED = 1
    STREAM_MADE = 2
    POOL_SEGMENT = 3
    POOLS_LISTED = 4


def read_journal(process: Process, journal: Payload) -> None:
    host, segments = process.host, process.pool_segments
    with host.machine.lock:
        while journal:
            kind, moment, device, address, size, other = _WORDS.unpack(journal.take(_WORDS.size))
            origin = origin_in(blob) if (blob := journal.blob()) else None
            if kind == _Entry.BLOCK_MADE:
                host.note_block(device, BlockEvent(moment, address, size, process.handles.get(other), origin))
            elif kind == _Entry.BLOCK_FREED:
                host.note_block(device, BlockEvent(moment, address, None, None, origin))
            elif kind == _Entry.STREAM_MADE and origin and (stream := process.handles.get(other)):
                host.name_stream(stream, f"the stream made at {origin.line}")
            elif kind == _Entry.POOL_SEGMENT:
                segments.append((Span(address, size), other))
            elif kind == _Entry.POOLS_LISTED:
                host.note_pools(segments)
                segments.clear()

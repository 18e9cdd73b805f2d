"""Reads the shim's journal: the blocks, pools and streams that torch_npu deals out without telling CANN."""

import struct

from npu_cts.reference.device.checker.blocks import BlockEvent
from npu_cts.reference.device.spans import Span

from .clients import Process
from .wire import ABSENT, origin_at

_ENTRY = struct.Struct("7Q")
"""The last word is the size of the place that follows."""
_MOMENT_BYTES = 8
_BLOCK_MADE, _BLOCK_FREED, _STREAM_MADE, _POOL_SEGMENT, _POOLS_LISTED, _CAPTURE_POOL = range(6)


def read_journal(process: Process, journal: bytes) -> None:
    """Every operator with a result makes two entries, so this is written for speed."""
    host, streams, at = process.host, process.handles.get, 0
    with host.machine.lock:
        while at < len(journal):
            kind, moment, device, address, size, other, place_bytes = _ENTRY.unpack_from(journal, at)
            at += _ENTRY.size
            origin = None
            if place_bytes != ABSENT:
                origin = origin_at(journal[at + _MOMENT_BYTES : at + place_bytes])
                at += place_bytes
            if kind == _BLOCK_MADE:
                host.note_block(device, BlockEvent(moment, address, size, streams(other), origin))
            elif kind == _BLOCK_FREED:
                host.note_block(device, BlockEvent(moment, address, None, None, origin))
            elif kind == _STREAM_MADE and origin and (stream := streams(other)):
                host.name_stream(stream, f"the stream made at {origin.line}")
            elif kind == _POOL_SEGMENT:
                process.pool_segments.append((Span(address, size), other))
            elif kind == _POOLS_LISTED:
                host.note_pools(process.pool_segments)
                process.pool_segments.clear()
            elif kind == _CAPTURE_POOL:
                host.note_pool_of_next_capture(other or None)

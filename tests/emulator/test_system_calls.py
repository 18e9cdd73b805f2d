"""System calls and C's streams on pinned memory work in full under the checker, and an early one is a race."""

import ctypes
import faulthandler
import mmap
import os
import platform
import signal
import socket
import struct
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

from npu_cts.emulator.checker.pinned import MAX_WATCHES

ROW_BYTES = 6000
"""Two rows share a page, and a row is larger than the buffer of C's streams."""


def through_stream(name, file, row):
    c = ctypes.CDLL(None)
    c.fdopen.restype = ctypes.c_void_p
    stream = ctypes.c_void_p(c.fdopen(os.dup(file.fileno()), b"r+b"))
    moved = getattr(c, name)(ctypes.c_void_p(row.ctypes.data), ctypes.c_size_t(1), ctypes.c_size_t(len(row)), stream)
    c.fclose(stream)
    return moved


def from_socket(file, receive):
    near, far = socket.socketpair()
    with near, far:
        far.sendall(file.read())
        return receive(near)


def to_socket(file, send):
    near, far = socket.socketpair()
    with near, far:
        return file.write(far.recv(send(near), socket.MSG_WAITALL))


def without_the_c_library(number, *arguments):
    """The code moves a number and three arguments to the registers of a system call on x86_64, and makes the call."""
    with mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_WRITE | mmap.PROT_EXEC | mmap.PROT_READ) as code:
        code.write(bytes.fromhex("4889f8 4889f7 4889d6 4889ca 0f05 c3"))
        call = ctypes.CFUNCTYPE(*[ctypes.c_long] * 5)(ctypes.addressof(ctypes.c_char.from_buffer(code)))
        return call(number, *arguments)


def in_a_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


INTO_MEMORY = {
    "read": lambda file, row: file.readinto(row),
    "readv": lambda file, row: os.readv(file.fileno(), [row[:9], row[9:]]),
    "preadv": lambda file, row: os.preadv(file.fileno(), [row], 0),
    "fread": lambda file, row: through_stream("fread", file, row),
    "recv": lambda file, row: from_socket(file, lambda end: end.recv_into(row, 0, socket.MSG_WAITALL)),
    "recvmsg": lambda file, row: from_socket(file, lambda end: end.recvmsg_into([row], 0, socket.MSG_WAITALL)[0]),
}
OUT_OF_MEMORY = {
    "write": lambda file, row: file.write(row),
    "pwrite": lambda file, row: os.pwrite(file.fileno(), row, 0),
    "writev": lambda file, row: os.writev(file.fileno(), [row[:9], row[9:]]),
    "fwrite": lambda file, row: through_stream("fwrite", file, row),
    "tofile": lambda file, row: row.tofile(file) or len(row),
    "send": lambda file, row: to_socket(file, lambda end: end.send(row)),
    "sendmsg": lambda file, row: to_socket(file, lambda end: end.sendmsg([row])),
}
if platform.machine() == "x86_64":
    INTO_MEMORY["raw read"] = lambda file, row: without_the_c_library(0, file.fileno(), row.ctypes.data, len(row))
    INTO_MEMORY["raw read in a thread"] = lambda *arguments: in_a_new_thread(INTO_MEMORY["raw read"], *arguments)
    OUT_OF_MEMORY["raw write"] = lambda file, row: without_the_c_library(1, file.fileno(), row.ctypes.data, len(row))
CALLS = INTO_MEMORY | OUT_OF_MEMORY


def transfer(npu, name, row):
    """A copy of row 1 is pending."""
    ring, on_card = torch.ones(2, ROW_BYTES, dtype=torch.uint8).pin_memory(), torch.ones(ROW_BYTES).byte().npu()
    with tempfile.TemporaryFile(buffering=0) as file:
        os.pwrite(file.fileno(), b"\7" * ROW_BYTES, 0)
        target, source = (on_card, ring[1]) if name in INTO_MEMORY else (ring[1], on_card)
        target.copy_(source, non_blocking=True)  # copy
        assert CALLS[name](file, ring[row].numpy()) == ROW_BYTES
        npu.synchronize()
        assert os.pread(file.fileno(), ROW_BYTES, 0) == ring[row].numpy().tobytes()


def test_a_call_moves_every_byte_and_races_only_on_the_bytes_of_the_copy(found_in):
    found = {name: [found_in(transfer, name, row) for row in (0, 1)] for name in CALLS}
    assert found == {name: [[], ["race copy"]] for name in CALLS}


def test_each_line_that_touches_a_pending_copy_is_reported(findings_of, mark_at):
    def touch(pinned):
        pinned[0].item()  # first
        pinned.numpy().sum()  # second
        pinned[1] = 5  # third

    def body(npu, in_a_thread):
        pinned = torch.ones(8).npu().to("cpu", non_blocking=True)
        thread = threading.Thread(target=touch, args=[pinned])
        (thread.start(), thread.join()) if in_a_thread else thread.run()

    for in_a_thread in (False, True):
        (race,) = findings_of(body, in_a_thread)
        named = [race.accesses, *race.likewise]
        assert [mark_at(second.issued_at) for _, second in named] == ["first", "second", "third"]


def test_a_busy_neighbour_on_its_page_does_not_end_the_watch_of_a_copy(found_in):
    def body(npu):
        page = torch.zeros(1024).pin_memory()
        page[:8].copy_(torch.ones(8).npu(), non_blocking=True)  # copy
        array = page.numpy()
        for _ in range(1100):
            array[8] += 1
        array[16:] = numpy.arange(1008)
        assert (array[8], array[16:].tolist()) == (1100, list(range(1008)))
        array[0].item()  # read

    assert found_in(body) == ["race copy read"]


def test_the_programs_own_handler_and_mask_of_signals_change_nothing(found_in):
    def body(npu):
        page = torch.zeros(16).pin_memory()
        page[:8].copy_(torch.ones(8).npu(), non_blocking=True)
        faulthandler.disable()
        faulthandler.enable(2)
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        assert page[8:].add_(1).tolist() == [1] * 8

    assert found_in(body) == []


def through_a_ring(operation, file, row):
    """Have io_uring do one operation, and return its result, or None if the kernel gives no ring."""
    call, parameters = ctypes.CDLL(None).syscall, (ctypes.c_uint32 * 30)()
    if (ring := call(425, 1, parameters)) < 0:
        return None
    tail_at, result_at = parameters[11], parameters[25] + 8
    with mmap.mmap(ring, 64, offset=0x10000000) as entry, mmap.mmap(ring, result_at + 8) as queues:
        struct.pack_into("BxxxiQQI", entry, 0, operation, file.fileno(), 0, row.ctypes.data, len(row))
        struct.pack_into("I", queues, tail_at, 1)
        assert call(426, ring, 1, 1, 1, None, None) == 1
        return struct.unpack_from("i", queues, result_at)[0]


def test_io_uring_moves_every_byte_and_a_ring_that_moves_none_weakens_no_watch(found_in):
    def body(npu, operation, moved):
        rows = torch.ones(2, 64, dtype=torch.uint8).pin_memory()
        rows[1].copy_(torch.ones(64).byte().npu(), non_blocking=True)  # copy
        with open("/dev/zero", "rb") as zeros:
            if (result := through_a_ring(operation, zeros, rows[0].numpy())) is None:
                pytest.skip("this kernel has no io_uring")
        assert (result, rows[0].tolist().count(0)) == (moved, moved)
        if not moved:
            rows[1].tolist()  # read

    nothing, read = 0, 22
    assert [found_in(body, nothing, 0), found_in(body, read, 64)] == [["race copy read"], []]


@pytest.mark.long
def test_a_watch_that_is_dropped_gives_a_warning(found_in):
    def body(npu, copies):
        pinned, on_card = torch.zeros(copies, 1).pin_memory(), torch.zeros(1).npu()
        for row in pinned:
            on_card.copy_(row, non_blocking=True)  # copy

    assert [found_in(body, MAX_WATCHES + more) for more in (0, 1)] == [[], ["warning copy"]]

"""Probes of streams, events, flags and copies."""

import ctypes
import os
import subprocess
import time

from npu_cts.reference.device.errors import Code
from npu_cts.reference.device.stacks import Platform

from ..support.cards import VISIBLE_VARIABLE
from ..support.interpreter import module_command
from ..targets import cann
from . import child
from .probe import HELD, NOT_HELD, RETURNED, WAITED, code, held_or_not, probe, waited_or_not

_TASKS_THAT_CASES_QUEUE = 1500
_MORE_THAN_ANY_QUEUE = 10_000
_SECONDS_FOR_A_KILLED_PROCESS = 30


def _support_for_value_waits(platform: Platform) -> str | None:
    if not platform.exports_value_waits:
        return None
    return code(0 if platform.has_value_waits else Code.NOT_SUPPORTED)


@probe("cann.value-wait-support", _support_for_value_waits)
def value_wait_support() -> str:
    flag, stream = cann.new_word(), cann.new_stream()
    status = cann.status_of("aclrtValueWrite", flag, 1, 0, stream)
    cann.synchronize(stream)
    return code(status)


@probe("cann.value-wait-holds", HELD, "value-wait")
def value_wait_holds() -> str:
    stream = cann.new_stream()
    with cann.gate(stream):
        seen = held_or_not(cann.stays_busy(stream))
    cann.synchronize(stream)
    return seen


@probe("cann.flag-follows-work", HELD, "value-wait")
def flag_follows_work() -> str:
    flag, writer, waiter = cann.new_word(), cann.new_stream(), cann.new_stream()
    with cann.gate(writer):
        cann.set_flag(flag, writer)
        cann.wait_for_flag(flag, waiter)
        seen = held_or_not(cann.stays_busy(waiter))
    cann.synchronize(waiter)
    return seen


@probe("cann.flag-cycle", HELD, "value-wait")
def flag_cycle() -> str:
    flags, streams, rescuer = (
        [cann.new_word(), cann.new_word()],
        [cann.new_stream(), cann.new_stream()],
        cann.new_stream(),
    )
    for stream, awaited, other in zip(streams, flags, reversed(flags), strict=True):
        cann.wait_for_flag(awaited, stream)
        cann.set_flag(other, stream)
    seen = held_or_not(all(map(cann.stays_busy, streams)))
    cann.set_flag(flags[0], rescuer)
    for stream in streams:
        cann.synchronize(stream)
    return seen


@probe("cann.wait-keeps-its-record", NOT_HELD, "value-wait")
def wait_keeps_its_record() -> str:
    early, late, waiter = (cann.new_stream() for _ in range(3))
    with cann.gate(late):
        with cann.gate(early):
            cann.wait_event(waiter, event := cann.recorded_event(early))
            cann.call("aclrtRecordEvent", event, late)
        seen = held_or_not(cann.stays_busy(waiter))
    cann.call("aclrtSynchronizeDevice")
    return seen


def _wait_on_another_card(flags: int) -> str:
    recording = cann.new_stream()
    with cann.gate(recording):
        event = cann.recorded_event(recording, flags)
        cann.call("aclrtSetDevice", 1)
        cann.wait_event(waiter := cann.new_stream(), event)
        seen = held_or_not(cann.stays_busy(waiter))
    cann.synchronize(waiter)
    return seen


@probe("cann.cross-card-wait", lambda platform: held_or_not(platform.has_cross_card_waits), "value-wait", cards=2)
def cross_card_wait() -> str:
    return _wait_on_another_card(cann.ORDINARY_EVENT)


@probe("cann.interprocess-event", HELD, "value-wait", cards=2)
def interprocess_event() -> str:
    return _wait_on_another_card(cann.INTERPROCESS_EVENT)


@probe("cann.stream-of-another-device", code(Code.STREAM_CONTEXT), cards=2)
def stream_of_another_device() -> str:
    word, stream = cann.new_word(), cann.new_stream()
    cann.start(device=1)
    return code(cann.status_of("aclrtMemsetAsync", word, cann.WORD, 0, cann.WORD, stream))


@probe("cann.default-stream", NOT_HELD, "value-wait")
def default_stream() -> str:
    word, other = cann.new_word(), cann.new_stream()
    with cann.gate(0):
        cann.clear_later(word, other)
        seen = held_or_not(cann.stays_busy(other))
    cann.call("aclrtSynchronizeDevice")
    return seen


@probe("cann.synchronous-copy", RETURNED, "value-wait")
def synchronous_copy() -> str:
    word, stream = cann.new_word(), cann.new_stream()
    with cann.gate(stream) as gate:
        cann.read(word)
        seen = waited_or_not(gate)
    cann.synchronize(stream)
    return seen


@probe("cann.pageable-copy", WAITED, "value-wait")
def pageable_copy() -> str:
    word, stream, source = cann.new_word(), cann.new_stream(), ctypes.c_uint64(7)
    with cann.gate(stream, seconds=0.5) as gate:
        cann.call("aclrtMemcpyAsync", word, cann.WORD, ctypes.byref(source), cann.WORD, cann.HOST_TO_DEVICE, stream)
        seen = waited_or_not(gate)
    cann.synchronize(stream)
    return seen


@probe("cann.free", RETURNED, "value-wait")
def free() -> str:
    word, stream = cann.new_word(), cann.new_stream()
    with cann.gate(stream) as gate:
        cann.call("aclrtFree", word)
        seen = waited_or_not(gate)
    cann.synchronize(stream)
    return seen


def _launch_behind_a_gate(tasks: int, seconds: float) -> str:
    word, stream = cann.new_word(), cann.new_stream()
    with cann.gate(stream, seconds) as gate:
        launched = 0
        while gate.is_shut and launched < tasks:
            cann.clear_later(word, stream)
            launched += 1
        seen = waited_or_not(gate)
    cann.synchronize(stream)
    return f"{seen} after {launched} tasks" if seen == WAITED and launched < _TASKS_THAT_CASES_QUEUE else seen


@probe("cann.queue-depth", RETURNED, "value-wait")
def queue_depth() -> str:
    return _launch_behind_a_gate(_TASKS_THAT_CASES_QUEUE, seconds=10)


@probe("cann.full-queue", WAITED, "value-wait", disturbs=True)
def full_queue() -> str:
    return _launch_behind_a_gate(_MORE_THAN_ANY_QUEUE, seconds=10)


@probe("cann.out-of-streams", code(Code.OUT_OF_STREAMS), disturbs=True)
def out_of_streams() -> str:
    try:
        for _ in range(cann.available_streams() + 1):
            cann.new_stream()
    except cann.CannError as error:
        return code(error.status)
    return code(0)


@probe("cann.visible-cards-ascend", "0 cards", cards=2)
def visible_cards_ascend() -> str:
    descending = ",".join(reversed(os.environ[VISIBLE_VARIABLE].split(",")))
    command = module_command(child.__name__, "count")
    done = subprocess.run(command, env=os.environ | {VISIBLE_VARIABLE: descending}, capture_output=True, check=True)
    return f"{int(done.stdout.split()[-1])} cards"


@probe("cann.kill-behind-a-gate", "its streams came back", "value-wait", disturbs=True)
def kill_behind_a_gate() -> str:
    before = cann.available_streams()
    with subprocess.Popen(module_command(child.__name__, "hold"), stdout=subprocess.PIPE) as held:
        if child.HOLDING not in (held.stdout or ()):
            return f"the process could not hold a stream, and ended with {held.wait()}"
        held.kill()
    deadline = time.monotonic() + _SECONDS_FOR_A_KILLED_PROCESS
    while (lost := before - cann.available_streams()) > 0:
        if time.monotonic() > deadline:
            return f"{lost} streams were lost"
    return "its streams came back"

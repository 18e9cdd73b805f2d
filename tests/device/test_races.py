"""What the generated programs do not reach: wording, pinned memory, collectives, forgetting and the timeline."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from npu_cts.emulator.checker.folding import MAX_FINDINGS
from npu_cts.emulator.device.callbacks import Callback, CallbackThread
from npu_cts.emulator.device.collectives import Communicator
from npu_cts.emulator.device.config import NAMED_SCHEDULES
from npu_cts.emulator.device.errors import DeviceError
from npu_cts.emulator.device.findings import Origin
from npu_cts.emulator.device.host import Event, Host
from npu_cts.emulator.device.spans import Span
from npu_cts.emulator.device.tasks import Kernel, ValueWait, ValueWrite
from npu_cts.emulator.operators import kernels


@pytest.fixture
def bench(bench_with):
    return bench_with(checked=True)


def touch(name, reads=(), writes=()):
    return Kernel(name, lambda memory: None, reads, writes)


def some_bytes(bench, size=16, card=0):
    return Span(bench.memory.allocate(size, card), size)


def findings_at_the_end(bench):
    bench.host.synchronize_device(0)
    return bench.machine.take_findings()


def tasks_of(findings):
    return [tuple(access.task for access in each.accesses) for each in findings]


@pytest.mark.parametrize("schedule", NAMED_SCHEDULES)
def test_a_finding_names_the_tasks_streams_lines_and_wait_in_every_order(bench_with, schedule):
    bench = bench_with(checked=True, schedule=schedule)
    (a, b), data = bench.streams("a", "b"), some_bytes(bench)
    bench.host.launch(a, touch("fill", writes=[data]))
    bench.host.launch(b, touch("sum", reads=[data]))
    bench.host.synchronize_stream(b)

    line = test_a_finding_names_the_tasks_streams_lines_and_wait_in_every_order.__code__.co_firstlineno + 4
    (finding,) = findings_at_the_end(bench)
    assert str(finding).splitlines() == [
        "race: nothing makes sum wait for fill",
        "  write by fill",
        f"    at {__file__}:{line}",
        "    on a",
        "  read by sum",
        f"    at {__file__}:{line + 1}",
        "    on b",
        f"  to mend it, call second.wait_stream(first) before {__file__}:{line + 1}",
        "    where first is a",
        "    and second is b",
        f"  16 bytes at {data.address:#x}, in host on card 0",
    ]


def test_a_race_in_a_loop_is_reported_once_and_many_are_cut_off(bench):
    line = None
    bench.host = Host(bench.machine, "host", locate=lambda: Origin(line))
    (a, b), data = bench.streams("a", "b"), some_bytes(bench, 500)
    for is_loop in (True, False):
        for turn in range(500):
            line, byte = "loop" if is_loop else f"line {turn}", Span(data.address + turn, 1)
            bench.host.launch(a, touch("fill", writes=[byte]))
            bench.host.launch(b, touch("sum", reads=[byte]))
        found = findings_at_the_end(bench)
        assert len(found) == (1 if is_loop else MAX_FINDINGS + 1)
    assert "more than" in found[-1].text


@pytest.mark.parametrize("schedule", NAMED_SCHEDULES)
def test_the_races_that_one_wait_would_mend_are_one_finding(bench_with, schedule):
    bench = bench_with(checked=True, schedule=schedule)
    (a, b), (x, y, z) = bench.streams("a", "b"), (some_bytes(bench) for _ in range(3))
    bench.host.launch(a, touch("fill x", writes=[x]))
    bench.host.launch(a, touch("fill y", writes=[y]))
    bench.host.launch(b, touch("read y", reads=[y]))
    bench.host.launch(b, touch("read x", reads=[x]))
    bench.host.launch(a, touch("fill z", writes=[z]))
    bench.host.launch(b, touch("read z", reads=[z]))
    bench.host.synchronize_stream(b)
    assert tasks_of(findings_at_the_end(bench)) == [("fill y", "read y"), ("fill z", "read z")]


def test_a_race_that_follows_from_a_failed_wait_is_not_reported(bench):
    (a,), data = bench.streams("a"), some_bytes(bench)
    bench.host.launch(a, touch("fill", writes=[data]))
    bench.host.launch(a, ValueWait(bench.flag(), 1))
    with pytest.raises(DeviceError, match="no queued task sets"):
        bench.host.synchronize_stream(a)
    bench.host.access_now(touch("synchronous copy", reads=[data]))
    assert [each.kind for each in bench.machine.take_findings()] == ["stall"]


@pytest.mark.parametrize(("schedule", "kind"), [("awaited-first", "failure"), ("at-once", "race")])
def test_unmapping_memory_under_a_task_is_found_whether_or_not_the_task_ran(bench_with, schedule, kind):
    bench = bench_with(checked=True, schedule=schedule)
    (a,), page = bench.streams("a"), Span(bench.host.holdings.reserve(4 << 20), 2 << 20)
    bench.host.holdings.map(page, bench.host.holdings.allocate_pages(page.size, 0).pages)
    bench.host.launch(a, touch("sum", reads=[page]))
    bench.host.holdings.unmap(page.address)
    with pytest.raises(DeviceError, match="was unmapped at") if kind == "failure" else contextlib.nullcontext():
        bench.host.synchronize_stream(a)
    assert [(each.kind, each.accesses[0].task) for each in bench.machine.take_findings()] == [(kind, "sum")]


def test_a_full_queue_orders_nothing(bench_with):
    bench = bench_with(checked=True, queue_depth=2)
    (a, b), data = bench.streams("a", "b"), some_bytes(bench)
    for task in (touch("fill", writes=[data]), *map(bench.mark, range(5))):
        bench.host.launch(a, task)
    bench.host.launch(b, touch("sum", reads=[data]))
    assert bench.ran
    assert len(findings_at_the_end(bench)) == 1


@pytest.mark.parametrize(("overwritten_first", "races"), [(True, 0), (False, 1)])
def test_an_allocators_query_permits_reuse_and_stands_in_for_no_wait(bench, overwritten_first, races):
    (a, b), data = bench.streams("a", "b"), some_bytes(bench)
    bench.host.launch(a, touch("fill", writes=[data]))
    bench.host.record(event := Event(housekeeping=True), a)
    assert bench.host.query_event(event)
    bench.host.launch(b, touch("another tensor's fill", writes=[data] * overwritten_first))
    bench.host.launch(b, touch("sum", reads=[data]))
    assert len(findings_at_the_end(bench)) == races


def test_setting_a_flag_that_is_set_orders_nothing_more(bench):
    (a, b), data, flag = bench.streams("a", "b"), some_bytes(bench), bench.flag()
    for task in (ValueWrite(flag, 1), touch("fill", writes=[data]), ValueWrite(flag, 1)):
        bench.host.launch(a, task)
    for task in (ValueWait(flag, 1), touch("sum", reads=[data])):
        bench.host.launch(b, task)
    bench.host.synchronize_stream(a)
    (finding,) = findings_at_the_end(bench)
    assert finding.accesses[0].task == "fill"


@pytest.mark.parametrize("when", ["pending", "done", "held", "released", "by a task", "beside it"])
def test_a_pinned_buffer_may_not_be_rewritten_while_its_copy_is_pending(bench, when):
    (a, b), flag = bench.streams("a", "b"), bench.flag()
    pinned, on_device = some_bytes(bench, 32, card=None)._replace(size=16), some_bytes(bench)

    def rewrite_if(now, at=0):
        if when == now:
            bench.memory.write(pinned.address + at, b"new")

    if when == "by a task":
        bench.host.launch(a, kernels.fill(pinned, 7))
    if when in ("held", "released"):
        bench.host.launch(a, ValueWait(flag, 1))
    bench.host.launch(a, kernels.copy(on_device.address, pinned))
    rewrite_if("pending")
    rewrite_if("beside it", at=16)
    rewrite_if("held")
    bench.host.launch(b, ValueWrite(flag, 1))
    rewrite_if("released")
    bench.host.synchronize_stream(a)
    rewrite_if("done")

    found = findings_at_the_end(bench)
    assert tasks_of(found) == ([("copy", "write")] if when in ("pending", "released") else [])


@pytest.mark.parametrize("when", ["in it", "after it"])
def test_a_callback_may_fill_the_source_of_a_copy_that_waits_for_it(bench, when):
    (a,), pinned, on_device = bench.streams("a"), some_bytes(bench, card=None), some_bytes(bench)
    thread = CallbackThread(bench.host)
    thread.launch(a, callback := Callback("fill"), blocks=True)
    bench.host.launch(a, kernels.copy(on_device.address, pinned))
    assert thread.take(seconds=5) is callback
    bench.memory.write(pinned.address, b"new")
    thread.finish()
    if when == "after it":
        bench.memory.write(pinned.address, b"odd")
    assert tasks_of(findings_at_the_end(bench)) == ([("copy", "write")] if when == "after it" else [])


@pytest.mark.parametrize("schedule", NAMED_SCHEDULES)
@pytest.mark.parametrize("copies_again", [False, True])
def test_a_rewrite_is_found_even_if_the_copy_happened_to_run_first(bench_with, schedule, copies_again):
    bench = bench_with(checked=True, schedule=schedule)
    (a,), pinned, on_device = bench.streams("a"), some_bytes(bench, card=None), some_bytes(bench)
    bench.host.launch(a, kernels.copy(on_device.address, pinned))
    bench.memory.write(pinned.address, b"new")
    if copies_again:
        bench.host.launch(a, kernels.copy(on_device.address, pinned))
    assert tasks_of(findings_at_the_end(bench)) == [("copy", "write")]


@pytest.mark.parametrize("waits", [True, False])
def test_collectives_touch_their_buffers_and_order_the_streams_of_their_ranks(bench, waits):
    communicator, hosts = Communicator(2), [Host(bench.machine, f"rank {rank}") for rank in range(2)]
    with ThreadPoolExecutor(2) as threads:
        members = list(threads.map(lambda rank: communicator.join(hosts[rank], rank, 2), range(2)))
    there, back, relayed = (bench.upload(torch.ones(4)) for _ in range(3))
    first, second, relay = hosts[0].create_stream(0), hosts[0].create_stream(0), hosts[1].create_stream(1)
    hosts[0].launch(first, bench.add(there, 1))
    hosts[0].launch(first, members[0].send(there, 1))
    hosts[1].launch(relay, members[1].receive(relayed, 0))
    hosts[1].launch(relay, members[1].send(relayed, 0))
    tasks = [members[0].receive(back, 1), bench.add(there, 1)]
    for task in tasks if waits else reversed(tasks):
        hosts[0].launch(second, task)
    hosts[0].synchronize_device(0)

    found = bench.machine.take_findings()
    assert len(found) == (0 if waits else 2)
    assert waits or any("transfer from 0 to 1" in first for first, _ in tasks_of(found))


def test_the_past_is_forgotten_but_not_while_a_pending_task_could_race_with_it(bench):
    (a, b), data = bench.streams("a", "b"), some_bytes(bench, 5000)
    history = bench.machine.observer._hosts[a.track.host].history

    def synchronised_writes():
        for offset in range(data.size):
            bench.host.launch(a, touch("fill", writes=[Span(data.address + offset, 1)]))
            bench.host.synchronize_stream(a)
        return sum(len(its.indexed(writes).by_span) for its in history._tracks.values() for writes in (False, True))

    assert synchronised_writes() < 1000
    bench.host.launch(b, touch("sum", reads=[Span(data.address, 1)]))
    assert synchronised_writes() == data.size
    assert len(findings_at_the_end(bench)) == 1


def test_the_timeline_has_streams_as_tracks_waits_as_arrows_and_what_is_stuck(bench):
    (a, b), data = bench.streams("a", "b"), some_bytes(bench)
    bench.host.record(event := Event(), a)
    bench.host.launch(a, touch('"fill"', writes=[data]))
    bench.host.wait_event(b, event)
    bench.host.launch(b, touch("sum", reads=[data]))
    bench.host.synchronize_stream(a)
    bench.host.launch(b, ValueWait(bench.flag(), 1))
    with pytest.raises(DeviceError):
        bench.host.synchronize_stream(b)

    events = json.loads(bench.machine.trace())["traceEvents"]
    tracks = {each["tid"]: each["args"]["name"].split()[0] for each in events if each["name"] == "thread_name"}
    slices = {
        (each["tid"], each["ts"]): f"{tracks[each['tid']]} {each['name']}" for each in events if each["ph"] == "X"
    }
    ends = [slices[each["tid"], each["ts"]] for each in events if each["ph"] in ("s", "f")]
    assert ends == ['a "fill"', "host wait", "a event record", "b wait for an event"]
    *_, raced, stuck = slices.values()
    assert raced == "b RACE: sum"
    assert stuck.startswith("b stall: waits for flag")

"""The checker against brute force. The oracle has no clocks: it visits every state that a program can be in, and two
accesses race if some state lets either go next and they share a byte."""

import itertools
import random
import re
from dataclasses import dataclass, field

import pytest

from npu_cts.reference.device.config import NAMED_SCHEDULES
from npu_cts.reference.device.graphs import CaptureMode
from npu_cts.reference.device.host import Event
from npu_cts.reference.device.spans import strided_span
from npu_cts.reference.device.tasks import Kernel, Task, ValueWait, ValueWrite

PROGRAMS, STREAMS, BUFFER_BYTES = 1500, 3, 64
HOST = "host"


@dataclass
class Step:
    name: str = ""
    reads: frozenset = frozenset()
    writes: frozenset = frozenset()
    after: list = field(default_factory=list)
    """Threads, each with how many of its steps must be done."""

    def clashes_with(self, other):
        return bool(self.writes & (other.reads | other.writes) or self.reads & other.writes)


def races_by_brute_force(threads):
    names = list(threads)
    races, start = set(), (0,) * len(names)
    seen, unvisited = {start}, [start]
    while unvisited:
        done = dict(zip(names, state := unvisited.pop(), strict=True))
        ready = {
            at: threads[name][done[name]]
            for at, name in enumerate(names)
            if done[name] < len(threads[name]) and all(done[each] >= n for each, n in threads[name][done[name]].after)
        }
        races |= {
            frozenset((a.name, b.name)) for a, b in itertools.combinations(ready.values(), 2) if a.clashes_with(b)
        }
        following = {(*state[:at], state[at] + 1, *state[at + 1 :]) for at in ready} - seen
        seen |= following
        unvisited += following
    assert tuple(len(each) for each in threads.values()) in seen, "the generated program cannot finish"
    return races


class Program:
    """Issues random work to a machine, and writes the same down as threads of steps for the oracle."""

    def __init__(self, bench, seed):
        self.bench, self.host, self.random = bench, bench.host, random.Random(seed)
        self.streams = bench.streams(*map(str, range(STREAMS)))
        self.buffer = bench.memory.allocate(BUFFER_BYTES, 0)
        self.threads = {HOST: [], **{each: [] for each in self.streams}}
        self.numbers = itertools.count()
        self.events = []
        self.graph = None
        self.replayed = self.updated = False

    def write(self):
        actions = [self.kernel] * 6 + [self.record, self.wait, self.wait_stream, self.wait_stream, self.flag]
        actions += [self.synchronise, self.host_copy, self.replay, self.update]
        for _ in range(self.random.randint(4, 12)):
            self.random.choice(actions)(self.random.choice(self.streams))
        self.host.synchronize_device(0)
        self.bench.memory.free(self.buffer)

    def view(self):
        """A span, and its bytes by enumeration."""
        item, offset = self.random.choice([1, 2, 4]), self.random.randrange(12)
        shape, strides = [self.random.randint(1, 3) for _ in range(2)], [self.random.randint(0, 4) for _ in range(2)]
        starts = {offset + item * (i * strides[0] + j * strides[1]) for i in range(shape[0]) for j in range(shape[1])}
        if max(starts) + item > BUFFER_BYTES:
            return self.view()
        return strided_span(self.buffer + offset, item, shape, strides), frozenset(
            start + byte for start in starts for byte in range(item)
        )

    def work(self):
        name, (span, its_bytes) = f"task{next(self.numbers)}", self.view()
        if self.random.random() < 0.5:
            return Kernel(name, lambda memory: None, [span], []), Step(name, reads=its_bytes)
        return Kernel(name, lambda memory: None, [], [span]), Step(name, writes=its_bytes)

    def end(self, thread):
        return thread, len(self.threads[thread])

    def queue(self, thread, step=None, after=()):
        step = step or Step()
        self.threads.setdefault(thread, []).append(Step(step.name, step.reads, step.writes, [self.end(HOST), *after]))

    def kernel(self, stream):
        task, step = self.work()
        self.host.launch(stream, task)
        self.queue(stream, step)

    def record(self, stream):
        self.host.record(event := Event(), stream)
        self.queue(stream)
        self.events.append((event, self.end(stream)))

    def wait(self, stream, which=None):
        if self.events:
            event, point = which or self.random.choice(self.events)
            self.host.wait_event(stream, event)
            self.queue(stream, after=[point])

    def wait_stream(self, stream):
        self.record(self.random.choice(self.streams))
        self.wait(stream, self.events[-1])

    def flag(self, stream):
        """The wait is issued before the write that ends it."""
        setter, address = self.random.choice([each for each in self.streams if each is not stream]), self.bench.flag()
        self.host.launch(stream, ValueWait(address, 1))
        self.queue(stream, after=[(setter, len(self.threads[setter]) + 2)])
        self.kernel(setter)
        self.host.launch(setter, ValueWrite(address, 1))
        self.queue(setter)

    def synchronise(self, stream):
        if self.events and self.random.random() < 0.5:
            event, point = self.random.choice(self.events)
            self.random.choice([self.host.synchronize_event, self.host.query_event])(event)
        else:
            point = self.end(stream)
            self.host.synchronize_stream(stream)
        self.threads[HOST].append(Step(after=[point]))

    def host_copy(self, stream):
        task, step = self.work()
        self.host.access_now(Task(task.name, task.reads, task.writes))
        self.threads[HOST].append(step)

    def capture(self):
        """An updatable kernel, then two side by side."""
        origin, side = self.bench.streams("origin", "side")
        self.captured = [self.work() for _ in range(3)]
        self.graph = self.host.begin_capture(origin, CaptureMode.RELAXED)
        self.host.begin_task_group(origin)
        self.host.launch(origin, self.captured[0][0])
        self.group = self.host.end_task_group(origin)
        self.host.record(fork := Event(), origin)
        self.host.wait_event(side, fork)
        self.host.launch(origin, self.captured[1][0])
        self.host.launch(side, self.captured[2][0])
        self.host.record(join := Event(), side)
        self.host.wait_event(origin, join)
        self.host.end_capture(origin)

    def replay(self, stream):
        if self.replayed:
            return  # Each name stands for one run.
        self.graph or self.capture()
        self.replayed = True
        self.host.replay(self.graph, stream)
        (_, first), (_, second), (_, beside) = self.captured
        self.queue(stream, Step(first.name, first.reads | {"the group"}, first.writes))
        self.queue("side lane", beside, after=[self.end(stream)])
        self.queue(stream, second)
        self.queue(stream, after=[self.end("side lane")])

    def update(self, stream):
        if self.updated:
            return
        self.graph or self.capture()
        self.updated = True
        self.host.begin_update(stream, self.group)
        self.host.launch(stream, self.captured[0][0])
        self.host.end_update(stream)
        self.queue(stream, Step("task update", writes=frozenset(["the group"])))

    def stands_for(self, reported, race):
        """Of a track's accesses of one kind to the same bytes, the checker remembers only the latest."""
        if len(reported & race) != 1:
            return reported == race
        (named,), (hidden,) = reported - race, race - reported
        for steps in self.threads.values():
            at = {step.name: index for index, step in enumerate(steps)}
            if named in at and hidden in at and at[hidden] < at[named]:
                later, earlier = steps[at[named]], steps[at[hidden]]
                return later.writes == earlier.writes and later.reads == earlier.reads - {"the group"}
        return False


@pytest.mark.parametrize("schedule", [*NAMED_SCHEDULES, 1])
def test_no_race_is_missed_and_none_is_false(bench_with, schedule):
    racy = 0
    bench = bench_with(checked=True, schedule=schedule, streams_per_card=1 << 20)
    for seed in range(PROGRAMS):
        bench.host = type(bench.host)(bench.machine, "host")
        (program := Program(bench, seed)).write()
        expected = races_by_brute_force(program.threads)
        reported = {frozenset(re.findall(r"(task\d+|task update) on", each)) for each in bench.findings()}

        assert reported <= expected, f"a false race in program {seed}"
        for race in expected:
            assert any(program.stands_for(each, race) for each in reported), f"program {seed}: missed {set(race)}"
        racy += bool(expected)
    assert min(racy, PROGRAMS - racy) > 300, "the programs should be of both kinds"

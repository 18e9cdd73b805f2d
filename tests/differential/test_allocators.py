"""Allocate, free and record_stream: the reference and torch_npu keep the same statistics."""

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from npu_cts.fixtures.properties import check_state_machine
from npu_cts.suites.allocators.conf import held

from .twins import DifferentialMachine

MB = 1 << 20
COUNTERS = "allocation allocated_bytes active active_bytes requested_bytes segment reserved_bytes".split()
NAMES = [f"{each}.{pool}.current" for each in COUNTERS for pool in ("small_pool", "large_pool")]
NAMES += ["oversize_allocations.current", "oversize_segments.current", "num_ooms", "num_alloc_retries"]
SIZES = st.builds(
    int.__add__,
    st.sampled_from([512, 4096, MB // 2, MB, 2 * MB, 5 * MB, 10 * MB, 19 * MB, 30 * MB, 50 * MB, 65 * MB, 100 * MB]),
    st.sampled_from([-33, -32, -31, 0, 7000]),
)
INDICES, STREAMS = st.integers(0, 30), st.integers(0, 2)


class DeviceHeap:
    def __init__(self, npu):
        self.npu, self.live = npu, []
        self.streams = [npu.default_stream(), npu.Stream(), npu.Stream()]
        self.opener, self.latch = npu.Stream(), npu.ExternalEvent()

    def allocate(self, sizes, stream):
        with self.npu.stream(self.streams[stream]):
            for size in sizes:
                try:
                    self.live.append((self.npu.empty([size], torch.uint8), stream))
                except torch.OutOfMemoryError:
                    break
        return self.statistics()

    def free(self, index, users):
        if self.live:
            tensor, own = self.live.pop(index % len(self.live))
            for stream in users - {own}:  # torch_npu has the defect own-stream-defers-reuse.
                tensor.record_stream(self.streams[stream])
            del tensor
        return self.statistics()

    def hold(self, held):
        self.latch.wait(self.streams[-1]) if held else self.latch.record(self.opener)
        return self.statistics()

    def empty_cache(self):
        self.npu.empty_cache()
        return self.statistics()

    def statistics(self):
        self.streams[0].synchronize()  # It empties torch_npu's task queue, in which a record may wait.
        figures = self.npu.memory_stats()
        return {name: figures.get(name, 0) for name in NAMES}


class DeviceMachine(DifferentialMachine):
    def __init__(self, fresh, stack, setting):
        super().__init__(fresh, stack, DeviceHeap, env={"PYTORCH_NPU_ALLOC_CONF": setting})
        # Below a limit an allocation may synchronise, which a held stream would not let end.
        self.may_hold, self.held = "fraction" not in setting, False

    @rule(sizes=st.lists(SIZES, min_size=1, max_size=3), stream=STREAMS)
    def allocate(self, sizes, stream):
        self.step("allocate", sizes, stream)

    @rule(indices=st.lists(INDICES, min_size=1, max_size=3), users=st.just(set()) | st.sets(STREAMS), then=SIZES)
    def free_and_allocate(self, indices, users, then):
        for index in indices:
            self.step("free", index, users)
        self.step("allocate", [then], 0)

    @precondition(lambda self: self.may_hold)
    @rule()
    def hold_or_release_a_stream(self):
        self.held = not self.held
        self.step("hold", self.held)

    @precondition(lambda self: not self.held)
    @rule()
    def empty_cache(self):
        self.step("empty_cache")

    def teardown(self):
        if self.held and self.is_running:
            self.step("hold", False)
        super().teardown()


def needing_their_keys(*settings):
    """`make test` tries the defaults, which come first, and `make test-long` the others."""
    return [
        pytest.param(each, marks=[pytest.mark.npu_needs_keys(each), *([pytest.mark.long] if each else [])])
        for each in settings
    ]


@pytest.mark.parametrize(
    "setting",
    needing_their_keys(
        "",
        "roundup_power2_divisions:[2:2,32:8,>:4]",
        "max_split_size_mb:40,max_non_split_rounding_mb:45",
        "expandable_segments:True",
        "expandable_segments:True,segment_size_mb:32,base_addr_aligned_kb:0",
        "page_size:1g",
        "large_segment_size_mb:36",
        "multi_stream_lazy_reclaim:True",
        "per_process_memory_fraction:0.003",
        "per_process_memory_fraction:0.005,max_split_size_mb:30",
        "per_process_memory_fraction:0.005,garbage_collection_threshold:0.3",
    ),
)
def test_the_same_device_statistics(npu_fresh, npu_stack, setting):
    check_state_machine(lambda: DeviceMachine(npu_fresh, npu_stack, setting), 4, steps=30)


class PinnedHeap:
    def __init__(self, npu):
        self.npu, self.live = npu, []
        npu.empty([1])

    def act(self, action, number):
        if action == "allocate":
            self.live.append(self.npu.empty_pinned([number // 4], torch.uint8))
        elif action == "empty_cache":
            self.npu.host_empty_cache()
        elif self.live:
            del self.live[number % len(self.live)]
        return held(self.npu)


class PinnedMachine(DifferentialMachine):
    @rule(action=st.sampled_from(["allocate"] * 4 + ["free"] * 3 + ["empty_cache"]), number=SIZES)
    def act(self, action, number):
        self.step("act", action, number)


@pytest.mark.parametrize(
    "setting",
    needing_their_keys(
        "", "pinned_reserve_segment_size_mb:8", "pin_memory_expandable_segments:True", "pinned_max_cached_size_mb:6"
    ),
)
def test_the_same_pinned_bytes(npu_fresh, npu_stack, setting):
    env = {"PYTORCH_NPU_ALLOC_CONF": setting}
    check_state_machine(lambda: PinnedMachine(npu_fresh, npu_stack, PinnedHeap, env=env), 4, steps=25)

"""The reference and the installed torch_npu, given the same steps, must show the same things."""

import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from npu_cts.fixtures.properties import across_processes
from npu_cts.harness.adapters.reference import lone_runtime
from npu_cts.reference.runtime.alloc_conf import AllocatorSettings, parse

MB = 1 << 20
EXAMPLES = int(os.environ.get("DIFFERENTIAL_EXAMPLES", "12"))


@pytest.fixture(scope="module")
def dialect(npu_stack):
    assert npu_stack.torch_npu, "the reference would only be compared with itself"
    return npu_stack.dialect


def both(npu, dialect, observe, steps):
    return observe(npu, steps), observe(lone_runtime(os.environ, dialect), steps)


def device_statistics(npu, steps):
    counters = "allocation allocated_bytes active active_bytes requested_bytes segment reserved_bytes".split()
    names = [f"{each}.{pool}.current" for each in counters for pool in ("small_pool", "large_pool")]
    names += ["oversize_allocations.current", "oversize_segments.current", "num_ooms"]
    streams, live, seen = [npu.default_stream(), npu.Stream()], [], []
    for action, number, stream in steps:
        if action == "allocate":
            try:
                with npu.stream(streams[stream]):
                    live.append(npu.empty([number], torch.uint8))
            except torch.OutOfMemoryError:
                seen.append("out of memory")
        elif action == "empty_cache":
            npu.empty_cache()
        elif live and action == "record_stream":
            live[number % len(live)].record_stream(streams[stream])
        elif live:
            del live[number % len(live)]
        npu.synchronize()
        statistics = npu.memory_stats()
        seen.append({name: statistics.get(name, 0) for name in names})
    return seen


SIZES = st.builds(
    int.__add__,
    st.sampled_from([512, 4096, MB // 2, MB, 2 * MB, 5 * MB, 10 * MB, 19 * MB, 30 * MB, 50 * MB, 65 * MB, 100 * MB]),
    st.sampled_from([-33, -32, -31, 0, 7000]),
)
STEP = st.tuples(
    st.sampled_from(["allocate"] * 4 + ["free"] * 3 + ["record_stream", "empty_cache"]), SIZES, st.booleans()
)


@pytest.mark.parametrize(
    "setting",
    [
        "",
        "roundup_power2_divisions:[2:2,32:8,>:4]",
        "max_split_size_mb:40,max_non_split_rounding_mb:45",
        "expandable_segments:True",
        "expandable_segments:True,segment_size_mb:32,base_addr_aligned_kb:0",
        "page_size:1g",
        "large_segment_size_mb:36",
        "multi_stream_lazy_reclaim:True",
        "per_process_memory_fraction:0.003",
        "per_process_memory_fraction:0.005,garbage_collection_threshold:0.3",
    ],
)
@across_processes(max_examples=EXAMPLES)
@given(steps=st.lists(STEP, min_size=15, max_size=40))
def test_the_device_allocators_keep_the_same_statistics(npu_fresh, dialect, setting, steps):
    (result,) = npu_fresh(both, dialect, device_statistics, steps, env={"PYTORCH_NPU_ALLOC_CONF": setting})
    for position, (wheel, reference) in enumerate(zip(*result.value, strict=True)):
        assert reference == wheel, f"after step {position}"


def pinned_bytes(npu, steps):
    live, seen = [], []
    npu.empty([1])
    for action, number, _ in steps:
        if action == "allocate":
            live.append(npu.empty_pinned([number // 4], torch.uint8))
        elif action == "empty_cache":
            npu.host_empty_cache()
        elif live:
            del live[number % len(live)]
        seen.append(npu.host_memory_stats()["allocated_bytes.current"])
    return seen


@pytest.mark.parametrize(
    "setting",
    ["", "pinned_reserve_segment_size_mb:8", "pin_memory_expandable_segments:True", "pinned_max_cached_size_mb:6"],
)
@across_processes(max_examples=EXAMPLES)
@given(steps=st.lists(STEP, min_size=10, max_size=25))
def test_the_pinned_allocators_hold_the_same_bytes(npu_fresh, dialect, setting, steps):
    (result,) = npu_fresh(both, dialect, pinned_bytes, steps, env={"PYTORCH_NPU_ALLOC_CONF": setting})
    wheel, reference = result.value
    assert reference == wheel


KEYS = [*AllocatorSettings.__dataclass_fields__, "other"]
NUMBERS = st.sampled_from(
    "0 1 2 3 4 08 10 11 16 17 19 20 21 64 512 513 -1 +32 128MB 2147483648 0.5 .5x 1e-999 nan".split()
)
LISTS = (
    st.lists(st.builds("{}:{}".format, NUMBERS | st.just(">"), NUMBERS), max_size=3).map(",".join).map("[{}]".format)
)
ENTRY = st.builds(
    "".join,
    st.tuples(
        st.sampled_from(KEYS),
        st.sampled_from([":"] * 8 + [" : ", "\t:", ",", "=", "[", "]", ""]),
        NUMBERS | LISTS | st.sampled_from(["True", "False", "true", "1g", "", "[", "9" * 20]),
        st.sampled_from([","] * 8 + [";", ":", ",,", "]", ""]),
    ),
)


def answer_of(start):
    try:
        start()
    except (RuntimeError, ValueError) as error:
        return type(error).__name__
    return "accepted"


@pytest.mark.filterwarnings("ignore:pinned_mem_register")
@across_processes(max_examples=10 * EXAMPLES)
@given(setting=st.lists(ENTRY, min_size=1, max_size=3).map("".join))
def test_the_parsers_give_the_same_answer(npu_fresh, dialect, setting):
    (result,) = npu_fresh(lambda npu: answer_of(torch.npu.init), env={"PYTORCH_NPU_ALLOC_CONF": setting})
    assert answer_of(lambda: parse(setting, dialect)) == result.value

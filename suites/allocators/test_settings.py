"""PYTORCH_NPU_ALLOC_CONF is accepted or refused when the device starts, and the allocator obeys it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_cts.fixtures import EXACT, assert_close, torch
from npu_cts.fixtures.properties import across_processes
from npu_cts.suites.allocators.conf import MB, only

pytestmark = pytest.mark.npu

ACCEPTED = None
UNKNOWN_KEY = (RuntimeError, "Unrecognized CachingAllocator option"), (ValueError, "Unrecognized key")
BAD_BOOLEAN = (RuntimeError, "single True/False"), (ValueError, "'True' or 'False'")
BAD_THRESHOLD = (RuntimeError, "garbage_collect_threshold"), (ValueError, "garbage_collect_threshold")
CONFLICT = ((RuntimeError, "cannot be enabled with"),) * 2
BAD_SEGMENT_SIZE = ((RuntimeError, "[20, 512]"),) * 2

ANSWERS = {
    # The setting: what the legacy dialect does, and what the c10 dialect does.
    "expandable_segments:True": (ACCEPTED, ACCEPTED),
    " max_split_size_mb : 21 , garbage_collection_threshold:0.6,": (ACCEPTED, ACCEPTED),
    "roundup_power2_divisions:[8:1,64:4,>:16],base_addr_aligned_kb:16": (ACCEPTED, ACCEPTED),
    "expandable_segments:True,segment_size_mb:20,segment_size_mb:512": (ACCEPTED, ACCEPTED),
    "Expandable_segments:True": UNKNOWN_KEY,
    "expandable_segments=True": UNKNOWN_KEY,
    "expandable_segments:true": BAD_BOOLEAN,
    "garbage_collection_threshold:0": BAD_THRESHOLD,
    "garbage_collection_threshold:1": BAD_THRESHOLD,
    "segment_size_mb:19": BAD_SEGMENT_SIZE,
    "segment_size_mb:513": BAD_SEGMENT_SIZE,
    "expandable_segments:True,max_split_size_mb:128": CONFLICT,
    "garbage_collection_threshold:0.7,expandable_segments:True": CONFLICT,
    "max_split_size_mb:19": ((RuntimeError, "too small"), (ValueError, "too small")),
    "max_split_size_mb:20": ((RuntimeError, "too small"), ACCEPTED),
    "max_split_size_mb:128MB": ((RuntimeError, "is invalid"), ACCEPTED),
    "roundup_power2_divisions:0": (ACCEPTED, (ValueError, "power of 2")),
}


def start_the_device(npu, answer):
    if answer is ACCEPTED:
        data = torch.arange(1000.0)
        assert_close(npu.to_device(data) + 1, data + 1, EXACT)
        return
    kind, fragment = answer
    with pytest.raises(kind) as refusal:
        npu.empty([1])
    assert fragment in str(refusal.value)


def in_dialect(stack, answers):
    legacy, c10 = answers
    return legacy if stack.dialect.value == "legacy" else c10


@pytest.mark.parametrize("setting", ANSWERS)
@pytest.mark.npu_requirement("settings.accepted-or-refused")
def test_a_setting_is_accepted_or_refused(npu_fresh, npu_stack, setting):
    npu_fresh(start_the_device, in_dialect(npu_stack, ANSWERS[setting]), env=only(setting))


POWERS_OF_TWO = st.sampled_from([1, 2, 4, 8, 16])
VALID_ENTRIES = st.fixed_dictionaries(
    {},
    optional={
        "max_split_size_mb": st.integers(21, 1 << 20),
        "garbage_collection_threshold": st.sampled_from([0.01, 0.5, 0.99]),
        "roundup_power2_divisions": POWERS_OF_TWO | st.builds("[4:{},>:{}]".format, POWERS_OF_TWO, POWERS_OF_TWO),
        "segment_size_mb": st.integers(20, 512),
        "base_addr_aligned_kb": st.integers(0, 16),
        "expandable_segments": st.just(False),
    },
).flatmap(lambda chosen: st.permutations([f"{key}:{value}" for key, value in chosen.items()]))
MISTAKES = st.one_of(
    st.tuples(st.from_regex(r"x[a-z_]{0,8}:1", fullmatch=True), st.just(UNKNOWN_KEY)),
    st.tuples(st.sampled_from(["expandable_segments:1", "expandable_segments:FALSE"]), st.just(BAD_BOOLEAN)),
    st.tuples(st.integers(513, 10**6).map("segment_size_mb:{}".format), st.just(BAD_SEGMENT_SIZE)),
)


@pytest.mark.npu_requirement("settings.accepted-or-refused")
@across_processes(max_examples=12)
@given(
    entries=VALID_ENTRIES,
    mistake=st.none() | MISTAKES,
    place=st.integers(0, 6),
    comma=st.sampled_from([",", " , "]),
)
def test_valid_entries_are_accepted_and_one_mistake_is_not(npu_fresh, npu_stack, entries, mistake, place, comma):
    wrong, answers = ([mistake[0]], mistake[1]) if mistake else ([], (ACCEPTED, ACCEPTED))
    setting = comma.join([*entries[:place], *wrong, *entries[place:]])
    npu_fresh(start_the_device, in_dialect(npu_stack, answers), env=only(setting))


def sizes_after(npu, requests):
    """In MB: allocated and reserved, with the last request live and the others freed in turn."""
    for request in requests:
        tensor = None
        tensor = npu.empty([request * MB - 64], torch.uint8)
    stats = npu.memory_stats()
    del tensor
    return stats["allocated_bytes.all.current"] // MB, stats["reserved_bytes.all.current"] // MB


@pytest.mark.parametrize(
    ("setting", "requests", "allocated", "reserved"),
    [
        # The first of each group is the control, without the setting.
        ("", [67], 68, 68),
        ("roundup_power2_divisions:4", [67], 80, 80),
        ("roundup_power2_divisions:4,roundup_power2_divisions:2", [67], 96, 96),
        ("expandable_segments:True", [67], 67, 80),
        ("expandable_segments:True,segment_size_mb:50", [67], 67, 100),
        ("", [100, 30], 30, 100),
        ("max_split_size_mb:50", [100, 30], 30, 130),
        ("max_split_size_mb:50", [100, 90], 100, 100),
    ],
    ids=lambda value: "+".join(map(str, value)) if isinstance(value, list) else None,
)
@pytest.mark.npu_requirement("settings.obeyed")
def test_a_setting_changes_what_is_allocated(npu_fresh, setting, requests, allocated, reserved):
    (result,) = npu_fresh(sizes_after, requests, env=only(setting))
    assert result.value == (allocated, reserved)

"""PYTORCH_NPU_ALLOC_CONF is accepted or refused when the device starts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_cts.fixtures.properties import across_processes
from npu_cts.suites.allocators.answers import (
    ACCEPTED,
    BAD_BOOLEAN,
    BAD_SEGMENT_SIZE,
    CONFLICT,
    OK,
    UNKNOWN_KEY,
    by_pytorch,
    by_torch_npu,
    in_dialect,
    start_the_device,
)
from npu_cts.suites.allocators.conf import only

pytestmark = pytest.mark.npu

BAD_THRESHOLD, TOO_SMALL = by_pytorch("garbage_collect_threshold"), by_pytorch("too small")
NOT_A_POWER, INVALID = by_pytorch("power of 2"), (RuntimeError, "is invalid")
BAD_DELIMITER, CUT_SHORT = (RuntimeError, "Error parsing"), (RuntimeError, "Index out of bounds")
THRESHOLD, ROUNDUP = "garbage_collection_threshold", "roundup_power2_divisions"

ANSWERS = {
    "settings.unknown-key": {
        "Expandable_segments:True": UNKNOWN_KEY,
        "expandable_segments=True": UNKNOWN_KEY,
        "page_size:1g,backend:native": UNKNOWN_KEY,
    },
    "settings.booleans": {
        "expandable_segments:True": ACCEPTED,
        "expandable_segments:true": BAD_BOOLEAN,
        "expandable_segments:1": BAD_BOOLEAN,
        "pinned_mem_register:TRUE": by_torch_npu("single True/False"),
    },
    "settings.spaces": {
        f" max_split_size_mb : 21 , {THRESHOLD}:0.6,": ACCEPTED,
        "page_size:1g,,": UNKNOWN_KEY,
        "page_size:\t1g": ((RuntimeError, "Unsupported page_size"), OK),
    },
    "settings.split-limit-range": {
        "max_split_size_mb:19": TOO_SMALL,
        "max_split_size_mb:20": (TOO_SMALL[0], OK),
        "max_split_size_mb:128MB": (INVALID, OK),
        "max_split_size_mb:-1": (INVALID, OK),
        f"max_split_size_mb:00{2**31 - 1}": ACCEPTED,
        f"max_split_size_mb:{2**31}": ((RuntimeError, "stoi"), OK),
        f"max_split_size_mb:{2**64 - 1}": ((RuntimeError, "stoi"), OK),
        f"max_split_size_mb:{2**64}": ((RuntimeError, "stoi"), (RuntimeError, "stoull")),
        "max_split_size_mb:MB": (INVALID, (RuntimeError, "stoull")),
        "max_non_split_rounding_mb:19": TOO_SMALL,
        "max_non_split_rounding_mb:20": ACCEPTED,
    },
    "settings.threshold-range": {
        f"{THRESHOLD}:0": BAD_THRESHOLD,
        f"{THRESHOLD}:1": BAD_THRESHOLD,
        f"{THRESHOLD}:-0.5": BAD_THRESHOLD,
        f"{THRESHOLD}:1.5": BAD_THRESHOLD,
        f"{THRESHOLD}:0.999x,{THRESHOLD}:0x.8,{THRESHOLD}:1E-9": ACCEPTED,
        f"{THRESHOLD}:0x1p-1": ACCEPTED,
        f"{THRESHOLD}:half": by_torch_npu("stod"),
        f"{THRESHOLD}:1e-999": by_torch_npu("stod"),
        f"{THRESHOLD}:1e999": by_torch_npu("stod"),
    },
    "settings.segment-size-range": {
        "expandable_segments:True,segment_size_mb:20,segment_size_mb:512": ACCEPTED,
        "segment_size_mb:19": BAD_SEGMENT_SIZE,
        "segment_size_mb:513": BAD_SEGMENT_SIZE,
        "segment_size_mb:+64": (INVALID, INVALID),
    },
    "settings.conflict": {
        "expandable_segments:True,max_split_size_mb:128": CONFLICT,
        "max_split_size_mb:128,expandable_segments:True": CONFLICT,
        f"expandable_segments:True,{THRESHOLD}:0.7": CONFLICT,
        f"{THRESHOLD}:0.7,expandable_segments:True": CONFLICT,
        "expandable_segments:True,max_split_size_mb:128,expandable_segments:False": ACCEPTED,
    },
    "settings.accepted-or-refused": {
        "max_split_size_mb,128": (BAD_DELIMITER, OK),
        "page_size:1g:base_addr_aligned_kb:16": (BAD_DELIMITER, OK),
        "page_size:1g,max_split_size_mb": (BAD_DELIMITER, CUT_SHORT),
        "max_split_size_mb:": ((RuntimeError, "expecting"), CUT_SHORT),
        "base_addr_aligned_kb:17": by_torch_npu("[0~16]"),
        "base_addr_aligned_kb:08": by_torch_npu("[0~16]"),
        "page_size:1G": by_torch_npu("Unsupported page_size"),
        "page_size:2g": by_torch_npu("Unsupported page_size"),
        f"{ROUNDUP}:0": (OK, NOT_A_POWER[1]),
        f"{ROUNDUP}:3": NOT_A_POWER,
        f"{ROUNDUP}:four": by_torch_npu("stoull"),
        f"{ROUNDUP}:[all:2]": by_torch_npu("stoull"),
        f"{ROUNDUP}:[3:2]": NOT_A_POWER,
        f"{ROUNDUP}:[2:2,4:6]": NOT_A_POWER,
        f"{ROUNDUP}:[],{ROUNDUP}:[8:1,],base_addr_aligned_kb:16": ACCEPTED,
        f"{ROUNDUP}:[8:1": by_torch_npu("closing bracket"),
        f"{ROUNDUP}:[8:1:16:2]": (BAD_DELIMITER, OK),
    },
}


def rows():
    for requirement, answers in ANSWERS.items():
        for setting, answer in answers.items():
            marks = [pytest.mark.npu_requirement(requirement)]
            if answer is not UNKNOWN_KEY:
                marks.append(pytest.mark.npu_needs_keys(setting))
            if setting.startswith("expandable_segments:true"):
                marks.append(pytest.mark.smoke)
            yield pytest.param(setting, answer, marks=marks, id=setting)


@pytest.mark.parametrize(("setting", "answers"), list(rows()))
def test_a_setting_is_accepted_or_refused(npu_fresh, npu_stack, setting, answers):
    npu_fresh(start_the_device, in_dialect(npu_stack, answers), env=only(setting))


NEWER_KEYS = {
    "per_process_memory_fraction:0,per_process_memory_fraction:1": OK,
    "per_process_memory_fraction:1.01": (RuntimeError, "[0.0, 1.0]"),
    "per_process_memory_fraction:-0.01": (RuntimeError, "[0.0, 1.0]"),
    "large_segment_size_mb:11": OK,
    "large_segment_size_mb:10": (ValueError, "must be > 10"),
    "large_segment_size_mb:9": (ValueError, "must be > 10"),
    "large_segment_size_mb:64,max_split_size_mb:63": TOO_SMALL[1],
    "pinned_max_cached_size_mb:0": OK,
    "throw_on_npumalloc_oom:False": OK,
}


@pytest.mark.parametrize("setting", NEWER_KEYS)
@pytest.mark.npu_requirement("settings.accepted-or-refused", "settings.unknown-key")
def test_a_newer_key_is_checked_where_it_is_known_and_refused_elsewhere(npu_fresh, npu_stack, setting):
    known = setting.partition(":")[0] in npu_stack.allocator_keys
    npu_fresh(start_the_device, NEWER_KEYS[setting] if known else in_dialect(npu_stack, UNKNOWN_KEY), env=only(setting))


POWERS_OF_TWO = st.sampled_from([1, 2, 4, 8, 16])
VALID_ENTRIES = st.fixed_dictionaries(
    {},
    optional={
        "max_split_size_mb": st.integers(21, 1 << 20),
        THRESHOLD: st.sampled_from([0.01, 0.5, 0.99]),
        ROUNDUP: POWERS_OF_TWO | st.builds("[4:{},>:{}]".format, POWERS_OF_TWO, POWERS_OF_TWO),
        "segment_size_mb": st.integers(20, 512),
        "base_addr_aligned_kb": st.integers(0, 16),
        "expandable_segments": st.just(False),
    },
).flatmap(lambda chosen: st.permutations([f"{key}:{value}" for key, value in chosen.items()]))
MISTAKES = st.one_of(
    st.tuples(st.sampled_from(["x:1", "max_split_size:64", "expandable:True"]), st.just(UNKNOWN_KEY)),
    st.tuples(st.sampled_from(["expandable_segments:1", "expandable_segments:FALSE"]), st.just(BAD_BOOLEAN)),
    st.tuples(st.integers(513, 10**6).map("segment_size_mb:{}".format), st.just(BAD_SEGMENT_SIZE)),
)


@pytest.mark.npu_requirement("settings.accepted-or-refused")
@across_processes(max_examples=8)
@given(
    entries=VALID_ENTRIES,
    mistake=st.none() | MISTAKES,
    place=st.integers(0, 6),
    comma=st.sampled_from([",", " , "]),
)
def test_valid_entries_are_accepted_and_one_mistake_is_not(npu_fresh, npu_stack, entries, mistake, place, comma):
    wrong, answers = ([mistake[0]], mistake[1]) if mistake else ([], ACCEPTED)
    setting = comma.join([*entries[:place], *wrong, *entries[place:]])
    npu_fresh(start_the_device, in_dialect(npu_stack, answers), env=only(setting))

"""Where the settings come from, and how they change after the device has started."""

import os

import pytest

from npu_cts.harness.assertions.symptoms import symptom_of
from npu_cts.suites.allocators.answers import OK, by_pytorch, check_answer, in_dialect, start_the_device
from npu_cts.suites.allocators.conf import MB, allocate, megabytes, only

pytestmark = pytest.mark.npu
COARSE = "roundup_power2_divisions:4"
# The two came in one change.
setter_takes_the_split_limit = pytest.mark.npu_needs_keys("max_non_split_rounding_mb")


def block_for_66_mb(npu):
    npu.empty_cache()
    _block = allocate(npu, 66 * MB)
    return megabytes(npu, "allocated_bytes")


def splits_100_mb(npu):
    npu.empty_cache()
    return allocate(npu, 100 * MB).data_ptr() == allocate(npu, 30 * MB).data_ptr()


@pytest.mark.npu_requirement("settings.one-variable")
def test_c10_reads_pytorchs_variable_but_not_beside_its_own(npu_fresh, npu_stack):
    shared = {**only(None), "PYTORCH_ALLOC_CONF": COARSE}
    assert npu_fresh(block_for_66_mb, env=shared)[0].value == in_dialect(npu_stack, (66, 80))

    answer = in_dialect(npu_stack, (OK, (RuntimeError, "set only one")))
    npu_fresh(start_the_device, answer, env={**shared, "PYTORCH_NPU_ALLOC_CONF": "page_size:1g"})


@pytest.mark.npu_requirement("settings.read-once")
def test_the_variable_is_read_once_for_every_device(npu_fresh):
    def body(npu):
        os.environ["PYTORCH_NPU_ALLOC_CONF"] = COARSE
        assert block_for_66_mb(npu) == 80
        os.environ["PYTORCH_NPU_ALLOC_CONF"] = "roundup_power2_divisions:2"
        assert block_for_66_mb(npu) == 80
        npu.set_device(1)
        assert block_for_66_mb(npu) == 80

    npu_fresh(body, cards=2, env=only(None))


@pytest.mark.npu_requirement("settings.setter-keys")
def test_the_setter_refuses_other_keys_and_then_changes_nothing_that_it_was_given(npu_fresh, npu_stack):
    def body(npu, unsupported):
        assert block_for_66_mb(npu) == 66
        for text in (COARSE, "page_size:1g", "garbage_collection_threshold:0.5"):
            check_answer(unsupported, lambda text=text: npu.set_allocator_settings(text))
        assert (block_for_66_mb(npu), megabytes(npu, "reserved_bytes")) == (66, 66)

    npu_fresh(body, in_dialect(npu_stack, by_pytorch("unsupported setting")), env=only(None))


@pytest.mark.npu_needs_keys("per_process_memory_fraction")
@pytest.mark.npu_requirement("settings.setter-keys")
def test_the_setter_takes_the_fraction_only_where_it_takes_the_newest_keys(npu_fresh, npu_stack):
    # The legacy setter looks for a key in its own list first, and so it calls an unknown key unsupported too.
    refusals = {
        "per_process_memory_fraction:1": in_dialect(npu_stack, by_pytorch("unsupported setting")),
        "throw_on_npumalloc_oom:False": in_dialect(npu_stack, by_pytorch("unsupported setting", "Unrecognized key")),
    }

    def body(npu, newest):
        npu.current_stream()
        for text, older in refusals.items():
            check_answer(OK if newest else older, lambda text=text: npu.set_allocator_settings(text))

    npu_fresh(body, "throw_on_npumalloc_oom" in npu_stack.allocator_keys, env=only(None))


@pytest.mark.npu_requirement("settings.setter-keys", "allocator.expandable")
def test_the_setter_switches_expandable_segments_on_and_off(npu_fresh):
    def body(npu):
        live = []
        for expandable, reserved in ((None, 12), (True, 12 + 20), (False, 12 + 20 + 20), (True, 12 + 20 + 20)):
            if expandable is not None:
                npu.set_allocator_settings(f"expandable_segments:{expandable}")
            live.append(allocate(npu, 12 * MB if expandable is None else 4 * MB))
            assert megabytes(npu, "reserved_bytes") == reserved
        assert sorted(each["is_expandable"] for each in npu.memory_snapshot()) == [False, False, True]

    npu_fresh(body, env=only(None))


@pytest.mark.npu_requirement("settings.setter-resets")
def test_a_setter_call_resets_the_split_limit_and_the_roundup(npu_fresh, npu_stack):
    def body(npu, empty_text_resets):
        def effects():
            return splits_100_mb(npu), block_for_66_mb(npu)

        from_the_variable, defaults = (False, 80), (True, 66)
        assert effects() == from_the_variable
        npu.set_allocator_settings("")
        after_empty_text = effects()
        with symptom_of("setter-keeps-roundup", only_if=after_empty_text == (True, 80)):
            assert after_empty_text == (defaults if empty_text_resets else from_the_variable)
        npu.set_allocator_settings("expandable_segments:False")
        assert effects() == defaults
        # This would conflict with the threshold, had that stayed.
        npu.set_allocator_settings("expandable_segments:True")

    setting = f"{COARSE},max_split_size_mb:50,garbage_collection_threshold:0.5"
    npu_fresh(body, in_dialect(npu_stack, (True, False)), env=only(setting))


@setter_takes_the_split_limit
@pytest.mark.npu_requirement("settings.refusal-changes-nothing")
def test_a_conflict_in_the_setter_leaves_the_settings_as_they_were(npu_fresh):
    def body(npu):
        npu.current_stream()
        with pytest.raises(RuntimeError, match="cannot be enabled with"):
            npu.set_allocator_settings("expandable_segments:True,max_split_size_mb:50")
        _block = allocate(npu, MB)
        with symptom_of("refused-setting-is-applied"):
            assert not npu.memory_snapshot()[0]["is_expandable"], "the refused setting is in force"

    npu_fresh(body, env=only(None))


@setter_takes_the_split_limit
@pytest.mark.npu_requirement("settings.setter-keys", "allocator.statistics")
def test_the_setters_split_limit_applies_and_shows_in_the_statistics(npu_fresh):
    def body(npu):
        assert splits_100_mb(npu)
        npu.set_allocator_settings("max_split_size_mb:50")
        assert not splits_100_mb(npu)
        shown = npu.memory_stats()["max_split_size"]
        with symptom_of("split-limit-statistic", only_if=shown == -1):
            assert shown == 50 * MB, f"the statistic is {shown}"

    npu_fresh(body, env=only(None))


@pytest.mark.npu_requirement("settings.cuda-variable")
def test_cudas_variable_does_not_reach_the_allocator(npu_fresh):
    (result,) = npu_fresh(block_for_66_mb, env={**only(None), "PYTORCH_CUDA_ALLOC_CONF": COARSE})
    with symptom_of("cuda-variable-applies"):
        assert result.value == 66, "the setting for CUDA is in force"

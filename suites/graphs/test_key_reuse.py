"""Lengths that the update plan names make no new key, so a decode loop records once and then replays."""

import re

import pytest
from hypothesis import example, given

from npu_cts.fixtures import EXACT, assert_close, watch_graphs
from npu_cts.fixtures.properties import across_processes
from npu_cts.harness.assertions.symptoms import symptom_of
from npu_cts.suites.graphs import scenario
from npu_cts.suites.graphs.graphed import Graphed, data
from npu_cts.suites.graphs.scenario import LENGTHS, routes

pytestmark = [pytest.mark.npu, pytest.mark.npu_captures, pytest.mark.npu_needs("graph-tree")]
MOST_KEYS = 2
"""A compiler may take the first lengths for constants, and generalise on the second call."""


def call_with_each(npu, route, lengths):
    """Gives the calls that reached NPUGraph. Checks every output, as a reused graph must still be right."""
    call, steps = scenario.through_the_tree(npu, route), scenario.make_steps(npu, lengths)
    with watch_graphs(npu) as seen:
        for previous, step in zip([None, *steps], steps, strict=False):
            scenario.check_output(npu, step, call(step), previous)
    return seen.replays, seen.updates, seen.graphs


def assert_reuse(result, calls):
    replays, updates, recordings = result.value
    warm_ups = calls - replays
    with symptom_of("lengths-in-key", only_if=warm_ups > MOST_KEYS):
        assert 1 <= warm_ups <= MOST_KEYS, f"{warm_ups} warm-ups for {calls} calls"
    assert 1 <= recordings <= MOST_KEYS, f"{recordings} recordings for {calls} calls"
    assert updates == calls - warm_ups, f"{updates} updates for {calls - warm_ups} calls past warm-up"


@routes
@pytest.mark.npu_requirement("tree.planned-ints-share-a-key", "tree.one-update-per-replay")
def test_new_lengths_reuse_the_recording(npu_ranks, route):
    (result,) = npu_ranks(call_with_each, route, LENGTHS)
    assert_reuse(result, len(LENGTHS))


@routes
@pytest.mark.npu_requirement("tree.planned-ints-share-a-key", "tree.one-update-per-replay")
@across_processes(max_examples=6)
@example(lengths=[((1, 128), (128, 1)), ((128, 1), (1, 128)), ((2, 2), (2, 2)), ((128, 128), (128, 128))])
@given(lengths=scenario.any_lengths)
def test_any_lengths_reuse_the_recording(npu_ranks, route, lengths):
    (result,) = npu_ranks(call_with_each, route, lengths)
    assert_reuse(result, len(lengths))


@routes
@pytest.mark.npu_needs("tree-logs")
@pytest.mark.npu_requirement("tree.logs")
def test_no_key_holds_a_length(npu_ranks, route):
    (result,) = npu_ranks(call_with_each, route, LENGTHS, logs=True)
    log = result.log

    keys = [fields["key"] for fields in log.fields("NPUGRAPH-TREE Compile recording")]
    with symptom_of("lengths-in-key"):
        assert len(keys) <= MOST_KEYS, f"{len(keys)} keys for {len(LENGTHS)} calls\n{log}"
    # A compiler puts the tensors' sizes in the key, and one of those is also a length.
    assert {int(each) for key in keys for each in re.findall(r"\d+", key)} <= set(scenario.SHAPE), str(log)
    log.assert_count("NPUGRAPH-TREE Warmup Running warmup", len(keys))
    assert 1 <= log.count("NPUGRAPH-TREE Node Record function=") <= len(keys), str(log)
    log.assert_count("NPUGraph: updating graph", len(LENGTHS) - len(keys))
    log.assert_order("state=WARMUP", "state=RECORDING", "state=EXECUTION")


@pytest.mark.parametrize("calls", [[(2,), (3,)], [(2, 5), (3, 5), (2, 7)]], ids=["one-int", "two-ints"])
@pytest.mark.npu_requirement("tree.other-ints-make-keys")
def test_an_int_outside_the_plan_makes_a_key(npu_ranks, calls):
    def function(tensor, factor, offset=0):
        return tensor * factor + offset

    def body(npu):
        graphed = Graphed(npu, function)
        with watch_graphs(npu) as seen:
            for step, ints in enumerate(calls * 4):
                npu.mark_step_begin()
                assert_close(graphed(npu.to_device(data(step)), *ints), function(data(step), *ints), EXACT)

        assert (seen.graphs, seen.replays, seen.updates) == (len(calls), 3 * len(calls), 0)

    npu_ranks(body)


@pytest.mark.npu_needs("tree-logs")
@pytest.mark.npu_requirement("tree.logs")
def test_the_log_names_each_key_and_each_repeated_warm_up(npu_ranks):
    def body(npu):
        graphed, x = Graphed(npu, lambda x, *ints: x + sum(ints)), npu.to_device(data(0))
        _outputs = [graphed(x, 7), graphed(x, 7), graphed(x, 7)]
        Graphed(npu, lambda x, *ints: x + 1)(x, 5, 6)
        Graphed(npu, lambda x: x + 1)(x)

    (result,) = npu_ranks(body, logs=True)
    assert [each["key"] for each in result.log.fields("NPUGRAPH-TREE Compile recording")] == ["7", "(5, 6)", "None"]
    result.log.assert_count("NPUGRAPH-TREE Warmup Running warmup", 3)
    result.log.assert_count("NPUGRAPH-TREE Eager Running eager", 2)
    assert [each["node"] for each in result.log.fields("state=WARMUP")] == [f"GraphID(id={-n})" for n in range(1, 6)]

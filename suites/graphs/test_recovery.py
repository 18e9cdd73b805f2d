"""Graphs after a reset, a refusal or an error, and off the first device. No case here may hang a card."""

import time
from unittest import mock

import pytest

from npu_cts.fixtures import NOT_BLOCKING, watch_graphs
from npu_cts.harness.assertions.symptoms import symptom_of
from npu_cts.suites.graphs.decoding import FULL, Captured, Layer, from_inputs, kv, plan_entry
from npu_cts.suites.graphs.graphed import Graphed

pytestmark = [pytest.mark.npu, pytest.mark.npu_captures]
SECONDS_FOR_ONE_REPLAY = 2


def planned_decoder(npu):
    """It has warmed up and recorded."""
    layer = Layer(npu)
    graphed = Graphed(npu, lambda *lengths: layer(list(lengths)), plan=[plan_entry(from_inputs(0, 1))])
    for _ in range(2):
        graphed(*FULL)
    return layer, graphed


@pytest.mark.npu_requirement("graph.replay-awaits-update")
def test_a_replay_does_not_start_with_the_old_lengths(npu_ranks):
    def body(npu):
        model = Captured(npu)
        model.graph.replay()
        held = not npu.current_stream().query()
        model.graph.update([kv([3, 4])])
        with symptom_of("no-value-wait"):
            assert held, "the replay did not wait for its update"
        model.check([3, 4])

    npu_ranks(body, env=NOT_BLOCKING)


@pytest.mark.npu_needs("deferred-update", "value-wait")
@pytest.mark.npu_requirement("update.blocking-order")
def test_every_value_that_makes_launches_block_also_stops_the_deferral(npu_fresh):
    def body(npu):
        layer, graphed = planned_decoder(npu)
        replay = npu.NPUGraph.replay

        def replay_if_it_can_end(graph):
            with symptom_of("blocking-read-twice"):
                assert seen.updates == 1, "a blocking replay would wait for an update that comes after it"
            replay(graph)

        with mock.patch.object(npu.NPUGraph, "replay", replay_if_it_can_end), watch_graphs(npu) as seen:
            layer.check(graphed(3, 4), [3, 4], stale=FULL)

    npu_fresh(body, env={"ASCEND_LAUNCH_BLOCKING": "2"})


@pytest.mark.npu_needs("deferred-update", "value-wait")
@pytest.mark.npu_requirement("update.after-an-error")
def test_a_refused_length_leaves_no_replay_waiting(npu_fresh):
    def body(npu):
        layer, graphed = planned_decoder(npu)
        with pytest.raises(RuntimeError, match=str(2**70)):
            graphed(2**70, 4)
        deadline = time.monotonic() + SECONDS_FOR_ONE_REPLAY
        while not npu.current_stream().query():
            with symptom_of("failed-update-leaves-replay"):
                assert time.monotonic() < deadline, "the replay still waits for its update"
        layer.check(graphed(3, 4), [3, 4], stale=FULL)

    npu_fresh(body, env=NOT_BLOCKING)


@pytest.mark.npu_requirement("graph.private-update-stream")
def test_no_drawn_stream_is_the_update_stream(npu_ranks):
    def body(npu):
        updates = npu.update_stream_of(npu.NPUGraph())
        drawn = [npu.Stream(priority=priority) for priority in (0, -1) for _ in range(32)]
        with symptom_of("update-stream-in-pool"):
            assert updates not in drawn, "a replay on one of these streams would wait for an update behind it"

    npu_ranks(body)


@pytest.mark.npu_needs("value-wait")
@pytest.mark.npu_requirement("graph.update-on-any-device")
def test_a_graph_on_a_second_device_can_be_updated(npu_fresh):
    def body(npu):
        graph = npu.NPUGraph()
        npu.set_device(1)
        layer = Layer(npu)
        with npu.graph(graph, stream=npu.Stream(), auto_dispatch_capture=True):
            output = layer(FULL)
        graph.update([kv([3, 4])])
        graph.replay()
        layer.check(output, [3, 4], stale=FULL)

    npu_fresh(body, cards=2)


@pytest.mark.npu_needs("value-wait")
@pytest.mark.npu_requirement("graph.life-cycle")
def test_a_reset_graph_forgets_its_updatable_operators(npu_fresh):
    def body(npu):
        model = Captured(npu)
        model.graph.reset()
        with npu.graph(model.graph, auto_dispatch_capture=True):
            outputs = [model.layers[0](FULL) for _ in range(2)]
        model.graph.update([kv([3, 4]), kv([5, 6])])
        model.graph.replay()
        model.layers[0].check(outputs[1], [5, 6], stale=[3, 4])

    npu_fresh(body)


@pytest.mark.npu_requirement("graph.refusal-changes-nothing")
def test_a_refused_capture_restores_the_stream(npu_fresh):
    def body(npu):
        refusal = pytest.raises(RuntimeError, match="Unknown capture error mode")
        with refusal, npu.graph(npu.NPUGraph(), capture_error_mode="strict"):
            pass
        with symptom_of("refused-capture-keeps-stream"):
            assert npu.current_stream() == npu.default_stream(), "the capture's stream is still current"

    npu_fresh(body)

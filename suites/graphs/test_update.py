"""NPUGraph.update, on a graph with two attention operators."""

import pytest

from npu_cts.fixtures import NOT_BLOCKING
from npu_cts.suites.graphs import scenario

pytestmark = pytest.mark.npu
FULL = [scenario.SEQUENCE] * scenario.BATCH


class TwoLayers:
    def __init__(self, npu):
        self.npu = npu
        self.steps = scenario.make_steps(npu, [(FULL, FULL)] * 2)
        self.graph = npu.NPUGraph()
        self.captured_arguments = [step.arguments for step in self.steps]
        with npu.graph(self.graph, auto_dispatch_capture=True):
            self.outputs = [scenario.attention_of(npu)(*each) for each in self.captured_arguments]

    def replay_and_check(self, *kv_lengths):
        self.graph.replay()
        self.check(*kv_lengths)

    def check(self, *kv_lengths):
        for step, output, lengths in zip(self.steps, self.outputs, kv_lengths, strict=True):
            previous = scenario.Step(step.host, step.device, FULL, step.kv_lengths)
            step.kv_lengths = lengths
            scenario.check_output(self.npu, step, output, previous)


def kv(lengths):
    return {"actual_seq_kvlen": lengths}


@pytest.mark.npu_requirement("graph.update-entries")
def test_one_entry_reaches_every_operator_and_several_go_in_capture_order(npu_ranks):
    def body(npu):
        layers = TwoLayers(npu)
        layers.graph.update([kv([20, 30])])
        layers.replay_and_check([20, 30], [20, 30])
        layers.graph.update([kv([90, 5]), kv([7, 100])])
        layers.replay_and_check([90, 5], [7, 100])

    npu_ranks(body)


@pytest.mark.npu_requirement("graph.update-entries")
def test_another_number_of_entries_is_refused_and_releases_nothing(npu_ranks):
    def body(npu):
        layers = TwoLayers(npu)
        for count in (0, 3):
            with pytest.raises(RuntimeError, match="need to be updated by capture"):
                layers.graph.update([kv([1, 1])] * count)
        layers.graph.replay()
        assert not npu.current_stream().query()
        layers.graph.update([kv([20, 30])])
        layers.check([20, 30], [20, 30])

    npu_ranks(body, env=NOT_BLOCKING)


@pytest.mark.npu_requirement("graph.update-keys")
def test_omitted_keys_keep_their_value_and_unknown_ones_are_ignored(npu_ranks):
    def body(npu):
        layers = TwoLayers(npu)
        layers.captured_arguments[0][-1][:] = [1, 1]  # The graph has its own copy of this list.
        layers.graph.update([{}, kv([7, 100])])
        layers.replay_and_check(FULL, [7, 100])
        layers.graph.update([kv([9, 9]), {"actual_seq_lengths_kv": [50, 50]}])
        layers.replay_and_check([9, 9], [7, 100])

    npu_ranks(body)


@pytest.mark.npu_requirement("graph.one-update-one-replay")
def test_each_replay_waits_for_an_update_of_its_own(npu_ranks):
    def body(npu):
        layers = TwoLayers(npu)
        layers.graph.update([kv([20, 30])])
        layers.replay_and_check([20, 30], [20, 30])

        layers.graph.replay()
        held = not npu.current_stream().query()
        layers.graph.update([kv([90, 5])])
        assert held
        layers.check([90, 5], [90, 5])

    npu_ranks(body, env=NOT_BLOCKING)


@pytest.mark.npu_requirement("graph.update-needs-auto-dispatch")
def test_a_graph_captured_without_auto_dispatch_refuses_updates(npu_ranks):
    def body(npu):
        (step,), graph = scenario.make_steps(npu, [(FULL, [20, 30])]), npu.NPUGraph()
        with npu.graph(graph):
            output = scenario.attention_of(npu)(*step.arguments)
        with pytest.raises(RuntimeError, match="does not support update"):
            graph.update([kv([1, 1])])
        graph.replay()
        scenario.check_output(npu, step, output)

    npu_ranks(body)

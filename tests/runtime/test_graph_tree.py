"""The parts of the reference's tree that no conformance case reaches."""

import pytest
import torch

from npu_cts.fixtures import watch_graphs
from npu_cts.reference.runtime.graphs.deferred_update import Order, decide, replay_with_update
from npu_cts.reference.runtime.graphs.nodes import Mode


def model_of(function):
    def model(inputs):
        arguments = list(inputs)
        inputs.clear()
        return function(*arguments)

    return model


@pytest.mark.parametrize(
    ("auto_dispatch", "has_updates", "blocking", "order"),
    [
        (True, True, False, Order.DEFERRED),
        (True, True, True, Order.BEFORE),
        (False, True, False, Order.BEFORE),
        (False, True, True, Order.BEFORE),
        *[(auto, False, blocking, Order.NO_UPDATE) for auto in (True, False) for blocking in (True, False)],
    ],
)
def test_the_decision_table(auto_dispatch, has_updates, blocking, order):
    assert decide(auto_dispatch, has_updates, blocking) is order


def test_without_auto_dispatch_nothing_is_updated(npu):
    with npu.graph(graph := npu.NPUGraph()):
        pass
    with watch_graphs(npu) as seen:
        replay_with_update(graph, [{"actual_seq_kvlen": [1]}], lambda: seen.order.append("copy"))
    assert seen.order == ["copy", "replay"]


@pytest.mark.parametrize(
    ("backward_ran", "marked", "survives"), [(False, False, True), (True, False, False), (False, True, False)]
)
def test_a_pending_backward_keeps_the_path_open_unless_steps_are_marked(npu, backward_ran, marked, survives):
    forest, x = npu._forest, npu.to_device(torch.ones(2))
    forward, backward = (
        forest.graphify(model_of(lambda x: [x * 2]), mode=mode) for mode in (Mode.FORWARD, Mode.BACKWARD)
    )
    (saved,) = forward([x])
    if backward_ran:
        backward([saved])
    forest.compiled_calls += 1
    if marked:
        forest.mark_step_begin()
    forward([x])
    assert (saved.backing.stale_reason is None) == survives


def test_a_child_is_recorded_again_when_an_output_that_was_dead_is_alive(npu):
    first = npu.graphify(model_of(lambda x: [x + 1, x + 2]), outputs=2)
    second = npu.graphify(model_of(lambda x: [x * 2]), outputs=1)
    with watch_graphs(npu) as seen:
        graphs = []
        for keep_both in (False, False, False, True, True, False):
            npu.mark_step_begin()
            outputs = first([npu.to_device(torch.ones(2))])[: 2 if keep_both else 1]
            assert second([outputs[0]])[0].cpu().tolist() == [4, 4]
            graphs.append(seen.graphs)
            del outputs
    assert graphs == [0, 2, 2, 3, 3, 3]


def test_an_output_that_is_a_view_of_a_parameter_never_goes_stale(npu):
    graphed, weight = npu.graphify(model_of(lambda w: [w[1:]]), outputs=1, static_inputs=[0]), npu.empty([3])
    views = []
    for _ in range(3):
        npu.mark_step_begin()
        views += graphed([weight])
    weight.fill_(4)
    assert [each.cpu().tolist() for each in views] == [[4, 4]] * 3


def test_more_than_eight_keys_warn_once(npu):
    graphed = npu.graphify(model_of(lambda x, n: [x * n]), outputs=1)
    with pytest.warns(UserWarning, match="more than 8 keys") as warned:
        _outputs = [graphed([npu.empty([1]), key]) for key in range(12)]
    assert len(warned) == 1


def test_compile_keeps_shapes_and_bare_ints_apart(npu):
    compiled = npu.compile(lambda x, factor: {"product": x * factor})
    with watch_graphs(npu) as seen:
        for size, factor in [(2, 3), (4, 3), (2, 5)] * 3:
            assert compiled(npu.to_device(torch.ones(size)), factor)["product"].cpu().tolist() == [factor] * size
    assert (seen.graphs, seen.replays) == (3, 6)


def test_compile_refuses_a_length_that_is_also_an_operand(npu):
    with pytest.raises(TypeError):
        npu.compile(lambda x, lengths: x * lengths[0])(npu.empty([1]), [3])

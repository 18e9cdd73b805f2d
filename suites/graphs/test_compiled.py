"""torch.compile over the tree: generations, training, and what gets no graph."""

import gc
import os

import pytest

from npu_cts.fixtures import EXACT, NOT_BLOCKING, assert_close, assert_differs, torch, watch_graphs
from npu_cts.harness.assertions.symptoms import symptom_of
from npu_cts.suites.graphs import scenario
from npu_cts.suites.graphs.decoding import FULL, Layer
from npu_cts.suites.graphs.graphed import Graphed, data

pytestmark = [pytest.mark.npu, pytest.mark.npu_captures, pytest.mark.npu_needs("graph-tree")]
through_ascendc = pytest.mark.npu_needs("update-plan", "ascendc-backend", "value-wait")
STALE = "overwritten by a subsequent run"


def squared_error(weight, inputs, targets):
    error = inputs @ weight - targets
    return (error * error).sum()


def train(loss_of, to_device, steps):
    generator = torch.Generator().manual_seed(0)
    weight, history = to_device(torch.randn(4, 2, generator=generator)).requires_grad_(), []
    for _ in range(steps):
        inputs, targets = (to_device(torch.randn(8, width, generator=generator) / 4) for width in (4, 2))
        loss = loss_of(weight, inputs, targets)
        loss.backward()
        with torch.no_grad():
            weight -= weight.grad * 0.25
        history.append((loss.detach().cpu().clone(), weight.detach().cpu().clone()))
        weight.grad = None
    return history


@pytest.mark.npu_requirement("tree.training")
def test_training_replays_both_passes_and_follows_the_cpu(npu_ranks):
    def body(npu):
        with watch_graphs(npu) as seen:
            history = train(npu.compile_npugraphs(squared_error), npu.to_device, steps=5)

        assert (seen.graphs, seen.replays) == (2, 2 * 4)
        for got, expected in zip(history, train(squared_error, torch.clone, steps=5), strict=True):
            assert_close(got[0], expected[0], what="the loss")
            assert_close(got[1], expected[1], what="the weight")
        assert_differs(history[-1][1], history[-2][1])

    npu_ranks(body)


@pytest.mark.parametrize("between", ["nothing", "backward", "mark"])
@pytest.mark.npu_requirement("tree.pending-backward", "tree.marked-step")
def test_an_output_survives_the_next_call_only_while_its_backward_is_pending(npu_ranks, between):
    def body(npu):
        square, x = npu.compile_npugraphs(lambda x: x * x), npu.to_device(data(0).float()).requires_grad_()
        first = square(x)
        if between == "backward":
            first.sum().backward()
        elif between == "mark":
            npu.mark_step_begin()
        second = square(x)

        if between == "nothing":
            (first + second).sum().backward()
            assert_close(first, data(0) ** 2)
            assert_close(x.grad, data(0) * 4)
        else:
            with pytest.raises(RuntimeError, match=STALE):
                first + 1

    npu_ranks(body)


@through_ascendc
@pytest.mark.npu_requirement("tree.stale-outputs", "tree.marked-step")
def test_each_compiled_call_is_a_generation_until_a_step_is_marked(npu_ranks):
    def body(npu):
        call, (step,) = scenario.through_the_tree(npu, "ascendc"), scenario.make_steps(npu, scenario.LENGTHS[1:2])
        first = call(step)
        call(step)
        with pytest.raises(RuntimeError, match=STALE):
            first + 1

        npu.mark_step_begin()
        outputs = [call(step) for _ in range(3)]
        assert len({each.data_ptr() for each in outputs}) == 3
        for output in outputs:
            scenario.check_output(npu, step, output)

    npu_ranks(body)


@pytest.mark.npu_requirement("tree.cpu-nodes")
def test_a_function_that_computes_on_the_cpu_gets_no_graph(npu_ranks):
    def replays_of(npu, place):
        compiled = npu.compile_npugraphs(lambda x, factor: x * (factor + 1))
        with watch_graphs(npu) as seen:
            for step in range(4):
                npu.mark_step_begin()
                output = compiled(npu.to_device(data(step)), place(torch.tensor(step, dtype=torch.int32)))
                assert_close(output, data(step) * (step + 1), EXACT)
        return seen.replays

    def body(npu):
        assert (replays_of(npu, npu.to_device), replays_of(npu, torch.clone)) == (3, 0)

    npu_ranks(body)


@pytest.mark.npu_requirement("tree.equals-eager")
def test_each_shape_gets_a_graph_of_its_own(npu_ranks):
    def body(npu):
        compiled = npu.compile_npugraphs(lambda x: x * 3)
        with watch_graphs(npu) as seen, torch.no_grad():
            for step, size in enumerate([4, 8] * 3):
                npu.mark_step_begin()
                x = npu.to_device(data(step)[:size].float()).requires_grad_()
                assert_close(compiled(x), data(step)[:size] * 3)
        assert (seen.graphs, seen.replays) == (2, 4)

    npu_ranks(body)


@pytest.mark.parametrize("calls", [[(4, 2)] * 3 + [(4, 3)] * 2, [(4, 2)] * 3 + [(8, 2)] * 2], ids=["int", "size"])
@pytest.mark.npu_requirement("tree.dynamic-shapes")
def test_a_symbolic_int_or_size_does_not_share_a_graph_with_another(npu_ranks, calls):
    def body(npu):
        compiled = npu.compile_npugraphs(lambda x, factor: x * factor, dynamic=True)
        with watch_graphs(npu) as seen:
            for step, (size, factor) in enumerate(calls):
                npu.mark_step_begin()
                output = compiled(npu.to_device(data(step)[:size]), factor)
                with symptom_of("symbolic-ints-share-a-graph"):
                    assert_close(output, data(step)[:size] * factor, EXACT, "the product")
        assert seen.graphs == 2

    npu_ranks(body, env=NOT_BLOCKING)


@pytest.mark.npu_requirement("tree.inference")
def test_inference_replays_with_no_marked_steps(npu_ranks):
    def body(npu):
        compiled = npu.compile_npugraphs(lambda x: x * 3)
        with watch_graphs(npu) as seen:
            for step in range(4):
                output = compiled(npu.to_device(data(step)))
                assert_close(output, data(step) * 3, EXACT)
        with symptom_of("inference-awaits-backward", only_if=seen.replays == 0):
            assert seen.replays == 3, f"{seen.replays} replays in 4 calls"

    npu_ranks(body)


@pytest.mark.npu_requirement("tree.cpu-nodes")
def test_a_backward_pass_that_computes_on_the_cpu_runs_eagerly(npu_ranks):
    def body(npu):
        class Halved(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, gradient: gradient * (torch.ones(()) / 2))

        compiled, x = npu.compile_npugraphs(lambda x: Halved.apply(x)), npu.to_device(torch.ones(4)).requires_grad_()
        for step in range(1, 4):
            compiled(x).sum().backward()
            assert_close(x.grad, torch.full((4,), step / 2))

    npu_ranks(body)


@through_ascendc
@pytest.mark.npu_requirement("tree.length-used-otherwise")
def test_a_length_that_is_also_a_bound_does_not_go_stale(npu_ranks):
    def body(npu):
        layer = Layer(npu)
        _, key, value = (npu.to_device(each[:1]) for each in layer.host)  # The keys serve as queries too.
        compiled = npu.compile(lambda k, v, lengths: layer(lengths, (k[:, : lengths[0]], k, v)))
        with watch_graphs(npu) as seen:
            for lengths in [[10], [20], [15], [12]] * 2:
                output = compiled(key, value, lengths)
                with symptom_of("length-also-a-size"):
                    assert output.shape[1] == lengths[0], f"{output.shape[1]} rows for a length of {lengths[0]}"
                assert_close(output, layer(lengths, (key[:, : lengths[0]], key, value)))
        assert seen.replays > 0

    npu_ranks(body)


def compile_and_call(npu, layer):
    compiled = npu.compile(lambda q, k, v, lengths: layer(lengths, (q, k, v)))
    for _ in range(3):
        layer.check(compiled(*layer.device, list(FULL)), FULL)
    return compiled


@through_ascendc
@pytest.mark.npu_requirement("tree.backends-mix")
def test_ascendc_compiles_after_a_tree_has_recorded(npu_fresh):
    def body(npu):
        double = Graphed(npu, lambda x: x * 2)
        os.environ.pop("TORCHINDUCTOR_NPU_BACKEND", None)  # The adapter's workaround.
        for _ in range(2):
            double(npu.to_device(data(0)))
        compile_and_call(npu, Layer(npu))

    npu_fresh(body)


@through_ascendc
@pytest.mark.npu_requirement("tree.reset")
def test_resetting_the_compiler_destroys_its_graphs(npu_fresh):
    def body(npu):
        def reserved():
            npu.empty_cache()
            return npu.memory_stats()["reserved_bytes.all.current"]

        # A driver that pools queues keeps them whatever torch_npu does, and then only memory can tell.
        counts_streams, layer = npu.destroying_a_graph_frees_streams(), Layer(npu)
        compiled = compile_and_call(npu, layer)
        streams_left, held = npu.available_streams(), reserved()
        del compiled
        npu.reset_compiler()
        gc.collect()
        assert not counts_streams or npu.available_streams() > streams_left, "the graphs still hold their streams"
        assert reserved() < held, "the graphs still hold their memory"

    npu_fresh(body)

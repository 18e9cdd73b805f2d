"""The graph tree's paths: phases, branches, the life of outputs, and the plans that it refuses."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npu_cts.fixtures import EXACT, assert_close, torch, watch_graphs
from npu_cts.fixtures.properties import across_processes
from npu_cts.suites.graphs import scenario

pytestmark = pytest.mark.npu


class Graphed:
    """A function of tensors, through the tree. Its Python runs only in a warm-up or a recording."""

    def __init__(self, npu, function, **options):
        self.python_runs = 0

        def model(inputs):
            self.python_runs += 1
            arguments = list(inputs)
            inputs.clear()
            return [function(*arguments)]

        self._call = npu.graphify(model, outputs=1, **options)

    def __call__(self, *arguments):
        return self._call(list(arguments))[0]


def data(step):
    return torch.arange(6.0) + 10 * step


@pytest.mark.npu_requirement("tree.phases")
def test_a_key_warms_up_then_records_then_replays(npu_ranks):
    def body(npu):
        double, history = Graphed(npu, lambda x: x * 2), []
        with watch_graphs(npu) as seen:
            for step in range(4):
                npu.mark_step_begin()
                assert_close(double(npu.to_device(data(step))), data(step) * 2, EXACT)
                history.append((double.python_runs, seen.replays))

        assert history == [(1, 0), (2, 1), (2, 2), (2, 3)]
        assert seen.updates == 0

    npu_ranks(body)


@pytest.mark.npu_requirement("tree.path-end")
def test_a_path_ends_when_its_outputs_are_dead_and_not_before(npu_ranks):
    def body(npu):
        double, x = Graphed(npu, lambda x: x * 2), npu.to_device(data(0))
        with watch_graphs(npu) as seen:
            view_of_a_warm_up = double(x)[1:]
            double(x)
            assert seen.replays == 0

            del view_of_a_warm_up
            for _ in range(3):
                double(x)
        assert (seen.graphs, seen.replays) == (1, 3)

    npu_ranks(body)


@pytest.mark.npu_requirement("tree.stale-outputs")
def test_a_new_step_makes_warm_up_and_recording_outputs_raise(npu_ranks):
    def body(npu):
        double, outputs = Graphed(npu, lambda x: x * 2), []
        for step in range(3):
            npu.mark_step_begin()
            outputs.append(double(npu.to_device(data(step))))

        for stale in outputs[:2]:
            with pytest.raises(RuntimeError, match="overwritten by a subsequent run"):
                stale + 1
        assert_close(outputs[2], data(2) * 2, EXACT)

    npu_ranks(body)


@pytest.mark.npu_requirement("tree.paths")
def test_diverging_paths_each_record_once(npu_ranks):
    def body(npu):
        trunk = Graphed(npu, lambda x: x + 1)
        branches = {factor: Graphed(npu, lambda x, factor=factor: x * factor) for factor in (2, 3)}
        with watch_graphs(npu) as seen:
            for step, factor in enumerate([2, 2, 2, 3, 3, 2, 3, 2]):
                npu.mark_step_begin()
                shared = trunk(npu.to_device(data(step)))
                assert_close(branches[factor](shared), (data(step) + 1) * factor, EXACT)
                assert_close(shared, data(step) + 1, EXACT)
                del shared

        assert [each.python_runs for each in (trunk, *branches.values())] == [2, 2, 2]
        assert seen.graphs == 3

    npu_ranks(body)


@pytest.mark.npu_requirement("tree.paths", "tree.live-outputs")
@across_processes(max_examples=25)
@given(
    generations=st.lists(
        st.lists(st.tuples(st.integers(0, 1), st.booleans(), st.booleans()), min_size=1, max_size=3),
        min_size=1,
        max_size=3,
    ),
    order=st.lists(st.integers(0, 2), min_size=4, max_size=10),
)
def test_outputs_live_through_their_generation_on_any_path(npu_ranks, generations, order):
    """Each call is: which function, whether it takes the previous output, and whether its output is kept."""
    functions = (lambda x: x * 2 + 1, lambda x: (x - 3) * 2)

    def run_generation(npu, graphed, step, calls):
        kept, last = [], None
        for which, chained, keep in calls:
            source, on_host = last if chained and last else (npu.to_device(data(step)), data(step))
            last = graphed[which](source), functions[which](on_host)
            kept += [last] * keep
            del source
        for output, expected in [*kept, last]:
            assert_close(output, expected, EXACT)

    def body(npu):
        graphed = [Graphed(npu, function) for function in functions]
        with watch_graphs(npu) as seen:
            for step, choice in enumerate(order):
                npu.mark_step_begin()
                run_generation(npu, graphed, step, generations[choice % len(generations)])
        assert seen.replays > 0

    npu_ranks(body)


@pytest.mark.npu_requirement("tree.static-inputs")
def test_a_parameter_is_read_in_place_and_records_again_when_it_moves(npu_ranks):
    def body(npu):
        scale = Graphed(npu, lambda weight, x: x * weight, static_inputs=[0])
        weights, x = [npu.to_device(torch.zeros(6)) for _ in range(2)], npu.to_device(data(0))
        runs = []
        for step, which in enumerate([0, 0, 0, 1, 1, 0]):
            npu.mark_step_begin()
            weights[which].fill_(step)
            assert_close(scale(weights[which], x), data(0) * step, EXACT)
            runs.append(scale.python_runs)

        assert runs == [1, 2, 2, 3, 3, 3]

    npu_ranks(body)


@pytest.mark.npu_requirement("tree.mutation")
def test_a_function_that_changes_an_ordinary_input_runs_eagerly(npu_ranks):
    def body(npu):
        increment, x = Graphed(npu, lambda x: x.add_(1) * 2, mutated_inputs=[0]), npu.to_device(data(0))
        for step in range(1, 5):
            npu.mark_step_begin()
            assert_close(increment(x), (data(0) + step) * 2, EXACT)
            assert_close(x, data(0) + step, EXACT)

    npu_ranks(body)


def entry(op="npu_fused_infer_attention_score_v2.out", **updates):
    return {"op": op, "updates": updates}


CONSTANT = {"kind": "constant", "value": [5, 6]}
BAD_PLANS = {
    "missing ACLGraph update plan": None,
    "length mismatch": [entry(actual_seq_kvlen=CONSTANT)] * 2,
    "op mismatch": [entry("npu_fused_infer_attention_score", actual_seq_kvlen=CONSTANT)],
    "has no updates": [entry()],
    "cannot consume": [entry(context_lens=CONSTANT)],
    "invalid plan entry": [entry(7, actual_seq_kvlen=CONSTANT)],
    "invalid source": [entry(actual_seq_kvlen=[5, 6])],
    "unsupported constant": [entry(actual_seq_kvlen={"kind": "constant", "value": {5}})],
    "out of range": [entry(actual_seq_kvlen={"kind": "input", "index": 3})],
}


@pytest.mark.parametrize("fragment", BAD_PLANS)
@pytest.mark.npu_needs("update-plan")
@pytest.mark.npu_requirement("tree.bad-plans")
def test_a_plan_that_does_not_fit_is_refused_by_the_recording(npu_ranks, fragment):
    def warm_up_and_record(npu, plan):
        (step,), attention = scenario.make_steps(npu, [([9, 9], [5, 6])]), scenario.attention_of(npu)
        graphed = Graphed(npu, lambda *tensors: attention(*tensors, [9, 9], [5, 6]), plan=plan)
        for _ in range(2):
            npu.mark_step_begin()
            scenario.check_output(npu, step, graphed(*step.device))

    def body(npu):
        warm_up_and_record(npu, [entry(actual_seq_kvlen=CONSTANT)])
        with pytest.raises(RuntimeError, match=fragment):
            warm_up_and_record(npu, BAD_PLANS[fragment])

    npu_ranks(body)

"""NPUGraph: what a capture holds, where a replay runs, and what is refused."""

import pytest

from npu_cts.fixtures import EXACT, NOT_BLOCKING, SCHEDULES, assert_close, gate, torch

pytestmark = pytest.mark.npu
DATA = [1.0, 2.0, 3.0]


def capture_increment(npu):
    counter, graph = npu.to_device(torch.zeros(1)), npu.NPUGraph()
    with npu.graph(graph):
        counter += 1
    return counter, graph


@pytest.mark.npu_requirement("graph.runs-only-on-replay")
def test_captured_work_runs_once_for_each_replay(npu_ranks):
    def body(npu):
        before = npu.current_stream()
        counter, graph = capture_increment(npu)
        assert npu.current_stream() == before
        npu.synchronize()
        assert counter.item() == 0
        graph.replay()
        graph.replay()
        assert counter.item() == 2

    npu_ranks(body)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.npu_requirement("graph.replays-on-current-stream")
def test_a_replay_is_in_order_on_the_current_stream(npu_ranks, schedule):
    def body(npu):
        counter, graph = capture_increment(npu)
        with npu.stream(npu.Stream()):
            with gate(npu):
                counter.fill_(10)
                graph.replay()
                seen = counter * 2
            assert seen.item() == 22

    npu_ranks(body, schedule=schedule, env=NOT_BLOCKING)


@pytest.mark.parametrize("queue", ["0", "1"])
@pytest.mark.parametrize("schedule", ["awaited-first", "others-first"])
@pytest.mark.npu_requirement("graph.side-streams")
def test_a_graph_can_fork_a_side_stream_and_join_it(npu_ranks, queue, schedule):
    def body(npu):
        source, graph = npu.to_device(torch.zeros(3)), npu.NPUGraph()
        origin, side = npu.Stream(), npu.Stream()
        with npu.graph(graph, stream=origin):
            doubled = source * 2
            side.wait_stream(origin)
            with npu.stream(side):
                shifted = doubled + 1
            origin.wait_stream(side)
            result = shifted * doubled

        for scale in (1, 5):
            data = torch.tensor(DATA) * scale
            source.copy_(data)
            graph.replay()
            assert_close(result, (data * 2 + 1) * data * 2, EXACT)

    npu_ranks(body, schedule=schedule, env={"TASK_QUEUE_ENABLE": queue})


@pytest.mark.npu_requirement("graph.private-memory")
def test_a_replay_does_not_write_over_later_allocations(npu_ranks):
    def body(npu):
        source, graph, stream = npu.to_device(torch.tensor(DATA)), npu.NPUGraph(), npu.Stream()
        with npu.graph(graph, stream=stream):
            result = (source + 1) * 2  # The sum is freed here, and each replay writes it again.
        npu.empty_cache()

        with npu.stream(stream):
            bystanders = [npu.to_device(torch.full((3,), 7.0)) for _ in range(4)]
            graph.replay()
            assert_close(result, (torch.tensor(DATA) + 1) * 2, EXACT)
            assert [each.cpu().tolist() for each in bystanders] == [[7.0] * 3] * 4

    npu_ranks(body)


@pytest.mark.npu_requirement("graph.life-cycle")
def test_an_empty_graph_refuses_replay_and_a_full_one_refuses_capture(npu_ranks):
    def assert_empty(graph):
        for call in (graph.replay, graph.pool):
            with pytest.raises(RuntimeError, match="without a preceding successful capture"):
                call()

    def body(npu):
        assert_empty(npu.NPUGraph())
        counter, graph = capture_increment(npu)
        with npu.stream(npu.Stream()), pytest.raises(RuntimeError, match="already owns a captured graph"):
            graph.capture_begin()

        graph.reset()
        assert_empty(graph)
        with npu.graph(graph):
            counter += 5
        graph.replay()
        assert counter.item() == 5

    npu_ranks(body)


@pytest.mark.npu_requirement("graph.capture-rules")
def test_a_capture_begins_and_ends_on_one_stream_of_its_own(npu_fresh):
    def body(npu):
        graph, own, other = npu.NPUGraph(), npu.Stream(), npu.Stream()
        with pytest.raises(RuntimeError, match="non-default stream"):
            graph.capture_begin()
        with npu.stream(own):
            with pytest.raises(RuntimeError, match="Unknown capture error mode"):
                graph.capture_begin(capture_error_mode="strict")
            graph.capture_begin()
            with npu.stream(other), pytest.raises(RuntimeError, match="same stream it began on"):
                graph.capture_end()
            graph.capture_end()

    npu_fresh(body)


@pytest.mark.npu_requirement("graph.capture-rules")
def test_queue_level_2_refuses_a_capture(npu_fresh):
    def body(npu):
        with npu.stream(npu.Stream()), pytest.raises(RuntimeError, match="TASK_QUEUE_ENABLE = 2"):
            npu.NPUGraph().capture_begin()

    npu_fresh(body, env={"TASK_QUEUE_ENABLE": "2", **NOT_BLOCKING})

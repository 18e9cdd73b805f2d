"""Stream() draws from round-robin pools."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from npu_cts.fixtures import torch
from npu_cts.harness.assertions.symptoms import diagnostic, symptom_of
from npu_cts.suites.crashes import crash_of
from npu_cts.suites.refusals import refusal_of, refusal_of_variables
from npu_cts.suites.streams.shares import draws_by

pytestmark = pytest.mark.npu
POOL_SIZES = {None: 32, "8": 8, "32": 32}
sized = pytest.mark.npu_requirement("stream.pools-wrap", "stream.pool-size")


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param(None, marks=[sized, pytest.mark.smoke]),
        *(pytest.param(size, marks=sized) for size in ("8", "32")),
        *(pytest.param(size, marks=pytest.mark.npu_requirement("stream.odd-settings")) for size in ("16", "7", "9")),
    ],
)
def test_a_pool_wraps_after_its_last_stream(npu_fresh, setting):
    def body(npu):
        normal, high = zip(*[(npu.Stream(), npu.Stream(priority=-1)) for _ in range(64)], strict=True)
        size = len(set(normal))
        first_round = [*normal[:size], *high[:size], npu.default_stream()]

        assert len({each.stream_id for each in first_round}) == len(set(first_round)) == 2 * size + 1
        assert (normal[size:], high[size:]) == (normal[:-size], high[:-size])
        assert all(each.query() for each in first_round)
        return size

    env = {"STREAMS_PER_DEVICE": setting}
    if setting not in POOL_SIZES:
        refusal = refusal_of_variables(npu_fresh, env)
        with diagnostic():
            assert refusal is None
    (result,) = npu_fresh(body, env=env)
    with contextlib.nullcontext() if setting in POOL_SIZES else diagnostic():
        assert result.value == POOL_SIZES.get(setting, 32)


@pytest.mark.parametrize("size", [32, 8])
@pytest.mark.npu_requirement("stream.default-id", "stream.id-numbers", "stream.priority-ids")
def test_an_id_encodes_its_pool_and_slot(npu_fresh, size):
    def body(npu):
        with diagnostic():
            for device in (1, 0):
                npu.set_device(device)
                assert npu.default_stream().stream_id == 0
            assert [npu.Stream(priority=each).stream_id - 3 * size for each in (0, 1, 5)] == [0, 1, 2]
            assert [npu.Stream(priority=each).stream_id - 4 * size for each in (-1, -2, -100)] == [0, 1, 2]
            assert npu.SyncLaunchStream().stream_id == 2 * size

    npu_fresh(body, cards=2, env={"STREAMS_PER_DEVICE": str(size)})


@pytest.mark.npu_requirement("stream.current")
def test_a_device_that_has_not_been_used_has_a_default_stream(npu_fresh):
    def body(npu):
        npu.set_device(0)
        first, answers = npu.default_stream(0), []
        refusal = refusal_of(lambda: answers.append(npu.default_stream(1)))
        npu.set_device(1)
        assert npu.default_stream(1) == npu.current_stream(1) != first
        with symptom_of("default-stream-of-unused-device", only_if=str(refusal).startswith("RuntimeError")):
            assert answers == [npu.default_stream(1)], (
                f"before the device was used, the answer was {refusal or answers}"
            )

    npu_fresh(body, cards=2)


@pytest.mark.npu_needs("whole-api")
@pytest.mark.npu_requirement("stream.current")
def test_a_backward_pass_works_beside_a_device_that_was_only_entered(npu_fresh):
    def body(npu, reached):
        """Autograd asks for the current stream of every device that has a context."""
        with torch.npu.device(1):
            pass
        leaf = torch.ones(2, device="npu:0", requires_grad=True)
        loss = leaf.sum()
        reached()
        loss.backward()
        assert leaf.grad.tolist() == [1, 1]

    with crash_of("default-stream-of-unused-device") as reached:
        npu_fresh(body, reached, cards=2)


@pytest.mark.npu_requirement("stream.separate-counters")
def test_a_draw_moves_only_its_own_counter(npu_ranks):
    def on_a_thread(npu):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(npu.Stream, 0).result()

    def body(npu):
        others = [lambda: npu.Stream(priority=-1), lambda: npu.Stream(device=1), npu.SyncLaunchStream]
        assert [draws_by(npu, each) for each in others] == [0, 0, 0]
        assert [draws_by(npu, each) for each in (npu.Stream, lambda: on_a_thread(npu))] == [1, 1]
        assert [npu.Stream(device=each).device_index for each in (1, 0, None)] == [1, 0, 0]

    npu_ranks(body, cards=2)


@pytest.mark.npu_requirement("stream.sync-launch-pool")
def test_there_are_four_sync_launch_streams(npu_ranks):
    def body(npu):
        ids = [npu.SyncLaunchStream().stream_id for _ in range(8)]
        assert ids[4:] == ids[:4]
        assert len(set(ids) - {npu.Stream().stream_id for _ in range(32)}) == 4

    npu_ranks(body)


@pytest.mark.npu_requirement("stream.from-id")
def test_a_stream_built_from_its_id_is_that_stream_and_draws_nothing(npu_ranks):
    def body(npu):
        for stream in (npu.Stream(), npu.Stream(priority=-1), npu.default_stream()):
            assert npu.stream_with_id(stream.stream_id) == stream
            assert draws_by(npu, lambda stream=stream: npu.stream_with_id(stream.stream_id).synchronize()) == 0

    npu_ranks(body)

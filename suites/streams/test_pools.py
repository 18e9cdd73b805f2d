"""Stream() draws from round-robin pools."""

import pytest

pytestmark = pytest.mark.npu
pool_sizes = pytest.mark.parametrize("size", [32, 8])


@pool_sizes
@pytest.mark.npu_requirement("stream.pools-wrap")
def test_a_pool_wraps_after_its_last_stream(npu_fresh, size):
    def body(npu):
        normal, high = zip(*[(npu.Stream(), npu.Stream(priority=-1)) for _ in range(size + 1)], strict=True)

        assert len({each.stream_id for each in (*normal, *high, npu.default_stream())}) == 2 * size + 1
        assert (normal[size], high[size]) == (normal[0], high[0])

    npu_fresh(body, env={"STREAMS_PER_DEVICE": str(size)})


@pool_sizes
@pytest.mark.npu_requirement("stream.id-numbers")
def test_an_id_encodes_its_pool_and_slot(npu_fresh, size):
    def body(npu):
        drawn = [npu.default_stream(), npu.Stream(), npu.Stream(priority=-1), npu.Stream(priority=5)]
        assert [each.stream_id for each in drawn] == [0, 3 * size, 4 * size, 3 * size + 1]

    npu_fresh(body, env={"STREAMS_PER_DEVICE": str(size)})

"""The device's caching allocator: rounding, segments, reuse, and running out."""

import pytest

from npu_cts.fixtures import NOT_BLOCKING, gate, torch
from npu_cts.suites.allocators.conf import MB, only

pytestmark = pytest.mark.npu
DEFAULTS = {**only(None), **NOT_BLOCKING}


def allocate(npu, size):
    return npu.empty([size], torch.uint8)


def current(npu, name):
    return npu.memory_stats()[f"{name}.all.current"]


@pytest.mark.npu_requirement("allocator.segments")
def test_the_segment_that_a_request_reserves_from_an_empty_cache(npu_fresh):
    def body(npu):
        reserved = []
        for size in (1024, 2 * MB, 11 * MB):
            live = allocate(npu, size)
            npu.empty_cache()
            reserved.append(current(npu, "reserved_bytes") // MB)
            del live
            npu.empty_cache()
        assert reserved == [2, 20, 12]
        assert current(npu, "reserved_bytes") == 0

    npu_fresh(body, env=DEFAULTS)


@pytest.mark.npu_requirement("allocator.reuse")
def test_freed_neighbours_merge_and_serve_only_their_own_stream(npu_fresh):
    def body(npu):
        thirds = [allocate(npu, 6 * MB) for _ in range(3)]
        address = thirds[0].data_ptr()
        del thirds[2], thirds[0], thirds[0]

        with npu.stream(npu.Stream()):
            elsewhere = allocate(npu, 19 * MB)
        assert elsewhere.data_ptr() != address
        assert allocate(npu, 19 * MB).data_ptr() == address
        assert current(npu, "segment") == 2

    npu_fresh(body, env=DEFAULTS)


@pytest.mark.parametrize("last_to_finish", [0, 1])
@pytest.mark.npu_requirement("allocator.record-stream")
def test_a_recorded_block_is_not_reused_until_every_stream_has_finished(npu_fresh, last_to_finish):
    def body(npu):
        streams, block = [npu.Stream(), npu.Stream()], allocate(npu, 12 * MB)
        address = block.data_ptr()
        with gate(npu, streams[last_to_finish]):
            for stream in streams:
                block.record_stream(stream)
            del block
            streams[1 - last_to_finish].synchronize()
            meanwhile = allocate(npu, 12 * MB)
            assert meanwhile.data_ptr() != address
            assert (current(npu, "allocation"), current(npu, "active")) == (1, 2)
        npu.synchronize()

        assert allocate(npu, 12 * MB).data_ptr() == address

    npu_fresh(body, env=DEFAULTS)


@pytest.mark.npu_requirement("allocator.out-of-memory")
def test_a_request_larger_than_the_card_raises_and_is_counted(npu_fresh):
    def body(npu):
        with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
            allocate(npu, 1 << 40)
        assert npu.memory_stats()["num_ooms"] == 1
        assert allocate(npu, MB).fill_(3).cpu().unique().tolist() == [3]

    npu_fresh(body, env=DEFAULTS)


@pytest.mark.npu_requirement("pinned.caching")
def test_pinned_buffers_round_to_a_power_of_two_and_are_reused_at_once(npu_fresh):
    def body(npu):
        def allocated():
            return npu.host_memory_stats()["allocated_bytes.current"]

        npu.empty([1])
        live, freed = (npu.empty_pinned([1025], torch.uint8) for _ in range(2))
        address = freed.data_ptr()
        del freed
        assert npu.empty_pinned([2048], torch.uint8).data_ptr() == address != live.data_ptr()
        assert allocated() == 2 * 2048
        npu.host_empty_cache()
        assert allocated() == 2048

    npu_fresh(body, env=DEFAULTS)

"""The current stream, and the order that events give."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from npu_cts.fixtures import NOT_BLOCKING, SCHEDULES, gate, torch

pytestmark = pytest.mark.npu


@pytest.mark.npu_requirement("stream.current")
def test_a_stream_context_restores_the_stream_and_the_device(npu_ranks):
    def body(npu):
        def selected():
            return npu.current_device(), npu.current_stream()

        start, near, far = selected(), npu.Stream(), npu.Stream(device=1)
        with npu.stream(near):
            with pytest.raises(KeyError), npu.stream(far):  # noqa: PT012
                assert selected() == (1, far)
                raise KeyError
            with npu.stream(None):
                assert selected() == (0, near)
            assert npu.current_stream(1) == npu.default_stream(1)
        assert selected() == start

    npu_ranks(body, cards=2)


@pytest.mark.npu_requirement("stream.current")
def test_a_new_thread_starts_on_the_default_stream(npu_ranks):
    def body(npu):
        with npu.stream(npu.Stream()), ThreadPoolExecutor(1) as thread:
            assert thread.submit(npu.current_stream).result() == npu.default_stream() != npu.current_stream()

    npu_ranks(body)


@pytest.mark.npu_requirement("stream.from-id")
def test_a_stream_built_from_its_id_is_that_stream_and_a_made_up_id_raises(npu_ranks):
    def body(npu):
        stream = npu.Stream()
        assert npu.stream_with_id(stream.stream_id) == stream
        with pytest.raises(RuntimeError, match="Unrecognized stream"):
            npu.stream_with_id(99999).synchronize()

    npu_ranks(body)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.npu_requirement("event.orders-streams")
def test_work_after_a_wait_sees_the_work_before_the_record(npu_ranks, schedule):
    def body(npu):
        value, producer, consumer = npu.to_device(torch.zeros(1)), npu.Stream(), npu.Stream()
        with gate(npu, producer):
            with npu.stream(producer):
                value.fill_(7)
            filled = producer.record_event()
            consumer.wait_event(filled)
            with npu.stream(consumer):
                seen = value + 1
            assert (consumer.query(), filled.query()) == (False, False)
        consumer.synchronize()

        assert (consumer.query(), filled.query(), seen.item()) == (True, True, 8)

    npu_ranks(body, schedule=schedule, env=NOT_BLOCKING)


@pytest.mark.npu_requirement("event.orders-streams")
def test_a_wait_is_not_held_by_a_later_record_or_by_none(npu_ranks):
    def body(npu):
        event, producer, consumer = npu.Event(), npu.Stream(), npu.Stream()
        assert event.query()
        consumer.wait_event(event)
        event.record(producer)
        consumer.wait_event(event)
        with gate(npu, producer):
            event.record(producer)
            consumer.synchronize()
            assert not event.query()

    npu_ranks(body, env=NOT_BLOCKING)


@pytest.mark.npu_requirement("event.misuse")
def test_an_event_keeps_its_device_and_is_timed_only_once_recorded(npu_ranks):
    def body(npu):
        start, end = npu.Event(enable_timing=True), npu.Event(enable_timing=True)
        start.record()
        with pytest.raises(RuntimeError, match="Both events must be recorded"):
            start.elapsed_time(end)
        npu.to_device(torch.ones(1000)).add_(1)
        end.record()
        assert 0 < start.elapsed_time(end) < 60_000
        # torch_npu prints the device's number as a character, and 0 ends the message.
        with pytest.raises(RuntimeError, match="Event device"):
            start.record(npu.Stream(device=1))

    npu_ranks(body, cards=2)

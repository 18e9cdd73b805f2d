"""The shim posts most calls on events without waiting for a reply. None that CANN refuses may succeed for that."""

import ctypes

import pytest
import torch

AWAITABLE, FOR_TIMING_ONLY = 0x01, 0x08


class Calls:
    """The stream has had a record and a wait, so the next ones can be posted."""

    def __init__(self, npu):
        torch.ones(1).npu()
        self.cann, self.stream = ctypes.CDLL("libascendcl.so"), ctypes.c_void_p()
        assert self.cann.aclrtCreateStream(ctypes.byref(self.stream)) == 0
        event = self.event()
        assert [self.record(event), self.wait(event), self.record(event)] == [0, 0, 0]

    def event(self, flags=AWAITABLE):
        event = ctypes.c_void_p()
        assert self.cann.aclrtCreateEventExWithFlag(ctypes.byref(event), flags) == 0
        return event

    def record(self, event):
        return self.cann.aclrtRecordEvent(event, self.stream)

    def wait(self, event):
        return self.cann.aclrtStreamWaitEvent(self.stream, event)


def on_a_destroyed_event(calls):
    event = calls.event()
    assert calls.cann.aclrtDestroyEvent(event) == 0
    return calls.record(event), calls.wait(event), calls.cann.aclrtDestroyEvent(event)


def on_a_destroyed_stream(calls):
    assert calls.cann.aclrtDestroyStream(calls.stream) == 0
    return calls.record(calls.event()), calls.wait(calls.event())


def from_another_device(calls):
    assert calls.cann.aclrtSetDevice(1) == 0
    statuses = calls.record(calls.event()), calls.wait(calls.event())
    assert calls.cann.aclrtSetDevice(0) == 0
    return statuses


def for_an_event_that_cannot_be_awaited(calls):
    event = calls.event(FOR_TIMING_ONLY)
    assert calls.record(event) == 0
    return [calls.wait(event)]


def from_inside_a_capture(calls):
    status, graph = ctypes.c_int32(), ctypes.c_void_p()
    event = calls.event()
    assert calls.record(event) == 0
    assert calls.cann.aclmdlRICaptureGetInfo(calls.stream, ctypes.byref(status), ctypes.byref(graph)) == 0
    assert calls.cann.aclmdlRICaptureBegin(calls.stream, 0) == 0
    assert calls.cann.aclmdlRICaptureGetInfo(calls.stream, ctypes.byref(status), ctypes.byref(graph)) == 0
    refusal = calls.wait(event)
    calls.cann.aclmdlRICaptureEnd(calls.stream, ctypes.byref(graph))
    return status.value, refusal


def test_what_cann_refuses_is_refused_at_its_own_call(npu_fresh):
    def body(npu):
        wrongs = on_a_destroyed_event, on_a_destroyed_stream, from_another_device, for_an_event_that_cannot_be_awaited
        return {wrong.__name__: list(wrong(Calls(npu))) for wrong in (*wrongs, from_inside_a_capture)}

    statuses = npu_fresh(body, cards=2)[0].value
    assert {name: its for name, its in statuses.items() if not all(its)} == {}


def test_a_record_that_was_posted_behind_a_failed_launch_is_never_reached(npu_fresh):
    def body(npu):
        import torch_npu

        data, event = torch.ones(8).npu(), npu.Event()
        for _ in range(2):
            data.neg_()
            event.record()
        event.synchronize()
        doomed, cann = ctypes.c_void_p(), ctypes.CDLL("libascendcl.so")
        assert cann.aclrtMalloc(ctypes.byref(doomed), ctypes.c_size_t(512), 0) == 0
        storage = torch_npu._C._construct_storage_from_data_pointer(doomed.value, data.device, 32)
        assert cann.aclrtFree(doomed) == 0
        torch.empty(0, device="npu").set_(storage, 0, (8,)).neg_()
        event.record()
        event.synchronize()
        raise AssertionError("the wait has returned")

    with pytest.raises(RuntimeError, match="not inside one live allocation"):
        npu_fresh(body)

"""Host callbacks, on torch_npu in forked workers."""

import ctypes
import threading

import pytest
import torch

SCHEDULES = ["awaited-first", "at-once"]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("captured", [False, True], ids=["eager", "captured"])
def test_a_callback_sees_the_work_before_it_and_holds_up_the_work_after_it(npu_fresh, schedule, captured):
    def body(npu):
        counter, host, seen = torch.zeros(1).npu(), torch.zeros(1).pin_memory(), []
        stream, graph = torch.npu.Stream(), torch.npu.NPUGraph()

        def times_ten(arguments):
            seen.append(host.item())
            host.mul_(10)

        def step():
            host.copy_(counter.add_(1), non_blocking=True)
            torch.npu._launch_host_func(stream, times_ten, [])
            counter.copy_(host, non_blocking=True)

        torch.npu._subscribe_report(stream)
        if captured:
            with torch.npu.graph(graph, stream=stream):
                step()
        with torch.npu.stream(stream):
            for _ in range(3):
                graph.replay() if captured else step()
        torch.npu.synchronize()
        torch.npu._unsubscribe_report(stream)
        return seen, counter.item()

    assert npu_fresh(body, races="fail", schedule=schedule)[0].value == ([1, 11, 111], 1110)


def test_a_host_function_runs_though_nobody_waits_for_its_stream(npu_fresh):
    def body(npu):
        doubled, called = (torch.ones(2).npu() * 2).to("cpu", non_blocking=True), threading.Event()
        seen = []
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(
            lambda data: (seen.extend([data, *doubled.tolist()]), called.set())
        )
        stream = ctypes.c_void_p(torch.npu.current_stream().npu_stream)
        assert ctypes.CDLL("libascendcl.so").aclrtLaunchHostFunc(stream, function, ctypes.c_void_p(7)) == 0
        assert called.wait(30)
        torch.npu.synchronize()
        return seen

    assert npu_fresh(body, races="fail")[0].value == [7, 2, 2]


def test_a_callback_that_reads_another_streams_download_is_a_race(npu_fresh, mark_at):
    def body(npu):
        data, stream = torch.ones(2).npu(), torch.npu.Stream()
        host = data.to("cpu", non_blocking=True)  # downloaded

        def read(arguments):
            host.tolist()  # read

        torch.npu._subscribe_report(stream)
        torch.npu._launch_host_func(stream, read, [])
        stream.synchronize()
        torch.npu.synchronize()
        torch.npu._unsubscribe_report(stream)

    (found,) = npu_fresh(body, races="report")[0].race_findings
    assert {mark_at(each.issued_at) for each in found.accesses} == {"downloaded", "read"}


def test_callbacks_need_exactly_one_thread_for_their_stream(npu_fresh):
    def body(npu):
        cann, stream = ctypes.CDLL("libascendcl.so"), ctypes.c_void_p(torch.npu.current_stream().npu_stream)
        this, other = ctypes.c_uint64(threading.get_ident()), ctypes.c_uint64(1)
        return [
            cann.aclrtLaunchCallback(cann.aclrtGetLastError, None, 1, stream),
            cann.aclrtProcessReport(1),
            cann.aclrtSubscribeReport(this, stream),
            cann.aclrtSubscribeReport(other, stream),
            cann.aclrtProcessReport(1),
            cann.aclrtUnSubscribeReport(other, stream),
            cann.aclrtUnSubscribeReport(this, stream),
        ]

    assert npu_fresh(body)[0].value == [107015, 107012, 0, 107011, 507012, 107012, 0]

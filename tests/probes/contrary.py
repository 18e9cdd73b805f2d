"""An emulator in which one assumption at a time is turned round.

As a plugin of pytest it makes the emulator start this module as its server, and names the assumption in a file before
each case. The server reads that file whenever it opens a machine.
"""

import contextlib
import os
import socket
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

NAME_FILE = Path(os.environ["CONTRARY_FILE"])


def pytest_configure():
    from npu_cts.emulator.launching import service
    from npu_cts.harness.workers import pool

    pool._MOST_RANKS_AHEAD = 0  # A machine that was opened ahead would have the patches of the case before.
    command = service.module_command
    service.module_command = lambda module, *arguments: command(__name__, *arguments)


def pytest_runtest_call(item):
    own = item.callspec.params.get("assumption") if hasattr(item, "callspec") else None
    NAME_FILE.write_text(os.environ.get("CONTRARY_TO") or own or "")


def contrary_patches():
    import torch

    from npu_cts.emulator.device import collectives, graphs
    from npu_cts.emulator.device.errors import Code, require
    from npu_cts.emulator.device.host import Event
    from npu_cts.emulator.device.machine import Machine
    from npu_cts.emulator.device.stacks import Platform
    from npu_cts.emulator.device.stream_supply import StreamSupply
    from npu_cts.emulator.device.tasks import Task, WaitFor
    from npu_cts.emulator.server import dispatch
    from npu_cts.emulator.server.caller import HANDLERS
    from npu_cts.emulator.server.calls import devices
    from npu_cts.emulator.server.calls.streams import InterprocessEvent

    def instead(name, handler):
        return mock.patch.dict(HANDLERS, {name: handler})

    def ignored(name):
        return instead(name, lambda caller, **given: None)

    def around(name, before=lambda caller, **given: None, after=lambda caller, **given: None):
        original = HANDLERS[name]

        def handler(caller, **given):
            before(caller, **given)
            result = original(caller, **given)
            after(caller, **given)
            return result

        return instead(name, handler)

    def negated(name):
        original = getattr(Platform, name)
        return mock.patch.object(Platform, name, property(lambda platform: not original.fget(platform)))

    def with_depth(depth):
        original = Machine.__init__
        return mock.patch.object(
            Machine,
            "__init__",
            lambda it, config, *others, **named: original(it, replace(config, queue_depth=depth), *others, **named),
        )

    def wait_for_device(caller, **given):
        caller.host.synchronize_device(caller.device)

    def wait_for_stream(caller, stream, **given):
        caller.host.synchronize_stream(stream)

    def follow_default_stream(caller, stream, **given):
        caller.host.launch(stream, WaitFor(caller.default_stream.end))

    def follow_earlier_replays(caller, graph, stream):
        for end in graph.replays_end:
            caller.host.launch(stream, WaitFor(end))

    def write_at_once(caller, address, value, flags, stream):
        caller.memory.write(address, value.to_bytes(8, "little"))

    def wait_again(caller, event, stream):
        if event in waiters:
            caller.host.wait_event(waiters[event], event)

    def update_at_once(group, kernels, original=graphs.TaskGroup.patch):
        original(group, kernels).run(None)
        return Task("what is left of an update")

    def with_kernels_fixed(graph, start, original=graphs.Graph.instantiate):
        lanes = original(graph, start)
        return {lane: [getattr(each, "kernel", each) for each in tasks] for lane, tasks in lanes.items()}

    waiters = {}
    accepting = [mock.patch.object(dispatch, "_refuse", lambda caller, *refusal: caller.done(0, ""))]
    refusals = """out-of-streams destroy-running-graph synchronise-in-capture outside-event unjoined-stream
        record-after-join wait-between-captures replay-of-open-capture capture-of-default-stream
        copy-in-global-capture empty-update stream-of-another-device after-out-of-memory"""
    return {
        **{f"cann.{name}": accepting for name in refusals.split()},
        "cann.value-wait-support": [around("aclrtValueWrite", lambda *_, **__: require(False, "", Code.NOT_SUPPORTED))],
        "cann.value-wait-holds": [ignored("aclrtValueWait")],
        "cann.flag-follows-work": [instead("aclrtValueWrite", write_at_once)],
        "cann.flag-cycle": [ignored("aclrtValueWait")],
        "cann.wait-keeps-its-record": [
            around("aclrtStreamWaitEvent", lambda caller, stream, event: waiters.update({event: stream})),
            around("aclrtRecordEvent", after=wait_again),
        ],
        "cann.cross-card-wait": [negated("has_cross_card_waits")],
        "cann.interprocess-event": [instead("aclrtCreateEventExWithFlag", lambda *_, **__: InterprocessEvent(Event()))],
        "cann.progress-event-in-capture": [instead("aclrtCreateEventExWithFlag", lambda *_, **__: Event())],
        "cann.default-stream": [around("aclrtMemsetAsync", follow_default_stream)],
        "cann.synchronous-copy": [around("aclrtMemcpy", wait_for_device)],
        "cann.pageable-copy": [ignored("aclrtMemcpyAsync")],
        "cann.free": [around("aclrtFree", wait_for_device)],
        "cann.queue-depth": [with_depth(100)],
        "cann.full-queue": [with_depth(1_000_000)],
        "cann.visible-cards-ascend": [mock.patch.object(devices, "visible_cards", return_value=[0, 1])],
        "cann.kill-behind-a-gate": [mock.patch.object(StreamSupply, "release_all")],
        "cann.update-in-stream-order": [mock.patch.object(graphs.TaskGroup, "patch", update_at_once)],
        "cann.replay-reads-late": [mock.patch.object(graphs.Graph, "instantiate", with_kernels_fixed)],
        "cann.capture-waits-for-nothing": [around("aclmdlRICaptureBegin", wait_for_stream)],
        "cann.graph-streams": [negated("pools_queues")],
        "cann.two-replays": [around("aclmdlRIExecuteAsync", follow_earlier_replays)],
        "cann.no-damaged-memory": [instead("aclrtGetMemUceInfo", lambda *_, **__: (b"", 1))],
        "cann.stream-after-abort": [
            around("aclrtDeviceTaskAbort", after=lambda caller, device: setattr(caller, "chosen_device", device + 1))
        ],
        "hccl.collective-awaits-all": [ignored("HcclAllReduce")],
        "hccl.send-awaits-receive": [ignored("HcclSend"), ignored("HcclRecv")],
        "hccl.first-collective": [around("HcclAllReduce", wait_for_stream)],
        "hccl.one-rank-per-card": [
            mock.patch.object(collectives.Communicator, "_member", lambda it, rank: it.members[rank])
        ],
        "hccl.first-calls-compared": [mock.patch.object(collectives, "_sized", lambda name, data: name)],
        "aclnn.attention-padding": [mock.patch.object(torch, "zeros", torch.ones)],
    }


def noting_waits(path):
    """Write each synchronisation that reaches the server to a file, with its probe, process and time-out."""
    from npu_cts.emulator.protocol.wire import Payload
    from npu_cts.emulator.server import dispatch

    def carry_out(caller, signature, payload, original=dispatch._carry_out):
        if signature.name.startswith("aclrtSynchronize"):
            payload = Payload(words := bytes(payload.rest()))
            milliseconds = int.from_bytes(words[-8:-4], "little", signed=True) if "Timeout" in signature.name else -1
            with open(path, "a") as file:
                print(NAME_FILE.read_text(), caller.process.pid, signature.name, milliseconds, file=file)
        return original(caller, signature, payload)

    return mock.patch.object(dispatch, "_carry_out", carry_out)


def serve():
    from npu_cts.emulator.server import server
    from npu_cts.support.channel import Channel

    patches, in_force = contrary_patches(), contextlib.ExitStack()
    if waits_file := os.environ.get("WAITS_FILE"):
        patches = {name: [noting_waits(waits_file)] for name in patches}

    def contrary_machine(config, *others, original=server.machine_for):
        in_force.close()
        for patch in patches.get(NAME_FILE.read_text() if NAME_FILE.exists() else "", ()):
            in_force.enter_context(patch)
        # A stall must not be what ends a wait that a probe's own gate is about to end.
        return original(replace(config, stall_seconds=100), *others)

    server.machine_for = contrary_machine
    server.main(Channel(socket.socket(fileno=int(sys.argv[1]))))
    os._exit(0)


if __name__ == "__main__":
    serve()

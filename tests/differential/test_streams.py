"""Stream draws and group lookups: the reference and torch_npu give the same ids."""

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import rule

from npu_cts.fixtures.properties import check_state_machine

from .twins import DifferentialMachine

GROUPS = st.integers(0, 3)


class Streams:
    def __init__(self, npu):
        self.npu = npu
        for device in (1, 0):
            npu.set_device(device)
            # Else 2.13.0 has the defect default-stream-of-unused-device.
            npu.current_stream().synchronize()
        self.groups = [npu.new_group(buffer_name=name) for name in (None, None, "shared", "shared")]
        self.drawn = [npu.default_stream()]

    def draw(self, count, priority, device):
        npu = self.npu
        self.drawn += [
            npu.SyncLaunchStream() if priority is None else npu.Stream(device, priority) for _ in range(count)
        ]
        return [(each.device_index, each.stream_id) for each in self.drawn[-count:]]

    def select(self, index):
        self.npu.set_stream(self.drawn[-1 - index % len(self.drawn)])
        return self.npu.current_device(), [self.npu.current_stream(device).stream_id for device in (0, 1)]

    def ask_early(self, index):
        # On a sync-launch stream, or with a buffer name, torch_npu has the defect early-id-ignores-buffer.
        with self.npu.stream(self.npu.default_stream()):
            return self.groups[index % 2].get_coll_stream_id(self.npu.device)

    def look_up(self, index):
        group, device = self.groups[index], self.npu.device
        by_kind = [group.get_p2p_stream_id(device, 0, batched) for batched in (0, 1)]
        return group.get_stream_id(), group.get_stream_id(True, 0), by_kind

    def all_reduce(self, index):
        had_a_stream = self.groups[index].get_stream_id() != -1
        self.groups[index].all_reduce(self.npu.to_device(torch.ones(2)))
        self.npu.synchronize()
        if had_a_stream:
            self._rewind_pools()
        return self.look_up(index)

    def abort(self, index):
        self.groups[index].abort_hccl_comm()
        return self.look_up(index)

    def _rewind_pools(self):
        """torch_npu wastes a slot on a communicator that has its stream: the defect early-id-costs-two-slots."""
        for draw in (self.npu.Stream, lambda: self.npu.Stream(priority=-1), self.npu.SyncLaunchStream):
            last = max(draw().stream_id for _ in range(32))
            while draw().stream_id != last:
                pass


class StreamMachine(DifferentialMachine):
    @rule(count=st.sampled_from([1, 2, 7, 31]), priority=st.sampled_from([0, 1, -1, None]), device=st.integers(0, 1))
    def draw(self, count, priority, device):
        self.step("draw", count, priority, device)

    @rule(index=st.integers(0, 40))
    def select(self, index):
        self.step("select", index)

    @rule(method=st.sampled_from(["ask_early", "look_up", "all_reduce", "abort"]), index=GROUPS)
    def use_a_group(self, method, index):
        self.step(method, index)


@pytest.mark.parametrize("env", [{}, {"STREAMS_PER_DEVICE": "8", "TORCH_HCCL_HIGH_PRIORITY": "1"}], ids=str)
def test_the_same_ids(npu_fresh, npu_stack, env):
    check_state_machine(lambda: StreamMachine(npu_fresh, npu_stack, Streams, cards=2, env=env), 6, steps=30)

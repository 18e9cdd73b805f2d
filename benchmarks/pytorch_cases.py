"""The two-rank body in PyTorch's own multiprocess test classes."""

import torch.distributed as dist
import torch_npu
from bodies import sum_over_two_ranks
from torch.testing._internal.common_distributed import MultiProcContinuousTest, MultiProcessTestCase


class Spawned(MultiProcessTestCase):
    """New processes and a new group for each case."""

    @property
    def world_size(self) -> int:
        return 2

    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()

    def test_all_reduce(self) -> None:
        torch_npu.npu.set_device(self.rank)
        dist.init_process_group("hccl", f"file://{self.file_name}", rank=self.rank, world_size=self.world_size)
        sum_over_two_ranks(self.rank, dist.all_reduce)
        dist.destroy_process_group()


class Continuous(MultiProcContinuousTest):
    """The same processes and the same group for every case."""

    world_size = 2

    @classmethod
    def backend_str(cls) -> str:
        return "hccl"

    def test_all_reduce(self) -> None:
        torch_npu.npu.set_device(self.rank)
        sum_over_two_ranks(self.rank, dist.all_reduce)

"""All sixteen devices of an A3 at once, each with expandable segments."""

import pytest

pytestmark = pytest.mark.long
EXPANDABLE = {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}
JOB = """
import os
import torch, torch_npu
import torch.distributed as dist

torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("hccl", f"file://{os.getcwd()}/store", rank=int(os.environ["RANK"]), world_size=16)
small, large = torch.ones(8).npu(), torch.ones(1 << 20).npu()
with torch.npu.stream(torch.npu.Stream()):
    torch.ones(8).npu()
dist.all_reduce(small), dist.all_reduce(large)
expandable = all(each["is_expandable"] for each in torch.npu.memory_snapshot())
os.write(1, f"rank {dist.get_rank()}: {small[0].item()} {large[-1].item()} {expandable}\\n".encode())
dist.destroy_process_group()
"""
CASE = """
import torch

def test_every_card(npu_fresh):
    def body(npu):
        total = torch.ones(1 << 20).npu()
        npu.new_group().all_reduce(total)
        return total[0].item(), npu.memory_snapshot()[0]["is_expandable"]

    assert [each.value for each in npu_fresh(body, ranks=npu_fresh.cards)] == [(16, True)] * 16
"""


def test_a_case_runs_on_sixteen_ranks(project):
    project.write("test_node.py", CASE)
    assert project.pytest("--npu-chip=A3", "--npu-check", env=EXPANDABLE).outcomes == {"test_every_card": "passed"}


def test_a_torchrun_job_runs_with_sixteen_processes(project):
    """torchrun's own TCP store would listen on every interface, so the processes meet through files."""
    project.write("job.py", JOB)
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={project.temporary}/meeting", "--rdzv-conf=store_type=file"]
    torchrun = [project.bin / "torchrun", "--nproc-per-node=16", "--local-addr=127.0.0.1", *meeting]
    env = EXPANDABLE | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    finished = project.run("npu-cts", "emulate", "--chip=A3", "--check", "--", *torchrun, "job.py", env=env)
    assert finished.status == 0, finished
    assert all(f"rank {rank}: 16.0 16.0 True\n" in finished.output for rank in range(16))

"""However a run ends, it leaves no process, socket, file or lease, and ends no process but its own."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from npu_cts.harness.workers.leases import Leases

CASES = """
    import os, pathlib, subprocess, time
    from npu_cts.fixtures import torch

    def test_leaves_an_idle_group(npu_ranks):
        npu_ranks(lambda npu: npu.empty_pinned([8]).sum().item())

    def test_it(npu_ranks):
        def body(npu):
            npu.new_group().all_reduce(tensor := npu.to_device(torch.ones(2)))
            tensor.cpu()
            subprocess.Popen(["sleep", "600"], start_new_session=bool(npu.rank))
            pathlib.Path(f"draft{npu.rank}").write_text(os.environ["NPU_CTS_EMULATOR"])
            os.rename(f"draft{npu.rank}", f"rank{npu.rank}")
            while not os.path.exists("go"):
                time.sleep(0.01)
            assert os.environ["ENDING"] == "pass"

        npu_ranks(body, ranks=2)
"""


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("SIGINT", 2),
        pytest.param("pass", 0, marks=pytest.mark.long),
        pytest.param("failure", 1, marks=pytest.mark.long),
        pytest.param("SIGKILL", -signal.SIGKILL, marks=pytest.mark.long),
    ],
)
def test_nothing_is_left_behind(project, monkeypatch, ending, status):
    project.write("test_it.py", CASES)
    monkeypatch.setenv("NPU_CTS_LEASE_DIR", project.environment["NPU_CTS_LEASE_DIR"])
    leases, shared_memory = Leases([4, 5, 6], "emulated"), set(os.listdir("/dev/shm"))
    env = {"ENDING": ending, "ASCEND_RT_VISIBLE_DEVICES": "4,5,6"}
    with subprocess.Popen(["sleep", "600"]) as bystander:
        try:
            with project.start("pytest", "--npu-target=emulated", env=env, start_new_session=True) as run:
                eventually(lambda: (project.folder / "rank0").exists() and (project.folder / "rank1").exists())
                address = (project.folder / "rank0").read_text()
                # The controls: all that must be gone afterwards is there now.
                assert len(project.processes()) >= 8
                assert address in Path("/proc/net/unix").read_text()
                assert list(project.temporary.iterdir())
                assert leases.try_acquire(1) is None

                if ending.startswith("SIG"):
                    os.killpg(run.pid, getattr(signal, ending))
                else:
                    (project.folder / "go").touch()
                output, _ = run.communicate(timeout=120)
            if ending == "SIGKILL":
                eventually(lambda: not project.processes())

            assert run.returncode == status, output
            assert project.processes() == []
            assert address not in Path("/proc/net/unix").read_text()
            assert list(project.temporary.iterdir()) == []
            assert set(os.listdir("/dev/shm")) <= shared_memory
            leases.try_acquire(3).release()
            assert psutil.Process(bystander.pid).status() == psutil.STATUS_SLEEPING
        finally:
            bystander.kill()

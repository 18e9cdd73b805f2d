"""`npu-cts emulate`, with the installed torch_npu."""

import signal
import subprocess

import psutil
import pytest

from npu_cts.harness.emulator import dispatch
from npu_cts.harness.emulator.signatures import SIGNATURES, Answer

START = "import os, sys, subprocess, torch, torch_npu\n"


def test_the_table_and_the_handlers_agree():
    served = {each.name for each in SIGNATURES if each.answer in (Answer.STATUS, Answer.TEXT)}
    assert served == dispatch.HANDLERS.keys()
    assert len({each.name for each in SIGNATURES}) == len(SIGNATURES)


@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("torch.ones(2).npu().acos().cpu()", "operator Acos is not emulated"),
        ("torch.ones(2, dtype=torch.cfloat).npu().abs().cpu()", "data type 16 is not emulated"),
        ("import ctypes; sys.exit(ctypes.CDLL('libascendcl.so').aclmdlInitDump() != 0)", "aclmdlInitDump: this call"),
        (
            "q = torch.ones(1, 4, 16).half().npu()\n"
            "torch_npu.npu_fused_infer_attention_score_v2(q, q, q, return_softmax_lse=True)",
            "attention with return_softmax_lse is not emulated",
        ),
    ],
    ids=["operator", "type", "call", "option"],
)
def test_what_is_not_emulated_fails_with_its_name(project, emulate, statement, name):
    finished = emulate(project, START + statement)
    assert finished.status == 1, finished
    assert name in finished.output


def test_spawned_and_forked_children_and_threads_share_the_machine(project, emulate):
    finished = emulate(
        project,
        """
        import multiprocessing, os
        from concurrent.futures import ThreadPoolExecutor
        import torch, torch.distributed as dist

        def rank(number):
            torch.npu.set_device(number)
            dist.init_process_group("hccl", f"file://{os.getcwd()}/store", rank=number, world_size=2)
            mine, everyones = torch.tensor([number + 1.0]).npu(), torch.zeros(2).npu()
            dist.all_gather_into_tensor(everyones, mine)
            dist.broadcast(mine, 1)
            dist.barrier()
            assert (everyones.cpu().tolist(), mine.item()) == ([1, 2], 2)
            dist.destroy_process_group()

        if __name__ == "__main__":
            ranks = [multiprocessing.get_context(how).Process(target=rank, args=(number,))
                     for number, how in enumerate(["fork", "spawn"])]
            [each.start() for each in ranks]
            [each.join() for each in ranks]
            assert [each.exitcode for each in ranks] == [0, 0]

            def double(number):
                with ThreadPoolExecutor(1) as thread:
                    return thread.submit(lambda: (torch.tensor([number]).npu() * 2).item()).result()

            double(0)
            descriptors = len(os.listdir("/proc/self/fd"))
            assert [double(each) for each in range(40)] == list(range(0, 80, 2))
            assert len(os.listdir("/proc/self/fd")) < descriptors + 5
            assert torch.npu.device_count() == 2
        """,
        env={"ASCEND_RT_VISIBLE_DEVICES": "4,5"},
    )
    assert finished.status == 0, finished


def test_a_stall_gives_status_3_even_if_the_program_carries_on(project, emulate):
    source = "torch.npu.ExternalEvent().wait()\ntry: torch.npu.synchronize()\nexcept RuntimeError: os._exit(0)"
    finished = emulate(project, START + source, "--stall-after", "0.2")
    assert finished.status == 3, finished
    assert "which no queued task sets" in finished.output


def test_a_lost_server_is_an_error(project, emulate):
    finished = emulate(
        project,
        """
        import psutil, torch
        ones = torch.ones(2).npu()
        (server,) = [each for each in psutil.Process().parent().children() if each != psutil.Process()]
        server.kill()
        while server.status() != psutil.STATUS_ZOMBIE or server.num_threads() > 1:
            pass
        print("value", (ones + 1).cpu())
        """,
    )
    assert finished.status == 2, finished
    assert "the server is lost" in finished.output
    assert "value tensor" not in finished.output


@pytest.mark.parametrize(("ending", "status"), [("exit 7", 7), ("kill -SEGV $$", 128 + signal.SIGSEGV)])
def test_the_status_is_passed_on_and_nothing_is_left(project, ending, status):
    finished = project.run("npu-cts", "emulate", "sh", "-c", f"setsid sleep 600 >/dev/null 2>&1 & {ending}")
    assert finished.status == status, finished
    assert project.processes() == []
    assert list(project.temporary.iterdir()) == list(project.folder.iterdir()) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda each: each.name)
def test_ending_the_command_ends_the_program_and_the_server(project, number):
    program = "sleep 600 & echo started; exec sleep 600"
    with project.start("npu-cts", "emulate", "sh", "-c", program, stderr=subprocess.DEVNULL) as command:
        assert command.stdout.readline() == "started\n"
        started = project.processes()
        command.send_signal(number)
        _, left = psutil.wait_procs([each for each in started if each.pid != command.pid], timeout=60)
    assert len(started) >= 4
    assert [each for each in left if each.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("arguments", "env", "complaint"),
    [
        (["no-such-program"], {}, "'no-such-program' is not a program"),
        (["--schedule", "soon", "true"], {}, "neither a seed nor"),
        (["--stall-after", "0", "true"], {}, "--stall-after"),
        ([], {}, "Missing argument"),
        (["true"], {"CC": "no-such-cc"}, "needs a C compiler"),
        (["true"], {"CC": "false"}, "cannot build the emulator"),
    ],
)
def test_a_wrong_call_gives_status_2_and_the_cause(project, arguments, env, complaint):
    finished = project.run("npu-cts", "emulate", *arguments, env=env)
    assert finished.status == 2, finished
    assert complaint in finished.output
    assert "Traceback" not in finished.output

"""How an injection is written, which call it fails, and what is said when it never fires."""

import ctypes
import math
import re
import sys

import pytest
import torch

from npu_cts.emulator.device.injections import Injection
from npu_cts.emulator.launching.injections import injections_from
from npu_cts.harness.targets import cann
from npu_cts.support.errors import SetupError


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("aclrtMalloc", Injection("aclrtMalloc")),
        (" aclrtMalloc:3=207001\r\n", Injection("aclrtMalloc", 3, 3, 207001)),
        ("Hccl*:2-5@1", Injection("Hccl*", 2, 5, card=1)),
        ("aclnnAdd:4-=507035", Injection("aclnnAdd", 4, math.inf, 507035)),
    ],
)
def test_an_injection_is_read_and_written_back(text, meant):
    assert injections_from([text]) == injections_from([str(meant)]) == (meant,)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is not CALL"),
        ("aclrtMalloc:two", "is not CALL"),
        ("aclrtMalloc：2", "is not CALL"),  # noqa: RUF001 - a Chinese keyboard gives this colon
        ("aclrtMalloc=207001:2", "is not CALL"),
        ("aclrtMalloc:0", "count from 1"),
        ("aclrtMalloc:5-2", "runs upwards"),
        ("aclrtMaloc", "nearest are aclrtMalloc"),
        ("hcclallreduce", "nearest are HcclAllReduce"),
        ("cudaLaunch*", "no such call"),
        ("aclrtMalloc=0", "207001: out of memory"),
        ("aclrtMalloc=507035", "cannot return 507035"),
        ("aclrtSynchronizeStream=507053", "cannot return 507053"),
        ("HcclAllReduce=207001", "cannot return 207001"),
        ("aclFinalize", "cannot make that call fail"),
        ("aclrtGetDev?ce", "name one, such as aclrtGetDevice"),
    ],
)
def test_a_wrong_injection_is_refused_with_its_cause(npu_cts, text, said):
    status, output = npu_cts("emulate", "--inject", text, "--", sys.executable)
    assert (status, said in output) == (2, True)


def allocations(npu):
    cann.start(npu.rank)
    address = ctypes.byref(ctypes.c_uint64())
    return [cann.status_of(name, address, 64, 0) for name in ("aclrtMalloc", "aclrtMallocAlign32") * 2]


@pytest.mark.parametrize(
    ("inject", "statuses"),
    [
        ("aclrtMalloc:2", [0, 0, 207001, 0]),
        ("aclrtMalloc*:2-3=507899", [0, 507899, 507899, 0]),
        ("aclrt*:4-", [0, 0, 0, 207001]),
        (["aclrtMalloc", "aclrtMallocAlign32:2=107000"], [207001, 0, 0, 107000]),
    ],
)
def test_just_the_named_calls_fail_and_a_shared_worker_counts_from_its_start(npu_ranks, inject, statuses):
    npu_ranks(allocations)
    assert npu_ranks(allocations, inject=inject)[0].value == statuses
    assert npu_ranks(allocations)[0].value == [0] * 4


def test_each_process_counts_its_own_calls_and_a_card_spares_the_others(npu_fresh):
    results = npu_fresh(allocations, ranks=2, inject=["aclrtMalloc", "aclrtMalloc:2@1"])
    assert [result.value for result in results] == [[207001, 0, 0, 0], [207001, 0, 207001, 0]]


@pytest.mark.parametrize(
    ("inject", "said"),
    [("aclrtMalloc:3", "more than 2 such calls"), ("aclrtMallocHost", r"nearest that were made: aclrtMalloc \(2\)")],
)
def test_a_body_that_never_meets_its_failure_does_not_pass(npu_fresh, inject, said):
    with pytest.raises(SetupError, match=f"never fired.*{said}"):
        npu_fresh(allocations, inject=inject)


@pytest.mark.parametrize(("inject", "code"), [("aclnnNeg:2", 361001), ("aclnnNegGetWorkspaceSize:2", 561103)])
def test_an_operator_fails_at_the_call_that_is_named(npu_fresh, inject, code):
    def body(npu):
        once = torch.ones(4).npu().neg()
        with pytest.raises(RuntimeError, match=str(code)):
            once.neg()
        return once.neg().tolist()

    assert npu_fresh(body, env={"TASK_QUEUE_ENABLE": "0"}, inject=inject)[0].value == [1] * 4


RAW_PROGRAM = """
    import ctypes
    cann = ctypes.CDLL("libascendcl.so")
    cann.aclrtSetDevice(0)
    print("status", cann.aclrtMalloc(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(64), 0))
"""


def test_emulate_says_which_injections_fired_and_does_not_pass_if_one_did_not(project):
    project.write("program.py", RAW_PROGRAM)
    options = ("--inject", "aclrtMalloc", "--inject", "aclrtFree")
    finished = project.run("npu-cts", "emulate", *options, "--", sys.executable, "program.py")
    assert finished.status == 2
    assert re.search(r"status 207001\n.*aclrtMalloc:1 fired.*\n.*aclrtFree:1 never fired", finished.output)


@pytest.mark.long
@pytest.mark.parametrize("mode", [["--npu-emulate"], ["--npu-emulate", "-n2"], [], ["-n2"]], ids=" ".join)
@pytest.mark.parametrize(("injections", "status"), [(["aclrtMalloc"], 0), (["aclrtMalloc", "HcclSend"], 1)])
def test_pytest_injects_and_fails_a_run_in_which_one_never_fired(project, mode, injections, status):
    run = "body(None)" if "--npu-emulate" in mode else "npu_fresh(body)"
    project.write(
        "test_it.py",
        f"""
        from npu_cts.harness.targets import cann
        import pytest

        def body(npu):
            cann.start()
            with pytest.raises(cann.CannError, match="207001"):
                cann.new_word()

        def test_it({"" if "--npu-emulate" in mode else "npu_fresh"}):
            {run}
        """,
    )
    finished = project.pytest(*mode, *(f"--npu-inject={injection}" for injection in injections))
    assert (finished.outcomes, finished.status) == ({"test_it": "passed"}, status)
    assert ("HcclSend:1 never fired" in finished.output) == bool(status)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--npu-inject=aclrtMaloc"], "nearest are aclrtMalloc"),
        (["--npu-inject=aclrtMalloc", "--npu-target=reference"], "needs the emulated target"),
    ],
)
def test_pytest_refuses_an_injection_that_cannot_be_made(project, flags, said):
    finished = project.pytest(*flags)
    assert (finished.status, said in finished.output) == (4, True)


def test_a_race_in_work_that_is_left_queued_after_an_injection_is_reported(npu_fresh):
    def body(npu):
        data = torch.ones(8, device="npu")
        with pytest.raises(RuntimeError):
            data.neg()
        with npu.stream(npu.Stream()):
            data.mul_(2)

    (result,) = npu_fresh(body, inject="aclnnNegGetWorkspaceSize", races="report")
    assert [finding.kind for finding in result.race_findings] == ["race"]
    assert len(result.races) == 1

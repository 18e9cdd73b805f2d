"""Races in real torch_npu programs: `emulate --check`, `--trace`, and the same in pytest."""

import json
import re

import pytest

# Each mistake is in a function that is called twice: as it is, and with its cure.
MISTAKES = """
import multiprocessing, os, time
import torch, torch_npu, torch.distributed as dist

def missing_wait(cured):
    data, side = torch.ones(8).npu(), torch.npu.Stream()
    doubled = data * 2  # first of missing_wait
    if cured:
        side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        doubled.sum()  # second of missing_wait

def wait_hidden_by_the_allocator(cured):
    data, side = torch.ones(8).npu(), torch.npu.Stream()
    with torch.npu.stream(side):
        result = data.exp()  # first of wait_hidden_by_the_allocator
    data.record_stream(side)
    del data
    time.sleep(0.2)  # For torch_npu's queue to record the allocator's event.
    if cured:
        torch.npu.current_stream().wait_stream(side)
    result.neg()  # second of wait_hidden_by_the_allocator

def no_record_stream(cured):
    data, side = torch.ones(300).npu(), torch.npu.Stream()
    with torch.npu.stream(side):
        data.abs()  # first of no_record_stream
    if cured:
        data.record_stream(side)
    del data
    torch.zeros(300, device="npu")  # second of no_record_stream

def overlapping_views(cured):
    table, side = torch.ones(4, 4).npu(), torch.npu.Stream()
    table[:, 0].add_(1)  # first of overlapping_views
    with torch.npu.stream(side):
        (table[:, 1] if cured else table[1]).mul_(2)  # second of overlapping_views

def early_read(cured):
    data, side = torch.ones(8).npu(), torch.npu.Stream()
    with torch.npu.stream(side):
        data.sqrt_()  # first of early_read
    while cured and not side.query():
        pass
    data.cpu()  # second of early_read

def pinned_rewritten(cured):
    pinned = torch.ones(8).pin_memory()
    pinned.to("npu", non_blocking=True)  # first of pinned_rewritten
    if cured:
        torch.npu.synchronize()
    pinned.zero_()

def update_overtakes(cured):
    q, graph = torch.ones(1, 8, 16).half().npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        torch_npu.npu_fused_infer_attention_score_v2(q, q, q, actual_seq_kvlen=[8])  # first of update_overtakes
    graph.replay()
    graph.update([{"actual_seq_kvlen": [3]}])
    if cured:
        graph.graph_dispatch_mode.update_stream.wait_stream(torch.npu.current_stream())
    graph.update([{"actual_seq_kvlen": [5]}])  # second of update_overtakes

def collective_not_awaited(cured):
    dist.init_process_group("hccl", f"file://{os.getcwd()}/store{cured}", rank=0, world_size=1)
    data = torch.ones(8).npu()
    work = dist.all_reduce(data, async_op=True)  # first of collective_not_awaited
    time.sleep(1.5)  # For the watchdog to see it finish.
    if cured:
        work.wait()
    data.tanh()  # second of collective_not_awaited

def run(mistake, cured):
    os.environ["RANK"] = str(2 * NAMES.index(mistake.__name__) + cured)  # Findings name a process by it.
    if mistake is pinned_rewritten:
        os.environ["TASK_QUEUE_ENABLE"] = "0"
    mistake(cured)
    torch.npu.synchronize()

for mistake in [eval(name) for name in NAMES]:
    for cured in (False, True):
        child = multiprocessing.get_context("fork").Process(target=run, args=(mistake, cured))
        child.start()
        child.join()
        assert child.exitcode == 0
"""
NAMES = re.findall(r"def (\w+)\(cured\)", MISTAKES)
# torch_npu hands collectives to CANN from a thread of its own.
LINES_NOT_KNOWN = {"first of collective_not_awaited"}


@pytest.fixture(scope="module")
def checked(new_project, emulate):
    project = new_project()
    finished = emulate(project, f"NAMES = {NAMES}{MISTAKES}", "--check", "--trace=trace.json")
    assert "Traceback" not in finished.output
    races = [line for line in finished.output.splitlines() if line.startswith("npu-cts emulate: race: ")]
    return finished.status, races, project


@pytest.mark.parametrize("mistake", NAMES)
def test_a_mistake_is_found_with_its_lines_and_its_cure_is_no_race(checked, mistake):
    status, races, _ = checked
    its = [each for each in races if f"rank {2 * NAMES.index(mistake)} " in each]
    marks = {line.partition("# ")[2]: number for number, line in enumerate(MISTAKES.splitlines(), 1)}
    lines = [
        number for mark, number in marks.items() if mark.endswith(f" of {mistake}") and mark not in LINES_NOT_KNOWN
    ]

    assert status == 3
    assert any(all(re.search(rf"program\.py:{number}\b", each) for number in lines) for each in its), its
    assert [each for each in races if f"rank {2 * NAMES.index(mistake) + 1} " in each] == []


def test_the_trace_marks_each_race(checked):
    _, races, project = checked
    events = json.loads((project.folder / "trace.json").read_text())["traceEvents"]
    marked = [
        line for each in events if each["name"].startswith("RACE") for line in each["args"]["finding"].split("\n")
    ]
    assert sorted(marked) == sorted(each.removeprefix("npu-cts emulate: race: ") for each in races)


def test_without_check_a_race_changes_no_status(project, emulate):
    finished = emulate(project, f"NAMES = {NAMES[:1]}{MISTAKES}", "--trace=trace.json")
    assert finished.status == 0, finished
    assert "RACE" in (project.folder / "trace.json").read_text()


@pytest.mark.parametrize(("file", "complaint"), [("notes.py", "is not a trace"), ("no/folder", "cannot be written")])
def test_a_trace_overwrites_nothing_else_and_is_refused_before_the_run(project, file, complaint):
    project.write("notes.py", "mine")
    finished = project.run("npu-cts", "emulate", "--trace", file, "touch", "ran")
    assert (finished.status, complaint in finished.output) == (2, True)
    assert [(each.name, each.read_text()) for each in project.folder.iterdir()] == [("notes.py", "mine")]


@pytest.mark.parametrize("target", ["reference", "emulated"])
def test_a_users_test_fails_on_a_race_only_if_it_asks_and_then_leaves_a_timeline(project, target):
    project.write(
        "test_mine.py",
        """
        import torch

        def racy(npu):
            data = npu.to_device(torch.ones(4)).add_(1)
            with npu.stream(npu.Stream()):
                data.neg()

        def test_default(npu_ranks):
            assert npu_ranks(racy)[0].races is None

        def test_asks(npu_ranks):
            npu_ranks(racy, races="fail")

        def test_looks(npu_ranks):
            assert len(npu_ranks(racy, races="report")[0].races) == 1
        """,
    )
    arguments = (f"--npu-target={target}", f"-ocache_dir={project.folder}/cache")
    finished = project.run("pytest", *arguments)
    assert re.findall(r"FAILED test_mine.py::(\w+)", finished.output) == ["test_asks"]
    assert re.search(r"found a race: .*test_mine.py:5\) writes .*test_mine.py:7\) reads", finished.output)
    with open(re.search(r"open (\S+) in Perfetto", finished.output)[1]) as trace:
        assert [each for each in json.load(trace)["traceEvents"] if re.match("RACE: .*neg", each["name"], re.I)]
    if target == "reference":
        assert project.pytest(*arguments[:1], "--npu-check", "-k", "default").outcomes == {"test_default": "failure"}

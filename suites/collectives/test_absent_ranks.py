"""A rank that is late or gone never leaves the others with a wrong result, or waiting for longer than they allow.

A case in which a collective never ends could leave a card stuck, so there it runs only if -m names npu_disturbing.
"""

import os
import pickle
import signal
import tempfile
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest

from npu_cts.fixtures import Absence
from npu_cts.harness.assertions.symptoms import symptom_of
from npu_cts.suites.collectives.calls import Call
from npu_cts.suites.collectives.groups import ENVIRONMENT, everyone, on_few_cards
from npu_cts.suites.collectives.trials import Trial, check_call

pytestmark = pytest.mark.npu
WITHOUT_RANK_1 = Absence(ranks={1})
_SECONDS_TO_STAY = 0.3
_WATCHDOG_SECONDS = 1.0
"""torch_npu's watchdog looks this often."""
_LONGEST_SECONDS = 40


def setting(name, value):
    """Return the variables for a setting of HCCL's groups. Older releases know its name only without TORCH_."""
    return {f"HCCL_{name}": value, f"TORCH_HCCL_{name}": value}


@pytest.fixture
def limit(npu_stack):
    """Give a time-out that a group's first collective is sure to keep. A card builds its links in that one."""
    return timedelta(seconds=2 if npu_stack.is_modelled else 20)


def warmed_up(npu, group=None, members=None):
    """Return an all-reduce that has not been issued yet, in a group that has run one."""
    call = Call("all_reduce", members or everyone(npu), is_async=True)
    (first := Trial(npu, call, group)).run()
    first.check()
    return Trial(npu, call, group)


def raises(action):
    try:
        action()
    except RuntimeError:
        return True
    return False


class Latecomer:
    """The last rank makes its call one step after the others."""

    def __init__(self, npu):
        self.npu, self.trial, self.is_late = npu, warmed_up(npu), npu.rank == npu.world_size - 1
        self.works, self.thread = [], threading.Thread(target=self._pass_barrier, daemon=True)

    def issue_early(self):
        if not self.is_late:
            self.works = self.trial.issue()

    def has_completed(self):
        return any(work.is_completed() for work in self.works)

    def synchronize_early(self):
        return self.is_late or raises(self.npu.synchronize)

    def finish(self):
        for work in (works := self.works or self.trial.issue()):
            work.wait()
        self.trial.check()
        assert works[0].is_completed()

    def enter_barrier_early(self):
        if not self.is_late:
            self.thread.start()
            self.thread.join(_SECONDS_TO_STAY)
            assert self.thread.is_alive(), "the barrier let a rank through before the last had come"

    def leave_barrier(self):
        self._pass_barrier() if self.is_late else self.thread.join()

    def stop_the_device(self):
        import torch_npu

        torch_npu.npu.stop_device(self.npu.rank)

    def restart_the_device(self):
        import torch_npu

        torch_npu.npu.restart_device(self.npu.rank)
        torch_npu.distributed.reinit_process_group(rebuild_link=False)

    def rebuild_the_links(self):
        import torch_npu

        torch_npu.distributed.reinit_process_group(rebuild_link=True)

    def check_another_call(self):
        check_call(self.npu, Call("all_reduce", everyone(self.npu), seed=1))

    def _pass_barrier(self):
        self.npu.set_device(self.npu.rank)
        self.npu.distributed().barrier()


@pytest.mark.npu_requirement("group.late-rank")
def test_a_collective_waits_for_a_late_rank(npu_ranks):
    with npu_ranks.remote(Latecomer, **on_few_cards(npu_ranks)) as ranks:
        ranks.call("issue_early")
        completed = [result.rank for result in ranks.call("has_completed") if result.value]
        ranks.call("finish")
    assert completed == []


@pytest.mark.npu_requirement("group.barrier")
def test_a_barrier_holds_each_host_until_the_last_has_come(npu_ranks):
    with npu_ranks.remote(Latecomer, **on_few_cards(npu_ranks)) as ranks:
        ranks.call("enter_barrier_early")
        ranks.call("leave_barrier")


@pytest.mark.npu_disturbing
@pytest.mark.npu_needs("whole-api")
@pytest.mark.npu_requirement("group.sync-timeout")
def test_a_synchronisation_gives_up_after_its_time_out(npu_fresh):
    env = {**ENVIRONMENT, "ACL_DEVICE_SYNC_TIMEOUT": "2"}
    with npu_fresh.remote(Latecomer, ranks=2, env=env, absence=WITHOUT_RANK_1, timeout=_LONGEST_SECONDS) as ranks:
        ranks.call("issue_early")
        assert ranks.call("synchronize_early")[0].value, "the synchronisation returned"


@pytest.mark.npu_disturbing
@pytest.mark.npu_needs("whole-api")
@pytest.mark.npu_requirement("group.abort")
def test_a_group_works_again_after_its_stuck_collective_was_aborted(npu_fresh):
    with npu_fresh.remote(Latecomer, ranks=2, env=ENVIRONMENT) as ranks:
        for step in ("issue_early", "stop_the_device", "restart_the_device", "check_another_call"):
            ranks.call(step)
        ranks.call("rebuild_the_links")
        ranks.call("check_another_call")


@pytest.mark.npu_disturbing
@pytest.mark.npu_requirement("group.blocking-wait")
def test_a_blocking_wait_raises_at_the_groups_time_out(npu_fresh, limit):
    def body(npu):
        warmed_up(npu)
        trial = warmed_up(npu, npu.distributed().new_group(timeout=limit))
        if npu.rank == 0:
            began = time.monotonic()
            assert raises(trial.run), "the wait returned"
            assert time.monotonic() - began >= limit.total_seconds() * 0.9

    env = {**ENVIRONMENT, **setting("BLOCKING_WAIT", "1")}
    npu_fresh(body, ranks=2, env=env, absence=WITHOUT_RANK_1, timeout=_LONGEST_SECONDS)


@pytest.mark.npu_disturbing
@pytest.mark.npu_requirement("group.blocking-wait")
def test_a_wait_with_a_time_out_of_its_own_raises(npu_fresh):
    def body(npu):
        trial = warmed_up(npu)
        if npu.rank == 0:
            (work,) = trial.issue()
            with symptom_of("wait-ignores-its-timeout"):
                assert raises(lambda: work.wait(timedelta(seconds=_SECONDS_TO_STAY))), "the wait returned"

    npu_fresh(body, ranks=2, env=ENVIRONMENT, absence=WITHOUT_RANK_1)


@pytest.mark.npu_disturbing
@pytest.mark.npu_requirement("group.exec-timeout")
def test_a_collective_fails_after_hccls_time_out(npu_fresh):
    def body(npu):
        trial = warmed_up(npu)
        if npu.rank == 0:
            trial.run()
            assert raises(trial.output.cpu), "the tensor could be read"

    env = {**ENVIRONMENT, **setting("ASYNC_ERROR_HANDLING", "0"), "HCCL_EXEC_TIMEOUT": "2"}
    npu_fresh(body, ranks=2, env=env, absence=WITHOUT_RANK_1)


@pytest.mark.npu_disturbing
@pytest.mark.npu_needs("whole-api")
@pytest.mark.npu_requirement("group.lost-rank")
def test_the_loss_of_a_rank_is_an_error_for_the_others(npu_fresh):
    def body(npu):
        trial = warmed_up(npu)
        npu.distributed().barrier()
        if npu.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        assert raises(lambda: (trial.run(), trial.output.cpu())), "the tensor could be read"

    # The watchdog may hear of the error first, and then ends the process.
    absence = Absence(ranks={1}, signals={0: signal.SIGABRT, 1: signal.SIGKILL})
    npu_fresh(body, ranks=2, env={**ENVIRONMENT, "HCCL_EXEC_TIMEOUT": "10"}, absence=absence)


@pytest.mark.npu_disturbing
@pytest.mark.npu_needs("whole-api")
@pytest.mark.npu_requirement("group.watchdog")
def test_the_watchdog_ends_the_process_in_the_modes_that_tear_down(npu_fresh, limit):
    """Each mode has a rank of its own, which waits for the last rank in a group of their own."""

    def body(npu, modes):
        last = len(modes)
        if npu.rank < last and modes[npu.rank] is not None:
            os.environ.update(setting("ASYNC_ERROR_HANDLING", modes[npu.rank]))
        warmed_up(npu)
        groups = {(rank, last): npu.distributed().new_group([rank, last], timeout=limit) for rank in range(last)}
        trials = [warmed_up(npu, group, pair) for pair, group in groups.items() if npu.rank in pair]
        if npu.rank < last:
            trials[0].issue()
            time.sleep(limit.total_seconds() + _WATCHDOG_SECONDS * (10 if ends[modes[npu.rank]] else 1.5))

    ends = {None: True, "0": False, "1": True, "2": False, "3": True}
    ended, at_once = {}, max(npu_fresh.cards - 1, 1)
    for first in range(0, len(ends), at_once):
        modes = list(ends)[first : first + at_once]
        absence = Absence(ranks={len(modes)}, signals=dict.fromkeys(range(len(modes)), signal.SIGABRT))
        results = npu_fresh(body, modes, ranks=len(modes) + 1, env=ENVIRONMENT, absence=absence)
        ended |= {mode: result.ended_by is not None for mode, result in zip(modes, results, strict=False)}
    assert ended == ends


@pytest.mark.npu_disturbing
@pytest.mark.npu_needs("whole-api")
@pytest.mark.npu_requirement("group.flight-recorder")
def test_after_a_time_out_each_ranks_recorder_shows_how_far_it_came(npu_fresh, limit):
    def body(npu):
        # torch_npu writes more than one dump, and may be adding another while the folder is removed.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            os.environ["TORCH_HCCL_DEBUG_INFO_TEMP_FILE"] = f"{folder}/rank_"
            os.environ["TORCH_HCCL_DUMP_ON_TIMEOUT"] = os.environ["TORCH_HCCL_ENABLE_MONITORING"] = "1"
            warmed_up(npu)
            group = npu.distributed().new_group(pair, timeout=limit)
            trial = warmed_up(npu, group, pair) if npu.rank in pair else None
            if npu.rank == pair[0]:
                trial.issue()
            entries = dump_at(Path(folder, f"rank_{npu.rank}"))["entries"]
        own = [entry for entry in entries if entry["process_group"] == entries[-1]["process_group"]]
        return [(entry["collective_seq_id"], entry["input_sizes"], entry["state"] == "completed") for entry in own]

    # With three ranks, those of the pair have other numbers in it than in the job.
    options = on_few_cards(npu_fresh, TORCH_HCCL_TRACE_BUFFER_SIZE="20")
    pair = options["ranks"] - 2, options["ranks"] - 1
    *_, waiting, absent = npu_fresh(body, absence=Absence(ranks={pair[1]}), **options)
    assert waiting.value == [(1, [[2, 3]], True), (2, [[2, 3]], False)]
    assert absent.value == [(1, [[2, 3]], True)]


def dump_at(path):
    """Return a recorder's dump, once all of it has been written."""
    deadline = time.monotonic() + _LONGEST_SECONDS
    while time.monotonic() < deadline:
        try:
            return pickle.loads(path.read_bytes())
        except (FileNotFoundError, EOFError, pickle.UnpicklingError):
            time.sleep(0.05)
    raise AssertionError("the recorder wrote no dump")

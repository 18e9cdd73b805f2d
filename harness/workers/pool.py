"""Where worker groups come from: fork servers, the emulator, leases, and idle groups that can be used again."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from npu_cts.emulator.device.config import MachineConfig
from npu_cts.emulator.device.findings import Finding
from npu_cts.emulator.device.injections import CallRecord
from npu_cts.emulator.findings.rule import Rule
from npu_cts.emulator.launching.service import Emulator
from npu_cts.emulator.shim import ADDRESS_VARIABLE
from npu_cts.support.cards import VISIBLE_VARIABLE
from npu_cts.support.errors import RankFailure

from ..targets import Target
from ..targets.adapters import Patch, Placement
from .failures import failure_from
from .fork_servers import ForkServers
from .head_starts import HeadStarts
from .leases import Leases
from .ledger import Ledger
from .messages import ForkRequest
from .process import Parent, WorkerProcess
from .worker_group import WorkerGroup

READ_AFTER_IMPORT = {
    "ACL_DEVICE_SYNC_TIMEOUT",
    "ASCEND_LAUNCH_BLOCKING",
    "HCCL_ASYNC_ERROR_HANDLING",
    "HCCL_BLOCKING_WAIT",
    "HCCL_EXEC_TIMEOUT",
    "MULTI_STREAM_MEMORY_REUSE",
    "P2P_HCCL_BUFFSIZE",
    "PER_STREAM_QUEUE",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_NPU_MEMORY_CACHING",
    "PYTORCH_NPU_ALLOC_CONF",
    "STREAMS_PER_DEVICE",
    "TASK_QUEUE_ENABLE",
    "TORCHINDUCTOR_NPU_BACKEND",
    "TORCH_HCCL_ASYNC_ERROR_HANDLING",
    "TORCH_HCCL_BLOCKING_WAIT",
    "TORCH_HCCL_HIGH_PRIORITY",
    "TORCH_HCCL_TRACE_BUFFER_SIZE",
}
"""Variables that still take effect when set after the fork. Any other gets a fork server that started with it."""
_DEFAULTS = {
    # A fork server must have no threads when it forks, and ranks share the cores.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # HCCL's own defaults are fixed ports, which two runs on one machine would fight over.
    "HCCL_HOST_SOCKET_PORT_RANGE": "auto",
    "HCCL_NPU_SOCKET_PORT_RANGE": "auto",
}
_MAX_IDLE_GROUPS = 3
_MOST_RANKS_AHEAD = 2
_Environment = frozenset[tuple[str, str]]


@dataclass(frozen=True)
class Needs:
    """Cases with equal needs can use the same worker group."""

    ranks: int
    cards: int
    environment: _Environment
    folder: Path
    machine: MachineConfig


@dataclass(eq=False)
class PooledGroup:
    """A worker group, with all that it holds."""

    needs: Needs
    group: WorkerGroup
    address: str | None
    resources: contextlib.ExitStack
    cases: dict[str, None] = field(default_factory=dict)
    rule: Rule = field(default_factory=Rule)
    """The rule of the latest case holds for the findings at the workers' exit."""
    calls: CallRecord = field(default_factory=CallRecord)
    findings_at_exit: Sequence[Finding] = ()


def environment_with(changes: Mapping[str, str | None]) -> _Environment:
    merged = {**_DEFAULTS, **os.environ, **changes, "PYTEST_CURRENT_TEST": None}
    return frozenset((name, value) for name, value in merged.items() if value is not None)


class Nodes(Protocol):
    """The other nodes of a run that has several."""

    def parent_of(self, rank: int, environment: Mapping[str, str]) -> Parent | None:
        """Return what forks the rank's worker on another node, or None for a rank of this node."""

    def store_for(self, group: int) -> tuple[str, int, str]: ...


class Pool:
    def __init__(self, target: Target, mode: str, dialect: str | None = None, rehearsed: bool = False) -> None:
        self.has_device_model = target is not Target.HARDWARE and not rehearsed
        """Whether the run may use what only a model can tell or do. Otherwise it follows the rules for cards."""
        self.can_inject = target is Target.EMULATED and not rehearsed
        self.calls = CallRecord()
        """This sums up the calls of all worker groups whose machines have counted them."""
        self.fault: Patch | None = None
        self.folder: Path | None = None
        """Bodies run in this folder if it is set, and otherwise in the working folder of their test."""
        self.leases: Leases | None = None
        self.nodes: Nodes | None = None
        self.late_failures: list[RankFailure] = []
        """Crashes, hangs and findings at the exit of worker groups that served several cases."""
        self.ledger = Ledger()
        self._target = target
        self._mode = mode
        self._dialect = dialect
        self._emulator: Emulator | None = None
        self._import_addresses: dict[str, str] = {}
        self._fork_servers = ForkServers(target, mode)
        self._idle: list[PooledGroup] = []
        self._head_starts = HeadStarts[PooledGroup]()
        self._group_numbers = itertools.count()

    @property
    def has_lost_emulator(self) -> bool:
        return self._emulator is not None and not self._emulator.running

    def take(self, needs: Needs, reuse: bool) -> PooledGroup:
        for pooled in self._idle if reuse else ():
            if pooled.needs == needs:
                self._idle.remove(pooled)
                if pooled.group.is_intact and not self.has_lost_emulator:
                    return pooled
                self._retire_idle(pooled)
                break
        return self._assemble(needs, is_fresh=not reuse)

    def seed(self, fault: Patch | None) -> None:
        """Every worker group from now on has this fault. How the earlier ones would have exited is of no interest."""
        while self._idle:
            self._idle.pop().resources.close()
        self._head_starts.close()
        self.late_failures.clear()
        self.fault = fault

    def keep(self, pooled: PooledGroup) -> None:
        if self._emulator and pooled.address:
            self._emulator.clear_trace(pooled.address)
        self._idle.append(pooled)
        if len(self._idle) > _MAX_IDLE_GROUPS:
            self._retire_idle(self._idle.pop(0))
        self.yield_cards()

    def yield_cards(self) -> None:
        """Idle worker groups hold cards, which another process may be waiting for."""
        if self._idle and self.leases and self.leases.are_wanted():
            self.retire_idle()

    def retire_idle(self) -> None:
        while self._idle:
            self._retire_idle(self._idle.pop())

    def retire(self, pooled: PooledGroup) -> RankFailure | None:
        """Let the workers exit, and return what went wrong on the way. What they started ends with them."""
        losses = pooled.group.retire()
        pooled.group.kill()
        pooled.findings_at_exit = self.take_findings(pooled)
        findings = [found for found in pooled.findings_at_exit if pooled.rule.fails(found)]
        findings = [found for found in findings if not (losses and found.follows_lost_rank)]
        return failure_from(losses, findings) if losses or findings else None

    def take_findings(self, pooled: PooledGroup) -> list[Finding]:
        """This also brings the record of the group's calls up to date, as its work has run by then."""
        if not (self._emulator and pooled.address):
            return []
        findings = self._emulator.take_findings(pooled.address)
        if pooled.needs.machine.watches_calls:
            pooled.calls.add(self._emulator.calls(pooled.address))
            self.calls.add(pooled.calls)
        return findings

    def trace(self, pooled: PooledGroup) -> str | None:
        return self._emulator.trace(pooled.address) if self._emulator and pooled.address else None

    def close(self) -> None:
        with contextlib.ExitStack() as everything:
            if self._emulator:
                everything.callback(self._emulator.close)
            everything.callback(self._fork_servers.close)
            everything.callback(self._head_starts.close)
            for pooled in self._idle:
                everything.callback(pooled.resources.close)
            self._idle, self._emulator = [], None

    def _retire_idle(self, pooled: PooledGroup) -> None:
        with pooled.resources:
            if self.has_lost_emulator:
                return  # Its workers could only hang or crash on their way out, through no fault of theirs.
            if failure := self.retire(pooled):
                failure.args = (f"after running {', '.join(pooled.cases)}: {failure}",)
                self.late_failures.append(failure)

    def _assemble(self, needs: Needs, is_fresh: bool) -> PooledGroup:
        with contextlib.ExitStack() as resources:
            cards = None if self._target is Target.HARDWARE else tuple(range(needs.cards))
            if self.leases:
                lease = self.leases.acquire(needs.cards, give_up_others=self.retire_idle)
                resources.callback(lease.release)
                cards = tuple(lease.cards)
            self._running_emulator(needs.machine)  # If it has to be replaced, the groups that waited for it go too.
            # A worker keeps its folder even if another one takes the name.
            settings = needs, cards, needs.folder.stat().st_ino
            if (pooled := self._head_starts.take(settings)) and not pooled.group.is_intact:
                pooled.resources.close()
                pooled = None
            pooled = pooled or self._start(needs, cards)
            resources.push(pooled.resources)
            # A worker touches no card before its case does, so one that waits needs no lease.
            if is_fresh and needs.ranks <= _MOST_RANKS_AHEAD and not self.nodes:
                self._head_starts.prepare(settings, lambda: self._start(needs, cards))
            pooled.group.await_start()
            return replace(pooled, resources=resources.pop_all())

    def _start(self, needs: Needs, cards: Sequence[int] | None) -> PooledGroup:
        """Start the workers, and do not wait for them to load the target."""
        with contextlib.ExitStack() as resources:
            environment = dict(needs.environment)
            if cards is not None:
                environment[VISIBLE_VARIABLE] = ",".join(map(str, cards))
            late = {name: environment.pop(name) for name in self._late_names(environment)}

            address, emulator = None, self._running_emulator(needs.machine)
            if emulator:
                address = late[ADDRESS_VARIABLE] = emulator.open_machine(needs.machine)
                resources.callback(emulator.close_machine, address)
                environment = emulator.environment(environment, self._import_address(emulator, needs.machine))
            fork_server = self._fork_servers.started_with(environment)

            workers: list[WorkerProcess] = []
            group = WorkerGroup(workers, lambda: emulator.describe(address) if emulator and address else None)
            resources.callback(group.close)
            for placement in self._placements(needs):
                identity = {
                    "RANK": placement.ranks[0],
                    "LOCAL_RANK": placement.ranks[0],
                    "WORLD_SIZE": needs.ranks,
                }
                variables = late | {name: str(value) for name, value in identity.items() if needs.ranks > 1}
                parent = self.nodes and self.nodes.parent_of(placement.ranks[0], environment)
                workers.append(WorkerProcess(parent or fork_server, ForkRequest(placement, variables, needs.folder)))
            return PooledGroup(needs, group, address, resources.pop_all())

    def _late_names(self, environment: Mapping[str, str]) -> set[str]:
        # We cannot try whether a real CANN reads the visible cards when it is loaded.
        cards_are_late = self.has_device_model or self._mode == "spawn"
        return environment.keys() & (READ_AFTER_IMPORT | ({VISIBLE_VARIABLE} if cards_are_late else set()))

    def _placements(self, needs: Needs) -> Iterator[Placement]:
        everyone = tuple(range(needs.ranks))
        number = next(self._group_numbers)
        placement = Placement(
            self._target, everyone, needs.ranks, needs.machine, Path(f"{number}"), self._dialect, self.fault
        )
        if self.nodes and needs.ranks > 1:
            placement = replace(placement, store=self.nodes.store_for(number))
        if self._target is Target.REFERENCE:
            yield placement
        else:
            yield from (replace(placement, ranks=(rank,)) for rank in everyone)

    def _running_emulator(self, machine: MachineConfig) -> Emulator | None:
        if self._target is Target.EMULATED and not (self._emulator and self._emulator.running):
            self.close()
            self._emulator = Emulator(machine)
            self._import_addresses.clear()
        return self._emulator

    def _import_address(self, emulator: Emulator, machine: MachineConfig) -> str:
        """Importing torch_npu asks CANN for its version, and keeps the answer."""
        if machine.cann not in self._import_addresses:
            self._import_addresses[machine.cann] = emulator.open_machine(replace(machine, injections=()))
        return self._import_addresses[machine.cann]

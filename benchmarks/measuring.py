"""What the benchmarks share."""

import statistics
from collections.abc import Callable

import psutil

from npu_cts.emulator.device.config import MachineConfig
from npu_cts.harness.targets import Target
from npu_cts.harness.workers.session import Session


def new_session(chip: str = "910B") -> Session:
    return Session(Target.EMULATED, "fork", MachineConfig(chip=chip), None)


def by_turns(contenders: dict[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Return the median of each. They take turns, so that a change in the machine's speed falls on all."""
    results = [[measure() for measure in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, map(statistics.median, zip(*results, strict=True)), strict=True))


def server() -> psutil.Process:
    (found,) = [each for each in psutil.Process().children() if "emulator.server" in " ".join(each.cmdline())]
    return found


def own_mebibytes(process: psutil.Process) -> float:
    """Mapped files are left out, as they are libraries and the cards' memory."""
    memory = process.memory_info()
    return float(memory.rss - memory.shared) / 2**20

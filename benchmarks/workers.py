"""What a fresh case and the start of a run cost, beside one interpreter that imports torch_npu."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import bodies
from measuring import by_turns, new_session

from npu_cts.emulator.device.config import MachineConfig
from npu_cts.emulator.launching.service import Emulator

ROUNDS, CASES = 5, 20


def seconds_of(work: Callable[[], object], repeats: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - began) / repeats


def seconds_before_the_first_case() -> float:
    with closing((session := new_session()).pool):
        return seconds_of(lambda: session.started)


def main() -> None:
    with closing((session := new_session()).pool), closing(Emulator()) as emulator:
        # The interpreter's emulator is already running, so it is not charged for that.
        environment = emulator.environment(os.environ, emulator.open_machine(MachineConfig()))
        fresh, command = session.started.fresh, [sys.executable, "-c", "import bodies; bodies.add_one()"]

        def interpreter() -> None:
            subprocess.run(command, env=environment, cwd=Path(__file__).parent, capture_output=True, check=True)

        contenders = {
            "interpreter": lambda: seconds_of(interpreter),
            "case": lambda: seconds_of(lambda: fresh(bodies.add_one), CASES),
            "start": seconds_before_the_first_case,
        }
        spawned, case, start = by_turns(contenders, ROUNDS).values()
    print(f"an interpreter {spawned:.2f} s, a fresh case {case * 1e3:.1f} ms ({spawned / case:.0f} times cheaper)")
    print(f"before a run's first case: {start:.2f} s ({start / spawned:.2f} times the interpreter)")


if __name__ == "__main__":
    main()

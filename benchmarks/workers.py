"""What a case costs with these fixtures, beside the usual ways of getting its processes.

Every contender runs the same body on the installed torch_npu over the emulator, in one run.
"""

import os
import statistics
import subprocess
import sys
import time
import unittest
from collections.abc import Callable
from pathlib import Path

import bodies

from npu_cts.harness.emulator.service import Emulator
from npu_cts.harness.session import Session
from npu_cts.harness.targets import Target
from npu_cts.reference.device.config import MachineConfig

FEW, MANY = 5, 40
HERE = Path(__file__).resolve().parent


def median_seconds(case: Callable[[], object], repeats: int) -> float:
    """The first run is left out: it pays for whatever a way of working starts only once."""
    case()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        case()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_pytorch_case(name: str, repeats: int) -> float:
    """Runs in an interpreter of its own, under the emulator."""
    import pytorch_cases

    case = getattr(pytorch_cases, name)

    def run_once() -> None:
        result = unittest.TestResult()
        case("test_all_reduce").run(result)
        assert not (problems := result.errors + result.failures + result.skipped), problems

    case.setUpClass()
    try:
        return median_seconds(run_once, repeats)
    finally:
        case.tearDownClass()


def measure_ours() -> dict[str, float]:
    session = Session(Target.EMULATED, "fork", MachineConfig(), None)
    try:
        start = time.perf_counter()
        started = session.started
        return {
            "start-up": time.perf_counter() - start,
            "npu_fresh": median_seconds(lambda: started.fresh(bodies.add_one), MANY),
            "npu_ranks": median_seconds(lambda: started.ranks(bodies.sum_in_a_new_group, ranks=2), MANY),
            "npu_fresh, two ranks": median_seconds(lambda: started.fresh(bodies.sum_in_a_new_group, ranks=2), MANY),
        }
    finally:
        session.pool.close()


def measure_others() -> dict[str, float]:
    """Their emulator is already running, so they are not charged for it."""
    emulator = Emulator()
    try:
        environment = emulator.environment(os.environ, emulator.open_machine(MachineConfig()))

        def python(code: str) -> str:
            command = [sys.executable, "-c", code]
            done = subprocess.run(command, env=environment, cwd=HERE, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            return done.stdout

        def pytorch_case(name: str, repeats: int) -> float:
            return float(python(f"import workers; print(workers.time_pytorch_case({name!r}, {repeats}))").split()[-1])

        body = "import bodies; bodies.add_one()"
        return {
            "interpreter": median_seconds(lambda: python(body), FEW),
            "MultiProcessTestCase": pytorch_case("Spawned", FEW),
            "MultiProcContinuousTest": pytorch_case("Continuous", MANY),
        }
    finally:
        emulator.close()


def main() -> None:
    seconds = measure_ours() | measure_others()
    print(f"{'one case':<45}{'median ms':>10}{'times cheaper':>15}")
    for name, label, baseline in (
        ("interpreter", "a spawned interpreter", "interpreter"),
        ("npu_fresh", "npu_fresh", "interpreter"),
        ("MultiProcessTestCase", "two ranks: MultiProcessTestCase", "MultiProcessTestCase"),
        ("MultiProcContinuousTest", "two ranks: MultiProcContinuousTest", "MultiProcessTestCase"),
        ("npu_ranks", "two ranks: npu_ranks", "MultiProcessTestCase"),
        ("npu_fresh, two ranks", "two ranks: npu_fresh", "MultiProcessTestCase"),
    ):
        print(f"{label:<45}{seconds[name] * 1000:>10.1f}{seconds[baseline] / seconds[name]:>15.1f}")
    print(f"once for each run, before the first of our cases: {seconds['start-up']:.1f} s")


if __name__ == "__main__":
    main()

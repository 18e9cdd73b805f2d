"""How many runs a second a sweep makes of a body, beside a sweep of the same work as a command."""

import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import bodies
from measuring import new_session

from npu_cts.fixtures.sweeps import sweep

COMMAND_RUNS = 5


def main() -> None:
    with closing((session := new_session()).pool):
        fresh = session.started.fresh
        began = time.monotonic()
        of_a_body = len(sweep(fresh, bodies.add_one, races="fail").runs) / (time.monotonic() - began)
    npu_cts = str(Path(sys.executable).with_name("npu-cts"))
    command = [npu_cts, "sweep", f"--max-runs={COMMAND_RUNS}", "--", sys.executable]
    began = time.monotonic()
    done = subprocess.run(
        [*command, "-c", "import bodies; bodies.add_one()"], cwd=Path(__file__).parent, capture_output=True
    )
    assert done.returncode in (0, 1), done.stderr
    of_a_command = (COMMAND_RUNS + 1) / (time.monotonic() - began)
    print(f"runs a second: {of_a_body:.1f} of a body, and {of_a_command:.2f} of a command")
    print(f"a body makes {of_a_body / of_a_command:.0f} times as many")


if __name__ == "__main__":
    main()

"""Runs any program, and the processes that it starts, on one emulated machine."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from npu_cts.reference.device.config import MachineConfig

from ..support.descendants import adopt_orphans, die_with_parent, end_descendants
from .service import Emulator

FINDING_STATUS = 3
_SIGNAL_STATUS_BASE = 128
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT)


def emulate(command: Sequence[str], config: MachineConfig, reports_races: bool, trace: Path | None) -> int:
    """The program's exit status as a shell gives it, or FINDING_STATUS after a race, a deadlock or a stall.

    It forks, and returns in both processes. The child does the work, and cleans up even if the parent is killed.
    """
    if keeper := os.fork():
        return _wait_passing_on_signals(keeper)
    signal.signal(signal.SIGUSR1, lambda number, frame: sys.exit(1))
    die_with_parent(signal.SIGUSR1)
    adopt_orphans()
    try:
        with contextlib.closing(Emulator(config)) as emulator:
            address = emulator.open_machine(config)
            environment = emulator.environment(os.environ, address)
            program = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=die_with_parent)
            status = program.returncode = _wait_passing_on_signals(program.pid)
            findings = [each for each in emulator.take_findings(address) if reports_races or each.kind != "race"]
            timeline = trace and emulator.trace(address)
    finally:
        end_descendants()
    for finding in findings:
        print(f"npu-cts emulate: {finding}", file=sys.stderr)
    if trace:
        trace.write_text(str(timeline), encoding="utf-8")
    return FINDING_STATUS if any(finding.kind != "failure" for finding in findings) else status


def _wait_passing_on_signals(child: int) -> int:
    def pass_on(number: int, frame: object) -> None:
        # A terminal sends its signals to the program as well, and a second Ctrl-C means something else.
        if number not in _FROM_TERMINAL or not _is_in_foreground():
            os.kill(child, number)

    numbers = (signal.SIGTERM, signal.SIGHUP, *_FROM_TERMINAL)
    before = [signal.signal(number, pass_on) for number in numbers]
    try:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
    return status if status >= 0 else _SIGNAL_STATUS_BASE - status


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False

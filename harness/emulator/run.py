"""Runs any program, and the processes that it starts, on one emulated machine."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from npu_cts.reference.device.config import MachineConfig

from ..descendants import adopt_orphans, die_with_parent, end_descendants
from .service import Emulator

STUCK_STATUS = 3
_SIGNAL_STATUS_BASE = 128


def emulate(command: Sequence[str], config: MachineConfig) -> int:
    """The program's exit status as a shell gives it, or STUCK_STATUS after a deadlock or a stall."""
    adopt_orphans()
    try:
        with contextlib.closing(Emulator()) as emulator:
            address = emulator.open_machine(config)
            status = _run(command, emulator.environment(os.environ, address))
            findings = emulator.take_findings(address)
    finally:
        end_descendants()
    for finding in findings:
        print(f"npu-cts emulate: {finding}", file=sys.stderr)
    if any(finding.kind != "failure" for finding in findings):
        return STUCK_STATUS
    return status if status >= 0 else _SIGNAL_STATUS_BASE - status


def _run(command: Sequence[str], environment: dict[str, str]) -> int:
    program = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=die_with_parent)
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        signal.signal(number, lambda number, frame: _pass_on(number, program))
    return program.wait()


def _pass_on(number: int, program: "subprocess.Popen[bytes]") -> None:
    # A terminal sends these two to the program as well, and a second Ctrl-C means something else.
    if number not in (signal.SIGINT, signal.SIGQUIT) or not _is_in_foreground():
        program.send_signal(number)


def _is_in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb") as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False

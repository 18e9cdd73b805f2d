"""npu-cts emulate."""

import shutil
import sys

import click

from npu_cts.reference.device.config import MachineConfig

from ..emulator.run import emulate as run_emulated
from ..errors import SetupError
from ..options import parse_schedule
from .stack_options import stack_options


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--schedule",
    type=parse_schedule,
    default=MachineConfig.schedule,
    show_default=True,
    metavar="NAME|SEED",
    help="The order of independent work: awaited-first, others-first, at-once, or a seed.",
)
@click.option(
    "--stall-after",
    type=click.FloatRange(0, 86400, min_open=True),
    default=MachineConfig.stall_seconds,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a flag that no queued task sets.",
)
@stack_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def emulate(schedule: str | int, stall_after: float, chip: str, cann: str, command: tuple[str, ...]) -> None:
    """Run a torch_npu program, and its children, with no card.

    Exits with the program's status, or with 3 after a deadlock or a stall.
    """
    if shutil.which(command[0]) is None:
        raise SetupError(f"{command[0]!r} is not a program that can be run")
    sys.exit(run_emulated(command, MachineConfig(schedule=schedule, stall_seconds=stall_after, chip=chip, cann=cann)))

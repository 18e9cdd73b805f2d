"""The npu-cts command."""

import os
import shutil
import sys
from pathlib import Path

import click

from npu_cts.reference.device.config import MachineConfig

from .cache import cache_folder
from .emulator.run import emulate as run_emulated
from .errors import SetupError
from .interpreter import module_command
from .options import parse_schedule


class _Refusal(click.ClickException):
    exit_code = 2


@click.group()
@click.version_option(package_name="npu-cts")
def main() -> None:
    """A conformance suite for the runtime core of torch_npu."""


@main.command(
    context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False}, add_help_option=False
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(arguments: tuple[str, ...]) -> None:
    """Run the conformance suites. Takes pytest's arguments, with paths relative to the suites."""
    from .plugin.cases import SUITES

    # Nothing is written to the installed package or to the current folder.
    cache = cache_folder()
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(cache / "hypothesis"))
    settings = ["-c", str(Path(__file__).with_name("run.ini")), f"--rootdir={SUITES}"]
    settings += ["-o", f"cache_dir={cache / 'pytest'}"]
    os.execv(sys.executable, module_command("pytest", *settings, *arguments))


@main.command(context_settings={"allow_interspersed_args": False})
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
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def emulate(schedule: str | int, stall_after: float, command: tuple[str, ...]) -> None:
    """Run a torch_npu program, and its children, with no card.

    Exits with the program's status, or with 3 after a deadlock or a stall.
    """
    if shutil.which(command[0]) is None:
        raise _Refusal(f"{command[0]!r} is not a program that can be run")
    try:
        sys.exit(run_emulated(command, MachineConfig(schedule=schedule, stall_seconds=stall_after)))
    except (SetupError, OSError) as error:
        raise _Refusal(str(error)) from error

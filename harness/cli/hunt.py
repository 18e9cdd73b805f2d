"""npu-cts hunt."""

from __future__ import annotations

import contextlib
import secrets
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from npu_cts.emulator.device.config import MachineConfig
from npu_cts.support.errors import SetupError
from npu_cts.support.text import counted

from .progress_line import ProgressLine
from .stack_options import jobs_option, seconds_type, stack_options

if TYPE_CHECKING:
    from ..hunting.search.hunt import Hunt
    from ..hunting.search.problems import Problem

_STANDINGS = {
    "new": "NEW",
    "known": "known defect",
    "ours": "a fault of npu-cts, and not of this build",
    "unsteady": "seen, but not confirmed",
}


@click.command()
@click.option("--seconds", type=seconds_type, default=300, show_default=True, metavar="N", help="How long to hunt.")
@click.option(
    "--programs", type=click.IntRange(1), metavar="N", help="Stop after this many programs, if that is sooner."
)
@click.option("--seed", type=click.IntRange(0), metavar="S", help="Repeat the hunt that printed this seed.")
@click.option(
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="npu-cts-hunt",
    show_default=True,
    metavar="DIR",
    help="The folder for the scripts and the reports.",
)
@click.option("--no-catalogue", is_flag=True, help="Take no problem for a known defect.")
@click.option("--fault", metavar="NAME", help="Put a seeded fault into torch_npu, to see whether the hunt finds it.")
@jobs_option
@stack_options
def hunt(
    seconds: float,
    programs: int | None,
    seed: int | None,
    output: Path,
    no_catalogue: bool,
    fault: str | None,
    jobs: int,
    chip: str,
    cann: str,
    driver: str,
    cards: int | None,
) -> None:
    """Generate programs for the installed torch_npu, and write a short script for each problem. No card is used.

    Exits with 1 if a problem is no known defect, and otherwise with 2 if the emulator had a gap or crashed.
    """
    from ..catalogue.faults import TORCH_NPU, fault_named
    from ..hunting.faults.patches import patch_for
    from ..hunting.scripts.bench import Bench
    from ..hunting.search.files import headline_of, write_files
    from ..hunting.search.hunt import Hunt
    from ..hunting.search.running import variables_to_unset

    if fault and fault_named(fault).runtime != TORCH_NPU:
        raise SetupError(f"the fault {fault} is for the reference, and a hunt runs torch_npu")
    _check_folder(output)
    seed, line = secrets.randbelow(1_000_000) if seed is None else seed, ProgressLine()
    machine = MachineConfig(chip=chip, cann=cann, driver=driver, cards=cards or 0)
    with contextlib.closing(Bench(machine, jobs, variables_to_unset())) as bench:
        stack = bench.stack()
        bench.fault = patch_for(fault_named(fault)) if fault else None

        def describe(problem: Problem) -> str:
            return f"{write_files(problem, stack, output)}: {_STANDINGS[problem.standing]}: {headline_of(problem)}"

        began = time.monotonic()
        search = Hunt(bench, stack, seed, seconds, lambda problem: line.say(describe(problem)), not no_catalogue)
        try:
            line.say(f"Hunting in {stack.name} with seed {seed}, emulated as a {chip} with CANN {cann}", err=False)
            search.run(programs, lambda: line.show(_progress(search, time.monotonic() - began)))
        except KeyboardInterrupt:
            line.say("Interrupted.")
        line.say(_progress(search, time.monotonic() - began), err=False)
    for problem in search.problems:
        click.echo(f"{describe(problem)} (in {counted(problem.programs, 'program')})")
    if search.unexamined:
        click.echo(
            f"There was no time to find the cause of {counted(search.unexamined, 'failure')}: give more --seconds."
        )
    counts = Counter(problem.standing for problem in search.problems)
    others = "".join(f", {counts[standing]} {standing}" for standing in ("ours", "unsteady") if counts[standing])
    click.secho(f"{counts['new']} new, {counts['known']} known{others}; seed {seed}; no hardware ran", bold=True)
    sys.exit(1 if counts["new"] else 2 if counts["ours"] else 0)


def _check_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(f"cannot write to the folder {folder}: {error.strerror}") from error


def _progress(search: Hunt, seconds: float) -> str:
    return (
        f"{seconds:.0f} s: {counted(search.programs, 'program')}, {len(search.kept)} kept; reached {len(search.lines)} "
        f"lines of Python and {len(search.places)} places in C++; {counted(len(search.problems), 'problem')}"
    )

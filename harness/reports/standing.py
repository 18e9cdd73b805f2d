"""How a case stands to its build's baseline, and how that is put to a reader. This module needs no pydantic."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from ..catalogue.expectations.defects import known_defects, releases_that_show
from ..support.text import counted

Standing = Literal[
    "new",
    "defect of another release",
    "stale",
    "inherited",
    "waived",
    "diagnostic",
    "fixed",
    "absent feature",
    "refuted assumption",
]
EXCUSES: tuple[Standing, ...] = ("inherited", "diagnostic", "absent feature")
"""The suite's own data accounts for these, so they do not stand in the way of "conformant"."""
Owner = Literal["runtime", "absent feature", "broken runner", "suite"]


def tally_of(new: int, fixed: int, inherited: int) -> str:
    """Sum up how a build differs from its baseline. `new` counts cases, and the others defects."""
    return f"{counted(new, 'new failure')}, {counted(fixed, 'defect')} fixed, {inherited} inherited"


def tally_of_probes(outcomes: Counter[str]) -> str:
    return f"{outcomes['agrees']} agree, {outcomes['differs']} differ, {outcomes['not run']} not run"


def fixed_defects(standings: Iterable[tuple[Standing | None, str | None]]) -> list[str]:
    """Given each case's standing and defect, return the defects that no case shows any longer."""
    standings = list(standings)
    gone = {defect for standing, defect in standings if standing == "fixed" and defect}
    return sorted(gone - {defect for standing, defect in standings if standing == "inherited"})


def label_of(standing: Standing | None, owner: Owner) -> str:
    """Return one word for whose a failure is."""
    if standing == "stale":
        return "stale"
    return "ours" if owner in ("suite", "broken runner") else "new"


def explanation_of(
    standing: Standing | None, owner: Owner, defect: str | None, baseline: str | None, assumption: str | None
) -> str:
    """Say in a sentence whether a failure is new or ours. An inherited one is no failure."""
    if standing == "stale":
        return "Stale: the case passed, so the entry that expects it to fail should go."
    if assumption:
        return f"Ours: the case rests on the assumption {assumption}, and a probe has shown that to be wrong here."
    if owner == "suite":
        return "Ours: this looks like a fault of npu-cts or of its emulator, and says nothing about the build."
    if owner == "broken runner":
        return "Ours: the run itself broke down, which says nothing about the build."
    if defect in known_defects():
        return (
            f"New: the baseline {baseline} does not have it. It fails like {defect} "
            f"({known_defects()[defect].reason}), a known defect of {', '.join(releases_that_show(defect))}."
        )
    lack = ", and the stack seems to lack something that the case needs" if owner == "absent feature" else ""
    if baseline is None:
        return f"New: no known defect explains it{lack}."
    return f"New: no known defect of the baseline {baseline} explains it{lack}."

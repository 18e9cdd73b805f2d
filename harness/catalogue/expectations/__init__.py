"""Cases that are expected to fail: for a known defect of a release, or by a user's file."""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from ...support.data import read_toml
from ..stack import Stack


@dataclass(frozen=True)
class Expectation:
    case: str
    """Relative to the suites. Without parameters it stands for all of them."""
    reason: str
    failure: str = ""
    """A regular expression that must be found in the failure's type and message."""
    releases: tuple[str, ...] = ()
    chips: tuple[str, ...] = ()
    """Beginnings of their names, such as 910B. With no releases or no chips, it holds for any."""
    without: str | None = None
    """It holds only where this feature is absent."""

    def holds_on(self, stack: Stack) -> bool:
        return (
            (not self.releases or (stack.torch_npu or "reference").casefold() in map(str.casefold, self.releases))
            and self.holds_on_chip(stack.chip)
            and self.without not in stack.features
        )

    def holds_on_chip(self, chip: str) -> bool:
        beginnings = tuple(each.casefold().removeprefix("ascend") for each in self.chips)
        return not beginnings or chip.casefold().removeprefix("ascend").startswith(beginnings)

    def names(self, case: str) -> bool:
        return self.case in (case, case.partition("[")[0])

    def explains(self, error: BaseException) -> bool:
        return re.search(self.failure, f"{type(error).__name__}: {error}") is not None


@functools.cache
def known_defects() -> dict[str, list[Expectation]]:
    """By name. docs/known-defects.md has the evidence for each."""
    return {
        name: [
            Expectation(
                case,
                f"{name}: {entry['reason']}",
                entry["failure"],
                chips=tuple(entry.get("chips", ())),
                without=entry.get("without"),
            )
            for case in entry["cases"]
        ]
        for name, entry in read_toml(Path(__file__).with_name("defects.toml")).items()
    }

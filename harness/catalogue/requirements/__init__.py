"""The catalogue of requirements that the cases name: one file for each area."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...support.data import read_toml

AREAS = ("graphs", "streams", "allocators", "field")


@dataclass(frozen=True)
class Requirement:
    area: str
    number: str
    """The area's initial and a serial number. Like the id, it never changes."""
    text: str
    source: str
    """Where upstream has this behaviour, under torch_npu/ unless it says otherwise."""
    level: Literal["must", "diagnostic"] = "must"
    """A diagnostic is log wording or id numbers: no ground for failing a build that is no known release."""


@functools.cache
def catalogue() -> dict[str, Requirement]:
    return {
        name: Requirement(area, **entry)
        for area in AREAS
        for name, entry in read_toml(Path(__file__).with_name(f"{area}.toml")).items()
    }

"""The catalogue of requirements that the cases name."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .stack import read_toml


@dataclass(frozen=True)
class Requirement:
    text: str
    source: str
    """Where upstream has this behaviour, under torch_npu/ unless it says otherwise."""
    level: Literal["must", "diagnostic"] = "must"
    """A diagnostic is log wording or id numbers: no ground for failing a release that is not pinned."""


@functools.cache
def catalogue() -> dict[str, Requirement]:
    entries = read_toml(Path(__file__).with_name("requirements.toml"))
    return {name: Requirement(**entry) for name, entry in entries.items()}

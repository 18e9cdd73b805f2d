"""What the device model found wrong with a program. Importable without torch."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """Kept whether or not a host ever heard of it."""

    kind: Literal["deadlock", "stall", "failure", "race"]
    text: str

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}"

"""What the suite says about one of its cases, whatever a run selects."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ListedCase:
    requirements: list[str]
    needs: list[str]
    """Features and allocator keys."""
    opt_in: bool
    is_probe: bool = False
    """A report has the probes apart from its cases."""

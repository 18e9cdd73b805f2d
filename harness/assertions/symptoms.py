"""Marking the check at which a known defect shows, so that it is recognised whatever the check's message says."""

import contextlib
from collections.abc import Iterator

_ATTRIBUTE = "npu_cts_symptom"


@contextlib.contextmanager
def symptom_of(defect: str, only_if: bool = True) -> Iterator[None]:
    """An assertion that fails in this block is the known defect, unless `only_if` shows it to be another fault."""
    __tracebackhide__ = True
    try:
        yield
    except AssertionError as error:
        # A subclass stands for a crash, a hang or a finding, and no check saw that.
        if type(error) is AssertionError and only_if:
            vars(error)[_ATTRIBUTE] = defect
        raise


def defect_shown_by(error: BaseException) -> str | None:
    return getattr(error, _ATTRIBUTE, None)

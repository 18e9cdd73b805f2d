"""The functions that a job's call is made of. They run in the worker, and are pickled by name."""

from collections.abc import Callable
from typing import Any

from ..targets.runtime import Runtime

_subjects: dict[int, Any] = {}
"""The object of each rank's open Remote."""


def create(npu: Runtime, factory: Callable[..., Any], *args: Any) -> None:
    _subjects[npu.rank] = factory(npu, *args)


def step(npu: Runtime, method: str, *args: Any) -> Any:
    return getattr(_subjects[npu.rank], method)(*args)


def forget(npu: Runtime) -> None:
    del _subjects[npu.rank]

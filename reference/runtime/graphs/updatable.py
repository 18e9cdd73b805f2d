"""A call of an operator that can be issued again with other keywords."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...device.tasks import Kernel


@dataclass
class UpdatableCall:
    operator: str
    declared_keys: tuple[str, ...]
    keywords: dict[str, Any]
    build: Callable[[Mapping[str, Any]], Kernel]


Interceptor = Callable[[UpdatableCall], None]

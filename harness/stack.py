"""The stack under test: its release, its features, and the defects that it is known to have."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from npu_cts.reference.runtime.alloc_conf import Dialect

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FEATURES = {
    "ascendc-backend": "the ascendc backend of torch.compile",
    "coll-stream-id": "get_coll_stream_id",
    "deferred-update": "the deferred update",
    "pinned-background-threads": "pinned_use_background_threads",
    "tree-logs": "the graph tree's log lines",
    "update-plan": "update plans in the graph tree",
}
"""What releases differ in, and how the summary names each."""

PROFILES = {"base": frozenset[str](), "full": frozenset(FEATURES)}
"""The features that a verdict requires."""

RELEASES = Path(__file__).with_name("releases")


def read_toml(path: Path) -> dict[str, Any]:
    return dict(tomllib.loads(path.read_text(encoding="utf-8")))


@dataclass(frozen=True)
class Expectation:
    """A known upstream defect. The case must fail, and in this way."""

    case: str
    """Relative to the suites, without parameters."""
    failure: str
    """A regular expression for the failure's message."""
    reason: str
    evidence: str


@dataclass(frozen=True)
class Stack:
    torch: str
    torch_npu: str | None
    """None on the reference."""
    cards: int
    features: frozenset[str]
    dialect: Dialect
    pinned: bool = False
    expectations: tuple[Expectation, ...] = ()

    @property
    def name(self) -> str:
        return f"torch_npu {self.torch_npu}" if self.torch_npu else "the reference runtime"

    @property
    def absent_features(self) -> list[str]:
        return sorted(FEATURES.keys() - self.features)

    def with_pinned_facts(self) -> "Stack":
        """For a release that we know, the data wins over the probe: a lost feature then fails its cases."""
        if self.torch_npu is None:
            return replace(self, pinned=True)
        path = RELEASES / f"{self.torch_npu}.toml"
        if not path.is_file():
            return self
        data = read_toml(path)
        return replace(
            self,
            features=frozenset(data["features"]),
            dialect=Dialect(data["dialect"]),
            pinned=True,
            expectations=tuple(Expectation(**each) for each in data.get("expectations", ())),
        )

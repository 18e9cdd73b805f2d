"""The stack under test: its release, its chip and its features."""

from dataclasses import dataclass, replace

from npu_cts.reference.runtime.alloc_conf import Dialect

from .releases import pinned_releases

FEATURES = {
    "ascendc-backend": "the ascendc backend of torch.compile",
    "coll-stream-id": "get_coll_stream_id",
    "default-device": "a default device in its CANN (8.3 has one)",
    "deferred-update": "the deferred update",
    "expandable-pinned": "expandable pinned memory (it needs CANN 8.5 and driver 25.5)",
    "graph-tree": "a graph tree that can record here (it needs Triton)",
    "pinned-background-threads": "pinned_use_background_threads",
    "tree-logs": "the graph tree's log lines",
    "update-plan": "update plans in the graph tree",
    "value-wait": "value waits in its CANN",
}
"""What stacks differ in, and how the summary names each."""
FEATURES_OF_THE_MACHINE = frozenset({"default-device", "expandable-pinned", "graph-tree", "value-wait"})
"""What is installed beside torch_npu can add these, so they are probed also for a pinned release."""

PROFILES = {"base": frozenset[str](), "full": frozenset(FEATURES)}
"""The features that a verdict requires."""


@dataclass(frozen=True)
class Stack:
    torch: str
    torch_npu: str | None
    """None on the reference."""
    cards: int
    features: frozenset[str]
    dialect: Dialect
    allocator_keys: frozenset[str]
    chip: str
    """As CANN names it, such as Ascend910B3."""
    padding: int
    """The bytes that the device's allocator adds to each request."""
    pinned: bool = False
    defects: tuple[str, ...] = ()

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
        release = pinned_releases().get(self.torch_npu)
        if release is None:
            return self
        return replace(
            self,
            features=release.features | (self.features & FEATURES_OF_THE_MACHINE),
            dialect=release.dialect,
            allocator_keys=release.allocator_keys,
            pinned=True,
            defects=release.defects,
        )

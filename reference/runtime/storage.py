"""The memory behind a device tensor."""

from __future__ import annotations

from dataclasses import dataclass

from .allocators.segments import Block
from .core import Core


@dataclass(eq=False)
class Storage:
    """Shared by a tensor and its views. Its block is freed when the last of them dies."""

    core: Core
    device: int
    address: int
    size: int
    block: Block | None = None
    lender: Storage | None = None
    stale_reason: str | None = None
    """Once set, every access raises it."""

    @classmethod
    def allocate(cls, core: Core, device: int, size: int) -> Storage:
        allocator = core.allocator(device)
        if size == 0:
            return cls(core, device, 0, 0)
        block = allocator.allocate(size)
        storage = cls(core, device, block.address, size, block)
        core.finalizers.when_dead(storage, lambda: allocator.free(block))
        return storage

    def lend(self) -> Storage:
        """The same memory with a life of its own, which can end, or go stale, while this one goes on."""
        return Storage(self.core, self.device, self.address, self.size, self.block, lender=self)

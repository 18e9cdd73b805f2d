"""The variables that torch_npu reads once."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    launch_blocking: bool
    queue_level: int
    streams_per_pool: int
    high_priority_collectives: bool
    separate_p2p_streams: bool

    @classmethod
    def from_environment(cls, environment: Mapping[str, str]) -> "Options":
        def number(name: str, default: int) -> int:
            """Only a leading integer counts, so `true` is 0."""
            if name not in environment:
                return default
            match = re.match(r"\s*[+-]?[0-9]+", environment[name])
            return int(match[0]) if match else 0

        blocking = number("ASCEND_LAUNCH_BLOCKING", 0) != 0
        queue_level = 0 if blocking else number("TASK_QUEUE_ENABLE", 1)
        if queue_level not in (0, 1, 2):
            raise RuntimeError("TASK_QUEUE_ENABLE should be 0, 1 or 2")
        if (streams := number("STREAMS_PER_DEVICE", 32)) not in (8, 32):
            warnings.warn("STREAMS_PER_DEVICE is 8 or 32, so 32 is used", stacklevel=2)
            streams = 32
        if (p2p_buffer_mb := number("P2P_HCCL_BUFFSIZE", 20)) < 0:
            raise RuntimeError("P2P_HCCL_BUFFSIZE cannot be negative")
        # This one is PyTorch's kind of switch, and takes words.
        high = environment.get("TORCH_HCCL_HIGH_PRIORITY", "").lower() in ("1", "y", "yes", "t", "true")
        return cls(blocking, queue_level, streams, high, p2p_buffer_mb != 0)

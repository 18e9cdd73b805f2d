"""The knobs of the device model. Importable without torch."""

from dataclasses import dataclass

NAMED_SCHEDULES = ("awaited-first", "others-first", "at-once")


@dataclass(frozen=True)
class MachineConfig:
    cards: int = 8
    card_bytes: int = 64 << 30
    schedule: str | int = "awaited-first"
    """One of NAMED_SCHEDULES, or the seed of a random legal order."""
    queue_depth: int = 2048
    """Launching on a stream that holds this many tasks blocks the host."""
    stall_seconds: float = 10.0
    """How long the host waits for a flag that no queued task sets."""
    peer_seconds: float = 120.0
    """How long it waits for a live rank to join a communicator or a collective."""

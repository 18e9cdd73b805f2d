"""The knobs of the device model. Importable without torch."""

from dataclasses import dataclass

ADDRESS_SPACE = 4 << 40
"""The room for plain allocations, with which a machine's memory begins."""
WHOLE_SPACE = ADDRESS_SPACE + (44 << 40)
"""The size of the sparse file that holds all of a machine's memory. The rest of it is for reservations: an expandable
segment reserves more than a whole card, and each stream of each card can have two."""
NAMED_SCHEDULES = ("awaited-first", "others-first", "at-once")
CHIPS = {"910B": "Ascend910B3", "950": "Ascend950"}
"""And the name that CANN gives each."""
CANN_VERSIONS = WITHOUT_VALUE_WAITS, _, _WITHOUT_PADDING = ("8.1.RC1", "8.5.0", "9.1.0")


def parse_schedule(text: str) -> str | int:
    if text in NAMED_SCHEDULES:
        return text
    if text.isascii() and text.isdigit():
        return int(text)
    raise ValueError(f"{text!r} is neither a seed nor one of {', '.join(NAMED_SCHEDULES)}")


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
    perturbed: bool = False
    """Whether each rounded result is off by one unit in the last place."""
    checked: bool = False
    """Whether it looks for races, and keeps a timeline."""
    timeline_tasks: int = 10_000
    """How many of the last tasks the timeline keeps."""
    streams_per_card: int = 2048
    chip: str = "910B"
    cann: str = "8.5.0"
    plugins: tuple[str, ...] = ()
    """The modules that declare a user's own operators."""

    @property
    def padding(self) -> int:
        """What a kernel may touch past the end of a tensor, and so what an allocator must add."""
        return 0 if (self.chip, self.cann) == ("950", _WITHOUT_PADDING) else 32

    @property
    def has_value_waits(self) -> bool:
        return self.cann != WITHOUT_VALUE_WAITS

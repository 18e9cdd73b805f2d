"""Which of the runnable tasks goes next. No one order shows every fault, so there are several."""

import random
from collections.abc import Iterator

from .tasks import Stream


class Schedule:
    """Chooses among the streams that can run. Unless a kind of schedule says otherwise, it is as lazy as it may be."""

    lets_cards_overlap = False
    """Whether large kernels that different hosts wait for may run at once, which gives up having one order."""
    stays_on_a_stream = False
    """Whether it would go on with a stream until that reaches a point, so that it need not be asked for each kernel."""

    def runs_after_launch(self, runnable: Iterator[Stream]) -> Stream | None:
        """Asked after each launch, again and again until it gives None."""
        return None

    def runs_during_wait(self, needed: Iterator[Stream], others: Iterator[Stream]) -> Stream | None:
        """`needed` starts nearest to the awaited stream. `others` is every other runnable stream."""
        return next(needed, None)


class AwaitedFirst(Schedule):
    """Nothing runs until the host waits, and then only what that wait needs."""

    lets_cards_overlap = stays_on_a_stream = True


class OthersFirst(Schedule):
    """Every other stream runs as far ahead of the awaited one as it may."""

    def runs_during_wait(self, needed: Iterator[Stream], others: Iterator[Stream]) -> Stream | None:
        return next(others, None) or next(reversed(list(needed)), None)


class AtOnce(Schedule):
    """A device that is infinitely faster than its host."""

    def runs_after_launch(self, runnable: Iterator[Stream]) -> Stream | None:
        return next(runnable, None)


class Seeded(Schedule):
    _CHANCE_TO_RUN_EARLY = 0.3

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def runs_after_launch(self, runnable: Iterator[Stream]) -> Stream | None:
        return self._any(list(runnable)) if self._random.random() < self._CHANCE_TO_RUN_EARLY else None

    def runs_during_wait(self, needed: Iterator[Stream], others: Iterator[Stream]) -> Stream | None:
        return self._any([*needed, *others])

    def _any(self, streams: list[Stream]) -> Stream | None:
        return self._random.choice(streams) if streams else None


def schedule_for(choice: str | int) -> Schedule:
    if isinstance(choice, int):
        return Seeded(choice)
    return {"awaited-first": AwaitedFirst, "others-first": OthersFirst, "at-once": AtOnce}[choice]()

"""Counters, under the names that memory_stats() gives them."""

from collections import Counter
from collections.abc import Iterable


class Statistics:
    def __init__(self, names: Iterable[str]) -> None:
        parts = ("current", "peak", "allocated", "freed")
        self.values = Counter({f"{name}.{part}": 0 for name in names for part in parts})

    def change(self, name: str, amount: int) -> None:
        values = self.values
        values[f"{name}.current"] += amount
        values[f"{name}.peak"] = max(values[f"{name}.peak"], values[f"{name}.current"])
        values[f"{name}.{'allocated' if amount > 0 else 'freed'}"] += abs(amount)

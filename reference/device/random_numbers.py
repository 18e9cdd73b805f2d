"""Random operators. The same seed and offset give the same numbers, though not a card's.

In a graph the two come from device memory, and `ahead` is what earlier operators of that graph have used.
"""

import torch

Counter = int | torch.Tensor


def normal(self: torch.Tensor, mean: float, std: float, seed: Counter, offset: Counter, ahead: int = 0) -> torch.Tensor:
    return torch.empty(self.shape).normal_(mean, std, generator=_generator(seed, offset + ahead))


def uniform(
    self: torch.Tensor, low: float, high: float, seed: Counter, offset: Counter, ahead: int = 0
) -> torch.Tensor:
    return torch.empty_like(self).uniform_(low, high, generator=_generator(seed, offset + ahead))


def _generator(seed: Counter, offset: Counter) -> torch.Generator:
    return torch.Generator().manual_seed(hash((int(seed), int(offset))))

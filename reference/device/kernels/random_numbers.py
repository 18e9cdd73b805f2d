"""Random operators. The same seed and offset give the same numbers, though not a card's.

In a graph the two come from device memory, and `ahead` is what earlier operators of that graph have used.
"""

import numpy
import torch

Counter = int | torch.Tensor


def normal(self: torch.Tensor, mean: float, std: float, seed: Counter, offset: Counter, ahead: int = 0) -> torch.Tensor:
    return torch.empty(self.shape).normal_(mean, std, generator=_generator(seed, offset + ahead))


def uniform(
    self: torch.Tensor, low: float, high: float, seed: Counter, offset: Counter, ahead: int = 0
) -> torch.Tensor:
    return torch.empty_like(self).uniform_(low, high, generator=_generator(seed, offset + ahead))


def random(self: torch.Tensor, low: int, high: int, seed: Counter, offset: Counter) -> torch.Tensor:
    return torch.randint(low, high, self.shape, generator=_generator(seed, offset))


def bernoulli(self: torch.Tensor, chance: float | torch.Tensor, seed: Counter, offset: Counter) -> torch.Tensor:
    return torch.rand(self.shape, generator=_generator(seed, offset)) < chance


def multinomial(self: torch.Tensor, count: int, replacement: bool, seed: Counter, offset: Counter) -> torch.Tensor:
    return torch.multinomial(self.float(), count, replacement, generator=_generator(seed, offset))


def randperm(count: int, seed: Counter, offset: Counter) -> torch.Tensor:
    return torch.randperm(count, generator=_generator(seed, offset))


def dropout_mask(chance: float, seed: Counter, offset: Counter, ahead: int = 0, *, like: torch.Tensor) -> torch.Tensor:
    """A bit for each element, set if it is kept."""
    kept = torch.rand(like.numel() * 8, generator=_generator(seed, offset + ahead)) >= chance
    return torch.from_numpy(numpy.packbits(kept.numpy()))


def apply_dropout_mask(self: torch.Tensor, mask: torch.Tensor, chance: float) -> torch.Tensor:
    kept = torch.from_numpy(numpy.unpackbits(mask.numpy(), count=self.numel())).view(self.shape)
    return self * kept / (1 - chance) if chance < 1 else torch.zeros_like(self)


def _generator(seed: Counter, offset: Counter) -> torch.Generator:
    return torch.Generator().manual_seed(hash((int(seed), int(offset))))

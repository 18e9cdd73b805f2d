"""A card does not round as the CPU does. Perturbing results shows which cases would mind."""

import torch

_EXACT_FUNCTIONS = frozenset("abs cat clone copies copy fill max neg ones_like stack to_copy zero zeros_like".split())
"""These only move or pick values, and random operators give the same bits for the same seed."""


def rounds(function_name: str) -> bool:
    return function_name.partition(".")[0].strip("_") not in {*_EXACT_FUNCTIONS, "normal", "uniform"}


class Rounding:
    def __init__(self, perturbed: bool) -> None:
        self._random = torch.Generator().manual_seed(0) if perturbed else None

    def __call__(self, result: torch.Tensor) -> torch.Tensor:
        """If perturbed, each finite element moves one unit in the last place, and another way each time."""
        if self._random is None or not result.is_floating_point():
            return result
        upwards = torch.rand(result.shape, generator=self._random) < 0.5
        moved = torch.nextafter(result, torch.where(upwards, torch.inf, -torch.inf).to(result.dtype))
        return torch.where(result.isfinite() & moved.isfinite(), moved, result)

"""A card does not round as the CPU does. Perturbing results shows which cases would mind."""

import functools

import torch

_EXACT_FUNCTIONS = frozenset(
    """
    abs amax amin arange bernoulli cat ceil clamp clamp_max clamp_min clone copies copy embedding eye fill flip floor
    gather index index_copy index_put index_select masked_fill masked_select max maximum min minimum neg normal ones
    ones_like random randperm relu repeat roll round scatter sign slice_scatter sort stack to_copy topk tril triu
    trunc uniform where zero zeros zeros_like
    """.split()
)
"""These only move or pick values, and random operators give the same bits for the same seed."""


@functools.cache
def rounds(function_name: str) -> bool:
    return function_name.partition(".")[0].strip("_") not in _EXACT_FUNCTIONS


class Rounding:
    def __init__(self, perturbed: bool) -> None:
        self._random = torch.Generator().manual_seed(0) if perturbed else None

    def __call__(self, result: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """If perturbed, each finite element moves one unit in the last place, and another way each time."""
        if self._random is None or not dtype.is_floating_point:
            return result
        result = result.to(dtype)
        upwards = torch.rand(result.shape, generator=self._random) < 0.5
        moved = torch.nextafter(result, torch.where(upwards, torch.inf, -torch.inf).to(result.dtype))
        return torch.where(result.isfinite() & moved.isfinite(), moved, result)

"""A card does not round as the CPU does. Perturbing results shows which cases would mind."""

import functools

import torch

_EXACT_FUNCTIONS = frozenset(
    """
    abs amax amin aminmax arange bernoulli cat ceil channel_shuffle clamp clamp_max clamp_min clone constant_pad_nd
    copies copy cummax cummin embedding exponential eye fill fill_diagonal flip floor gather index index_copy
    index_fill index_put index_select kthvalue masked_fill masked_scatter masked_select max maximum median min minimum
    nanmedian neg normal normal_around one_hot ones ones_like permute put random random_of_type randperm relu repeat
    repeat_interleave roll round scatter sgn sign slice_scatter sort split_with_sizes_copy stack take
    to_copy top_k_top_p topk tril triu trunc uniform where zero zeros zeros_like
    """.split()
)
"""These only move or pick values, and random operators give the same bits for the same seed."""


@functools.cache
def rounds(function_name: str) -> bool:
    return function_name.partition(".")[0].strip("_") not in _EXACT_FUNCTIONS


class Rounding:
    def __init__(self, perturbed: bool) -> None:
        self.is_perturbed = perturbed
        self._random = torch.Generator().manual_seed(0) if perturbed else None

    def fork(self) -> "Rounding":
        """Return one that will round just as this one would, and leaves this one as it is."""
        if self._random is None:
            return self
        forked = Rounding(perturbed=True)
        assert forked._random
        forked._random.set_state(self._random.get_state())
        return forked

    def __call__(self, result: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """If perturbed, each finite element moves one unit in the last place, and another way each time.

        Zeros stay, since rounding does not make them: they come of padding, masks and products with zero.
        """
        if self._random is None or not dtype.is_floating_point or dtype.itemsize == 1:
            return result
        result = result.to(dtype)
        upwards = torch.rand(result.shape, generator=self._random) < 0.5
        moved = torch.nextafter(result, torch.where(upwards, torch.inf, -torch.inf).to(result.dtype))
        return torch.where(result.isfinite() & (result != 0) & moved.isfinite(), moved, result)

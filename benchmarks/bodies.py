"""The bodies that every contender runs. This imports nothing else, so none is charged for the harness."""

from collections.abc import Callable
from typing import Any


def add_one(npu: object = None) -> None:
    import torch
    import torch_npu  # noqa: F401

    assert (torch.ones(4).to("npu") + 1).cpu().tolist() == [2.0] * 4


def sum_over_two_ranks(rank: int, all_reduce: Callable[[Any], object]) -> None:
    import torch

    tensor = torch.full((4,), rank + 1.0).to(f"npu:{rank}")
    all_reduce(tensor)
    assert tensor.cpu().tolist() == [3.0] * 4


def sum_in_a_new_group(npu: Any) -> None:
    sum_over_two_ranks(npu.rank, npu.new_group().all_reduce)

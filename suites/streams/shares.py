"""What each rank gives to a collective. Integers, so that the sum is exact in any order."""

from npu_cts.fixtures import EXACT, assert_close, torch

MOST_RANKS = 16


def every_card(runner):
    """Return as many ranks as the run has cards. With one card that is still two, so that the case is skipped."""
    return min(max(runner.cards, 2), MOST_RANKS)


def share_of(rank, scale=1):
    return torch.arange(1, 9, dtype=torch.int32) * 2**rank * scale


def total(npu, scale=1, ranks=None):
    return sum(share_of(rank, scale) for rank in ranks or range(npu.world_size))


def check_all_reduce(npu, group, scale=1, ranks=None):
    tensor = npu.to_device(share_of(npu.rank, scale))
    group.all_reduce(tensor)
    assert_close(tensor, total(npu, scale, ranks), EXACT, "the sum over ranks")


def transfer(npu, group, sender):
    """Between two ranks."""
    tensor = npu.to_device(share_of(npu.rank))
    (group.send if npu.rank == sender else group.recv)(tensor, 1 - npu.rank)
    assert_close(tensor, share_of(sender), EXACT, "what was sent")


def draws_by(npu, action):
    """How many streams `action` takes from the normal pool."""
    order = [npu.Stream().stream_id for _ in range(32)]
    action()
    return order.index(npu.Stream().stream_id)

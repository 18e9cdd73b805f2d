"""What each dialect does with a setting: a pair, for the legacy dialect and for the c10 ones."""

import pytest

from npu_cts.fixtures import EXACT, assert_close, torch

OK = None
ACCEPTED = OK, OK


def by_torch_npu(fragment):
    """Refused by torch_npu's own code in every dialect."""
    return (RuntimeError, fragment), (RuntimeError, fragment)


def by_pytorch(legacy_fragment, c10_fragment=None):
    """Refused, in the c10 dialects, by PyTorch's code."""
    return (RuntimeError, legacy_fragment), (ValueError, c10_fragment or legacy_fragment)


UNKNOWN_KEY = by_pytorch("Unrecognized CachingAllocator option", "Unrecognized key")
BAD_BOOLEAN = by_pytorch("single True/False", "'True' or 'False'")
BAD_SEGMENT_SIZE = by_torch_npu("[20, 512]")
CONFLICT = by_torch_npu("cannot be enabled with")


def in_dialect(stack, answers):
    legacy, c10 = answers
    return legacy if stack.dialect.value == "legacy" else c10


def check_answer(answer, action):
    if answer is OK:
        action()
        return
    kind, fragment = answer
    with pytest.raises(kind) as refusal:
        action()
    assert fragment in str(refusal.value)


def start_the_device(npu, answer):
    data = torch.arange(1000)
    check_answer(answer, lambda: assert_close(npu.to_device(data) + 1, data + 1, EXACT))

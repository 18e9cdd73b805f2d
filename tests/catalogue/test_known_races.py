"""The excuse for capture-races-on-seed covers the generator's own bytes, on the releases that have that defect."""

import pytest

from npu_cts.harness.catalogue.baselines import baseline_for
from npu_cts.harness.catalogue.stack import Stack
from npu_cts.harness.workers.policy import Policy
from npu_cts.reference.device.findings import Finding, Origin, RacingAccess
from npu_cts.reference.runtime.alloc_conf import Dialect


def access(call=None, captured=False, writes=True):
    captured_at = Origin("mine.py:1") if captured else None
    return RacingAccess("aclnnInplaceFillScalar", "a stream", Origin("mine.py:2", call), captured_at, 0x1000, 8, writes)


def excuses(version, *accesses):
    stack = Stack("2", version, 8, frozenset(), Dialect.C10, frozenset(), "Ascend910B3", 32)
    return not Policy.for_our_bodies(stack.held_to(baseline_for(version))).fails_on(Finding("race", "", accesses))


@pytest.mark.parametrize(
    ("first", "second", "is_excused"),
    [
        (access("capture_begin"), access("replay"), True),
        (access("capture_begin"), access("replay", captured=True, writes=False), True),
        (access("replay"), access("replay"), True),
        (access(), access(), False),
        (access(), access("replay", captured=True, writes=False), False),
        (access("capture_begin"), access(), False),
        (access("replay", captured=True), access("replay", captured=True), False),
    ],
)
def test_only_a_race_between_the_graphs_own_accesses_is_excused(first, second, is_excused):
    assert excuses("2.10.0.post7+mine", first, second) == is_excused
    assert not excuses("2.13.0", first, second)

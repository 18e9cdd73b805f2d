"""The race of the known defect capture-races-on-seed, which nearly every capture meets on a release that has it."""

from npu_cts.reference.device.findings import Finding, RacingAccess

DEFECT = "capture-races-on-seed"


def is_on_generator_state(race: Finding) -> bool:
    """Tell whether the race is over the seed or the offset that `capture_begin` writes for the random generator.

    `capture_begin` and `replay` write nothing else themselves, so a write that one of them issued marks those bytes.
    """
    by_capture = [each for each in race.accesses if _is_written_by("capture_begin", each)]
    by_replay = [each for each in race.accesses if _is_written_by("replay", each) or _is_read_in_replay(each)]
    return bool(by_capture) and len(by_capture) + len(by_replay) == 2


def _is_written_by(call: str, access: RacingAccess) -> bool:
    issuer = access.issued_at.call if access.issued_at else None
    return access.writes and access.captured_at is None and issuer == call


def _is_read_in_replay(access: RacingAccess) -> bool:
    return access.captured_at is not None and not access.writes

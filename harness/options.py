"""Values that both pytest's flags and the command's take."""

from npu_cts.reference.device.config import NAMED_SCHEDULES


def parse_schedule(text: str) -> str | int:
    if text in NAMED_SCHEDULES:
        return text
    if text.isascii() and text.isdigit():
        return int(text)
    raise ValueError(f"{text!r} is neither a seed nor one of {', '.join(NAMED_SCHEDULES)}")

"""Text from outside, made safe to show."""

import re

# Control characters but for tab and newline, marks that reorder a line, and what UTF-8 or XML cannot hold.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufeff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def not_text(error: UnicodeDecodeError) -> str:
    """Say where a file stops being text, and what to do about it."""
    line = error.object.count(b"\n", 0, error.start) + 1
    return f"it is not UTF-8 (cannot decode byte {error.object[error.start]:#04x} on line {line}): save it as UTF-8"

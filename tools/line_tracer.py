"""Which lines of the reference runtime a case runs. tools/mutants.py appends a call of `start` to a module."""

import os
import sys
import threading
from types import FrameType
from typing import Any


def start(folder: str, log: str) -> None:
    """Log each line when it first runs, as a worker may be killed at any time."""
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    seen: set[tuple[str, int]] = set()

    def trace(frame: FrameType, event: str, argument: Any) -> Any:
        file = frame.f_code.co_filename
        if not file.startswith(folder):
            return None
        if (file, frame.f_lineno) not in seen:
            seen.add((file, frame.f_lineno))
            os.write(descriptor, f"{file[len(folder) + 1 :]}:{frame.f_lineno}\n".encode())
        return trace

    threading.settrace(trace)
    sys.settrace(trace)

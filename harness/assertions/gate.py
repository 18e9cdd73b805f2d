"""Holding a stream, so that a case controls the order of work without sleeping."""

import contextlib
import os
import re
from collections.abc import Iterator

from ..targets.runtime import Runtime, Stream

NOT_BLOCKING = {"ASCEND_LAUNCH_BLOCKING": None}
"""The `env` of a case that uses a gate, so that it also runs where the variable is set."""


class GateError(Exception):
    """The gate did not hold, so the case has shown nothing."""


@contextlib.contextmanager
def gate(npu: Runtime, stream: Stream | None = None) -> Iterator[None]:
    """Nothing issued on `stream`, by default the current one, runs until the block ends."""
    if re.match(r"\s*[+-]?0*[1-9]", os.environ.get("ASCEND_LAUNCH_BLOCKING", "")):
        raise GateError("under ASCEND_LAUNCH_BLOCKING the first operator behind a gate would wait for ever")
    if not npu.has_value_waits():
        raise GateError("this CANN lacks aclrtValueWait, so no gate can hold")
    held = stream or npu.current_stream()
    # Pools wrap round. Few others draw from the high one, and two draws in a row are never the same stream.
    opener = npu.Stream(priority=-1)
    if opener == held:
        opener = npu.Stream(priority=-1)
    latch = npu.ExternalEvent()
    latch.wait(held)
    try:
        yield
        if held.query():
            raise GateError("the stream ran past its gate")
    finally:
        latch.record(opener)

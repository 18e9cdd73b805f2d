"""A first reading of a failure: how it ended, whose it is, and its error code."""

import re

from hypothesis.errors import Flaky, HypothesisException

from npu_cts.reference.device.errors import Code

from ..assertions.gate import GateError
from ..reports.schema import Outcome, Owner
from ..support.errors import OuterTimeout, RankFailure, SetupError

_ERROR_CODE = re.compile(r"(?:error code(?: is|[:=])?|ErrCode=|ret(?: =|:)) ?([0-9]+)|\b(ERR[0-9]{5}|E[A-Z][0-9]{4})\b")
_NO_OPERATOR = re.compile(r"aclnn\w+GetWorkspaceSize not (found|in)")
_LOST = "was lost with the process that forked it"
_CRASH = re.compile(rf"(?:rank|ranks [0-9]+ to) [0-9]+ (?:was killed by|exited with status|{_LOST})")
_HANG = re.compile(r"rank [0-9]+ hung|to [0-9]+ hung|the device model found a (?:deadlock|stall)|^Timeout")


def message_of(error: BaseException) -> str:
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def outcome_of(error: BaseException | None) -> Outcome:
    if error is None:
        return "failed"
    if isinstance(error, RankFailure) and _CRASH.search(str(error)):
        return "crashed"
    return "hung" if isinstance(error, OuterTimeout) or _HANG.search(message_of(error)) else "failed"


def owner_of(error: BaseException | None) -> Owner:
    """`error` is None for a case that passed against an expectation."""
    if error is None or (isinstance(error, HypothesisException) and not isinstance(error, Flaky)):
        return "suite"
    message = message_of(error)
    on_a_rank = "raised on rank" in message
    if isinstance(error, SetupError) or _LOST in message or "while waiting for cards" in message:
        return "broken runner"
    if isinstance(error, OSError | MemoryError) and not on_a_rank:
        return "broken runner"
    if isinstance(error, GateError) or (isinstance(error, AttributeError | ImportError) and "torch" in str(error)):
        return "absent feature"
    if isinstance(error, RuntimeError) and _NO_OPERATOR.search(str(error)):
        return "absent feature"
    is_not_modelled = isinstance(error, RuntimeError) and error_code_in(str(error)) == str(Code.NOT_MODELLED.value)
    if isinstance(error, NameError | SyntaxError) or is_not_modelled:
        return "suite"
    # In pytest's own process only a failed check speaks of the runtime.
    is_a_finding = isinstance(error, AssertionError | Flaky) or not isinstance(error, Exception)
    return "runtime" if on_a_rank or is_a_finding else "suite"


def error_code_in(text: str) -> str | None:
    return next((found[1] or found[2] for found in _ERROR_CODE.finditer(text) if found[1] != "0"), None)

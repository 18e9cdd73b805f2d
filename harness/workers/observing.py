"""Running a probe, and setting what it saw beside what the model does."""

import pytest

from ..assertions.gate import NOT_BLOCKING
from ..catalogue.stack import Stack
from ..probes import PROBES
from ..reports.privacy import scrubbed
from ..reports.schema import Observation
from ..support.errors import SetupError
from ..targets.runtime import Runtime
from .runner import Runner

_SEEN_CHARACTERS = 300


def _run(npu: Runtime, assumption: str) -> str | None:
    return PROBES[assumption].run(npu)


def observe(assumption: str, fresh: Runner, stack: Stack) -> Observation:
    """A probe that raises, crashes or hangs has seen something that the model does not do."""
    probe = PROBES[assumption]
    expected = probe.expected(stack.platform)

    def not_run(reason: str) -> Observation:
        return Observation(id=assumption, outcome="not run", model=expected, seen=reason)

    if absent := stack.lacking(probe.needs):
        return not_run(stack.describe_lack(absent))
    if expected is None:
        return not_run("the model assumes nothing of this stack")
    try:
        seen = str(fresh(_run, assumption, ranks=probe.ranks, cards=probe.cards, env=NOT_BLOCKING)[0].value)
    except pytest.skip.Exception as skip:
        return not_run(str(skip))
    except SetupError as error:
        return not_run(scrubbed(str(error)))
    except Exception as error:
        seen = scrubbed(f"{type(error).__name__}: {error}").partition("\n")[0][:_SEEN_CHARACTERS]
    return Observation(id=assumption, outcome="agrees" if seen == expected else "differs", model=expected, seen=seen)

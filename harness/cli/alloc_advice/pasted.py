"""A line copied from a shell script or a Dockerfile."""

import re
import shlex
from typing import NamedTuple

from npu_cts.reference.runtime.alloc_conf import NPU_VARIABLE, SHARED_VARIABLE, Dialect

from ...catalogue.releases import Release
from ...support.errors import SetupError

MAX_CHARACTERS = 4096
_ASSIGNMENT = re.compile(r"[\s\ufeff]*(?:\$ +)?(?:(?:export|ENV|env) +)?([A-Z][A-Z0-9_]*_CONF\w*)=(.*)", re.DOTALL)


class Pasted(NamedTuple):
    value: str
    warnings: list[str]


def value_in(line: str, release: Release) -> Pasted:
    """An assignment loses its quotes, as in a shell. A bare value is taken as it is."""
    if len(line) > MAX_CHARACTERS:
        raise SetupError(f"the setting has {len(line)} characters, and the limit is {MAX_CHARACTERS}")
    if not (assignment := _ASSIGNMENT.fullmatch(line)):
        return Pasted(line, [])
    name, words = assignment[1], shlex.shlex(f"={assignment[2]}", posix=True, punctuation_chars=";&")
    words.whitespace_split = True
    try:
        value, *rest = words
    except ValueError as error:
        raise SetupError(f"a shell could not read that line: {str(error).lower()}") from error
    warnings = []
    if any(re.match(r",|[a-z_0-9]+:", word) for word in rest):
        warnings.append(f"the shell ends the value before {' '.join(rest)!r}: put it in quotes")
    if name == "PYTORCH_CUDA_ALLOC_CONF" and "cuda-variable-applies" in release.defects:
        warnings.append(f"{name} reaches the NPU only in part, by a known defect: this is read as {NPU_VARIABLE}")
    elif name != NPU_VARIABLE and (name != SHARED_VARIABLE or release.dialect is Dialect.LEGACY):
        warnings.append(f"this release does not read {name}, so the line has no effect: name it {NPU_VARIABLE}")
    return Pasted(value[1:], warnings)

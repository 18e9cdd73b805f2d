"""Which npu-cts this is."""

import functools
import hashlib
import os
from pathlib import Path

import npu_cts

_SUFFIXES = (".py", ".toml", ".c", ".ini", ".html")


@functools.cache
def content_hash() -> str:
    """Of the cases, and all that decides their results. It is the same in a checkout and when installed."""
    package, digest = Path(npu_cts.__file__).parent, hashlib.sha256()
    paths = [Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names]
    for path in sorted(each for each in paths if each.suffix in _SUFFIXES):
        digest.update(path.relative_to(package).as_posix().encode() + b"\0")
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return f"sha256:{digest.hexdigest()}"

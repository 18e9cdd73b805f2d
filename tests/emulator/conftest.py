import linecache
import sys

import pytest


@pytest.fixture(scope="session")
def emulate():
    def run(project, source, *options, **keywords):
        project.write("program.py", source)
        return project.run("npu-cts", "emulate", *options, "--", sys.executable, "program.py", **keywords)

    return run


@pytest.fixture(scope="session")
def mark_at():
    """Give the comment that ends the line of an origin, by which a test says which line it expects."""

    def read(origin):
        if origin is None:
            return None
        path, _, number = origin.line.rpartition(":")
        return linecache.getline(path, int(number)).partition("  # ")[2].strip()

    return read

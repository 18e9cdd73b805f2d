import sys

import pytest


@pytest.fixture(scope="session")
def emulate():
    def run(project, source, *options, **keywords):
        project.write("program.py", source)
        return project.run("npu-cts", "emulate", *options, "--", sys.executable, "program.py", **keywords)

    return run

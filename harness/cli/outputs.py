"""Files that a command writes when it is done."""

import os
from pathlib import Path

from ..support.errors import SetupError


def check_output_file(path: Path, what: str, start: str) -> None:
    """Before the work. A forgotten file name must not cost the script that comes next on the command line."""
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"the {what} cannot be written to {path}")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(start)) not in (b"", start.encode()):
                raise SetupError(f"{path} is not a {what}, and would be overwritten")

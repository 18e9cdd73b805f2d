"""A report's folder: reading it, and writing it so that no reader or kill meets half a file."""

import contextlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from ..support.errors import SetupError
from ..support.text import not_text, one_line
from .junit import as_junit
from .migrating import from_format_1
from .page import as_page
from .schema import FORMAT, Report

DATA = "report.json"
VIEWS: dict[str, Callable[[Report], str]] = {"report.html": as_page, "junit.xml": as_junit}
MAX_BYTES = 64 << 20
_OUR_MARK = re.compile(rb'<meta name="generator" content="npu-cts">|<testsuites name="npu-cts"')


def data_file(path: Path) -> Path:
    return path / DATA if path.is_dir() else path


def read_report(path: Path) -> Report:
    """Read a report from its folder or its JSON, or raise SetupError with the cause."""
    try:
        if not data_file(path).is_file():
            raise ValueError(f"it has no {DATA}" if path.is_dir() else "there is no such file or folder")
        if data_file(path).stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES} bytes")
        document = json.loads(data_file(path).read_bytes())
        version = document.get("format") if isinstance(document, dict) else None
        if type(version) is not int:
            raise ValueError("it is not a report of npu-cts")
        if version == 1:
            document = from_format_1(document)
        elif version != FORMAT:
            raise ValueError(f"it has format {version}, and this npu-cts reads formats up to {FORMAT}")
        return Report.model_validate(document, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"at {'.'.join(map(str, first['loc']))}: {first['msg']}"
    except json.JSONDecodeError as error:
        cause = f"it is cut off, or is not JSON: {error}"
    except UnicodeDecodeError as error:
        cause = not_text(error)
    except (OSError, ValueError, RecursionError) as error:
        cause = str(error)
    raise SetupError(one_line(f"cannot read the report {path}: {cause}"))


def claim(folder: Path) -> None:
    """Make the folder ready for a report. Raise SetupError if that would overwrite anything but an earlier one."""
    try:
        for name in (DATA, *VIEWS):
            if os.path.lexists(folder / name):
                _check_is_ours(folder / name)
        folder.mkdir(parents=True, exist_ok=True)
    except (SetupError, OSError) as error:
        raise SetupError(f"will not write a report to {folder}: {error}") from error


def withdraw(folder: Path) -> None:
    """Remove an earlier report, so that it cannot be taken for that of a run which then fails to start."""
    for name in (DATA, *VIEWS):
        # `claim` complains of whatever is left.
        with contextlib.suppress(SetupError, OSError):
            _check_is_ours(folder / name)
            (folder / name).unlink()


def _check_is_ours(path: Path) -> None:
    if path.name == DATA:
        read_report(path.parent)
        return
    with path.open("rb") as file:
        if not _OUR_MARK.search(file.read(1024)):
            raise SetupError(f"its {path.name} is not from npu-cts")


def write_report(report: Report, folder: Path, views: bool = True) -> None:
    _replace(folder / DATA, report.model_dump_json(indent=1) + "\n")
    for name, render in VIEWS.items() if views else ():
        _replace(folder / name, render(report))


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    except OSError as error:
        # A write that fails for want of space does not say where.
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        draft.unlink(missing_ok=True)

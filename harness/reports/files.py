"""A report's folder: reading it, and writing it so that no reader or kill meets half a file."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from ..support.errors import SetupError
from ..support.text import one_line
from .junit import as_junit
from .page import as_page
from .schema import FORMAT, Report

DATA = "report.json"
VIEWS: dict[str, Callable[[Report], str]] = {"report.html": as_page, "junit.xml": as_junit}
MAX_BYTES = 64 << 20
_OUR_MARK = re.compile(rb'<meta name="generator" content="npu-cts">|<testsuites name="npu-cts"')


def data_file(path: Path) -> Path:
    return path / DATA if path.is_dir() else path


def read_report(path: Path) -> Report:
    """From its folder or its JSON. Raises SetupError with the cause."""
    try:
        if not data_file(path).is_file():
            raise ValueError(f"it has no {DATA}" if path.is_dir() else "there is no such file or folder")
        if data_file(path).stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES} bytes")
        document = json.loads(data_file(path).read_bytes())
        version = document.get("format") if isinstance(document, dict) else None
        if type(version) is not int:
            raise ValueError("it is not a report of npu-cts")
        if version != FORMAT:
            raise ValueError(f"it has format {version}, and this npu-cts reads format {FORMAT}")
        return Report.model_validate(document, strict=True)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"at {'.'.join(map(str, first['loc']))}: {first['msg']}"
    except json.JSONDecodeError as error:
        cause = f"it is cut off, or is not JSON: {error}"
    except (OSError, ValueError, RecursionError) as error:
        cause = str(error)
    raise SetupError(one_line(f"cannot read the report {path}: {cause}"))


def claim(folder: Path) -> None:
    """An earlier report may be replaced, and nothing else. Raises SetupError."""
    try:
        if os.path.lexists(folder / DATA):
            read_report(folder)
        for path in (folder / name for name in VIEWS if os.path.lexists(folder / name)):
            with path.open("rb") as file:
                if not _OUR_MARK.search(file.read(1024)):
                    raise SetupError(f"its {path.name} is not from npu-cts")
        folder.mkdir(parents=True, exist_ok=True)
    except (SetupError, OSError) as error:
        raise SetupError(f"will not write a report to {folder}: {error}") from error


def write_report(report: Report, folder: Path, views: bool = True) -> None:
    _replace(folder / DATA, report.model_dump_json(indent=1) + "\n")
    for name, render in VIEWS.items() if views else ():
        _replace(folder / name, render(report))


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

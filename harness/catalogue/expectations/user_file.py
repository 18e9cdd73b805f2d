"""The file of --npu-expectations, as people save it: with a BOM, CRLF, stray spaces or capitals in its keys."""

import codecs
import re
from pathlib import Path
from typing import Any

from ...support.data import parse_toml
from ...support.errors import SetupError
from ...support.text import not_text
from . import Expectation

FORMAT = 1
MAX_BYTES = 1 << 20
_OUTCOME = re.compile(r"^(FAILED|ERROR|XFAIL) +")
_TEXTS, _LISTS = ("case", "reason", "failure"), ("releases", "chips")


def read_expectations(path: Path) -> list[Expectation]:
    """Read a user's expectations, or raise SetupError with the cause."""
    try:
        document = _tidy(parse_toml(_text_of(path)), ("format", "expectations"))
        if str(version := document.get("format", FORMAT)) != str(FORMAT):
            raise ValueError(f"it has format {version!r}, and this npu-cts reads format {FORMAT}")
        entries = document.get("expectations", [])
        if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
            raise ValueError("each entry must begin with [[expectations]]")
        return [_expectation(number, entry) for number, entry in enumerate(entries, start=1)]
    except UnicodeDecodeError as error:
        cause = not_text(error)
    except OSError as error:
        cause = str(error.strerror)
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise SetupError(f"cannot use the expectations in {path}: {cause}")


def _text_of(path: Path) -> str:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES} bytes")
    text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    if not text.strip():
        raise ValueError("it is empty")
    return re.sub(r"\r\n?", "\n", text).replace("\xa0", " ")


def _tidy(table: dict[str, Any], known: tuple[str, ...]) -> dict[str, Any]:
    tidy = {key.strip().lower(): value for key, value in table.items()}
    if len(tidy) < len(table):
        raise ValueError("a key is there in two spellings")
    newer = isinstance(tidy.get("format"), int) and tidy["format"] > FORMAT
    if (unknown := tidy.keys() - set(known)) and not newer:
        raise ValueError(f"the key {min(unknown)!r} is not one of {', '.join(known)}")
    return tidy


def _expectation(number: int, entry: dict[str, Any]) -> Expectation:
    try:
        entry = _tidy(entry, (*_TEXTS, *_LISTS))
        texts = {key: _text(key, entry.get(key, "")) for key in _TEXTS}
        if missing := [key for key in ("case", "reason") if not texts[key]]:
            raise ValueError(f"it needs a {missing[0]}")
        re.compile(texts["failure"])
        releases, chips = (_texts(key, entry.get(key, [])) for key in _LISTS)
    except (ValueError, re.error) as error:
        raise ValueError(f"entry {number}: {error}") from error
    return Expectation(_case_id(texts["case"]), texts["reason"], texts["failure"], releases, chips)


def _case_id(text: str) -> str:
    """Return the id in a line of pytest's summary, or as a person has typed it.

    pytest puts the outcome and the way to the suites before the id, and the message after it. Only parameters have
    capitals or spaces.
    """
    function, bracket, parameters = _OUTCOME.sub("", text).partition(" - ")[0].partition("[")
    file, colons, name = "".join(function.split()).lower().replace("\\", "/").partition("::")
    return "/".join(file.split("/")[-2:]) + colons + name + bracket + parameters


def _text(key: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{key} takes text in quotes, not {value!r}")
    return value.strip()


def _texts(key: str, value: object) -> tuple[str, ...]:
    return tuple(_text(key, each) for each in (value if isinstance(value, list) else [value]))

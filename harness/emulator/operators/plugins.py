"""Users' own operators: the modules of --plugin, and the entry points of installed packages."""

import functools
import importlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...support.errors import SetupError
from ...support.interpreter import module_command
from ...support.lazy import AUTOLOAD_VARIABLE
from . import OPERATORS
from .registry import STAND_INS, Operator

ENTRY_POINTS = "npu_cts.operators"


class Export(NamedTuple):
    """What the shim must know of an operator."""

    name: str
    kinds: Sequence[str]
    is_always_checked: bool
    updatable: bool


class Exports(NamedTuple):
    operators: list[Export]
    stand_ins: list[str]
    added: list[str]
    """The names of the aclnn operators that plugins declared."""


def located(plugin: str) -> str:
    """Put a plugin's folder before its module, so that it is found again after the current folder has changed.

    A plugin is given as a module, which may be in the current folder, or as the path of a Python file.
    """
    folder, _, module = plugin.rpartition(os.pathsep)
    if os.path.isabs(folder) and os.sep not in module:
        return plugin  # It comes from a command that we printed.
    if plugin.endswith(".py") or os.sep in plugin:
        path = Path(plugin).absolute()
        if not path.is_file():
            raise SetupError(f"the plugin {plugin} is not a file")
        return f"{path.parent}{os.pathsep}{path.stem}"
    if not all(part.isidentifier() for part in plugin.split(".")):
        raise SetupError(f"the plugin {plugin!r} is neither the name of a module nor a Python file")
    return f"{Path.cwd()}{os.pathsep}{plugin}"


@functools.cache
def load(plugins: tuple[str, ...]) -> None:
    """Import the plugins, which then declare their operators. Those that are named come last, and so prevail."""
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        entry.load()
    for plugin in plugins:
        folder, _, module = plugin.rpartition(os.pathsep)
        if folder and folder not in sys.path:
            sys.path.append(folder)
        importlib.import_module(module)


def exports(plugins: tuple[str, ...]) -> Exports:
    """A plugin may import torch, which this process must not. So if there are any, another process reads them."""
    if not plugins and not importlib.metadata.entry_points(group=ENTRY_POINTS):
        return Exports(list(map(_export, OPERATORS.values())), [], [])
    with tempfile.NamedTemporaryFile("r", encoding="utf-8") as answer:
        done = subprocess.run(
            module_command(__name__, answer.name, *plugins),
            env={**os.environ, AUTOLOAD_VARIABLE: "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode != 0 or not (text := answer.read()):
            raise SetupError(f"a plugin cannot be loaded:\n{done.stderr.strip()}")
    operators, stand_ins, added = json.loads(text)
    return Exports([Export(*each) for each in operators], stand_ins, added)


def _export(operator: Operator) -> Export:
    kinds = [each.kind for each in operator.parameters]
    return Export(operator.name, kinds, operator.is_always_checked, operator.updatable)


def _describe(answer: str, *plugins: str) -> None:
    ours = set(OPERATORS.values())
    try:
        load(plugins)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        theirs = [each for each in frames if "importlib" not in each.filename and "/npu_cts/" not in each.filename]
        sys.exit("".join([*traceback.format_list(theirs), *traceback.format_exception_only(error)]))
    added = [each.name for each in OPERATORS.values() if each not in ours]
    if plugins and not added and not STAND_INS:
        sys.exit(f"no operator is declared by {', '.join(each.rpartition(os.pathsep)[2] for each in plugins)}")
    found = Exports(list(map(_export, OPERATORS.values())), list(STAND_INS), added)
    Path(answer).write_text(json.dumps(found), encoding="utf-8")


if __name__ == "__main__":
    _describe(*sys.argv[1:])

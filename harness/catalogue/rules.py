"""This module finds the rules of the reference: the docstrings that say which requirements they explain.

Such a docstring belongs to a module, a class or a function. It ends with `Requirement: graph.some-id`, or with
`Requirements: a.b, c.d`, which starts a line and may wrap. The files are only parsed, so this needs no torch.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import npu_cts.reference

REFERENCE_FOLDER = Path(npu_cts.reference.__file__).parent

# All that follows the label is taken for ids. So a slip shows up as an unknown id, and is not passed over.
_NAMED = re.compile(r"^\s*Requirements?:(.*)", re.MULTILINE | re.DOTALL)
_Documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Place:
    """This is where the reference states a rule."""

    path: str
    """This is the file's path under reference/, with forward slashes."""
    line: int
    """This is the line of the `def` or the `class`, or 1 for a module."""
    name: str
    """This is the qualified name, such as `NPUGraph.replay`, or `<module>`."""


def places_by_requirement(folder: Path = REFERENCE_FOLDER) -> dict[str, list[Place]]:
    """Return each id that a docstring under `folder` names, with its places in order of file and line."""
    places = defaultdict(list)
    for path in sorted(folder.rglob("*.py")):
        module = ast.parse(path.read_bytes(), str(path))
        for node, line, name in [(module, 1, "<module>"), *_definitions(module, prefix="")]:
            for requirement in _named_in(ast.get_docstring(node) or ""):
                places[requirement].append(Place(path.relative_to(folder).as_posix(), line, name))
    return dict(places)


def _definitions(parent: ast.AST, prefix: str) -> Iterator[tuple[_Documented, int, str]]:
    """Yield each class and function below `parent`, with its line and its qualified name."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield node, node.lineno, prefix + node.name
            yield from _definitions(node, f"{prefix}{node.name}.")
        else:
            yield from _definitions(node, prefix)


def _named_in(docstring: str) -> list[str]:
    match = _NAMED.search(docstring)
    return [each.strip() for each in match[1].split(",")] if match else []

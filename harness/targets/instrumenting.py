"""Loads torch_npu's core with a mark before each statement and a switch on each edit. No file changes.

The marks and the switch are words of one file, which the workers share with the process that measures. So one import
serves every mutant, and a mark outlives a worker that is killed. A tracer would miss autograd's threads.
"""

import ast
import importlib.machinery
import mmap
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from . import builds

BOARD_VARIABLE = "NPU_CTS_MUTANT_BOARD"
_CORE = """
    npu/_graph_tree.py utils/_graph_tree.py npu/graphs.py npu/streams.py npu/memory.py
    npu/_aclgraph_update_plan/resolver.py npu/_npugraph_handlers/*.py
""".split()
_LINES_PER_FILE = 1 << 14
_EDITS_PER_LINE = 16
_BOARD = "__npu_cts_board__"
_LOGGING = re.compile(r"(\w*_)?log(ger|ging)?\.")


@dataclass(frozen=True, order=True)
class Statement:
    file: str
    line: int


@dataclass(frozen=True)
class Mutant:
    number: int
    """It is active while the board's switch holds this."""
    statement: Statement
    edit: str
    code: str

    def __str__(self) -> str:
        return f"{self.statement.file}:{self.statement.line}: {self.edit} `{self.code}`"


class Core:
    """The files of one installed torch_npu that are measured."""

    def __init__(self, package: Path) -> None:
        self.package = package
        self.files = [each.relative_to(package).as_posix() for name in _CORE for each in sorted(package.glob(name))]

    def rewritten(self, file: str) -> "Rewriter":
        return Rewriter(file, (1 + self.files.index(file)) * _LINES_PER_FILE, (self.package / file).read_bytes())


class Board:
    """Its first word is the switch. Each file then has a word for each line."""

    def __init__(self, path: Path, core: Core) -> None:
        self._files = core.files
        with path.open("a+b") as file:
            file.truncate(4 * (1 + len(core.files)) * _LINES_PER_FILE)
            self._bytes = mmap.mmap(file.fileno(), 0)
        self.words = memoryview(self._bytes).cast("I")

    def activate(self, mutant: Mutant | None) -> None:
        self.words[0] = mutant.number if mutant else 0

    def take_marks(self) -> frozenset[Statement]:
        """Return the statements that have run since the last time of asking."""
        marks = self._bytes[4:]
        self._bytes[4:] = bytes(len(marks))
        places = (divmod(1 + each.start() // 4, _LINES_PER_FILE) for each in re.finditer(b"\x01", marks))
        return frozenset(Statement(self._files[file - 1], line) for file, line in places)


class Rewriter(ast.NodeTransformer):
    """An edit drops a call, drops a store to an attribute or an item, or negates a condition.

    Only the bodies of functions count, as the import alone reaches the rest.
    """

    def __init__(self, file: str, first_word: int, source: bytes) -> None:
        self.statements: set[Statement] = set()
        self.mutants: list[Mutant] = []
        self._file, self._first_word = file, first_word
        self._statement, self._is_in_a_function = Statement(file, 0), False
        self.tree = ast.fix_missing_locations(self.visit(ast.parse(source)))

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.stmt) or not self._is_in_a_function:
            return super().visit(node)
        if _runs_nothing(node):
            return node
        self._statement = Statement(self._file, node.lineno)
        self.statements.add(self._statement)
        mark = _located(ast.parse(f"{_BOARD}[{self._first_word + node.lineno}] = 1").body[0], node)
        if _logs(node):
            return [mark, node]
        if not (edit := _what_dropping_does(node)):
            return [mark, super().visit(node)]
        is_active = self._switch(edit, node)
        return [mark, ast.copy_location(ast.If(is_active, [ast.Pass()], [super().visit(node)]), node)]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        was_in_a_function, self._is_in_a_function = self._is_in_a_function, True
        self.generic_visit(node)
        self._is_in_a_function = was_in_a_function
        return node

    def _negatable(self, node: ast.If | ast.While | ast.IfExp) -> ast.AST:
        is_active = self._switch("negate", node.test) if self._is_in_a_function and not _logs(node.test) else None
        self.generic_visit(node)
        if is_active:
            node.test = ast.Compare(ast.UnaryOp(ast.Not(), node.test), [ast.Eq()], [is_active])
        return node

    visit_If = visit_While = visit_IfExp = _negatable

    def _switch(self, edit: str, node: ast.stmt | ast.expr) -> ast.expr:
        """Note a mutant, and return the condition that it is the active one."""
        number = self._first_word * _EDITS_PER_LINE + len(self.mutants)
        self.mutants.append(Mutant(number, self._statement, edit, ast.unparse(node)))
        condition: ast.expr = _located(ast.parse(f"{_BOARD}[0] == {number}", mode="eval").body, node)
        return condition


def _located(new: Any, old: ast.AST) -> Any:
    for each in ast.walk(new):
        ast.copy_location(each, old)
    return new


def _runs_nothing(node: ast.stmt) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_text or isinstance(node, ast.Global | ast.Nonlocal)


def _logs(node: ast.AST) -> bool:
    call = node.value if isinstance(node, ast.Expr) else node
    return isinstance(call, ast.Call) and bool(_LOGGING.match(ast.unparse(call.func)))


def _what_dropping_does(node: ast.stmt) -> str | None:
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return "drop the call"
    if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value is not None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if any(isinstance(each, ast.Attribute | ast.Subscript) for each in targets):
            return "drop the store"
    return None


class _Loader(importlib.machinery.SourceFileLoader):
    tree: ast.Module
    board: Board

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        setattr(module, _BOARD, self.board.words)
        super().exec_module(module)


class _Finder:
    def __init__(self, core: Core, board: Board) -> None:
        self._core, self._board = core, board
        self._files = {str(core.package / each): each for each in core.files}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name.startswith("torch_npu.") else None
        if spec is None or spec.origin not in self._files:
            return None
        spec.loader = loader = _Loader(name, spec.origin)
        loader.tree, loader.board = self._core.rewritten(self._files[spec.origin]).tree, self._board
        return spec


def instrument_if_asked() -> None:
    """Call this before torch_npu is imported."""
    path = os.environ.get(BOARD_VARIABLE)
    if path and "torch_npu" not in sys.modules and (package := builds.package_folder()):
        core = Core(package)
        sys.meta_path.insert(0, _Finder(core, Board(Path(path), core)))

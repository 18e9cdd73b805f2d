"""The mutants that cosmic-ray's operators make of the reference runtime."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code

from npu_cts.harness.catalogue.faults import REFERENCE, Edit, Fault
from npu_cts.harness.targets.patching import source_file

RUNTIME = source_file("core").parent
Position = tuple[int, int]


@dataclass(frozen=True)
class Mutant:
    file: str
    operator: str
    occurrence: int
    line: int
    statement: range | None
    """The lines of its statement. None for one that runs at import."""

    def fault(self) -> Fault:
        module = self.file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        return Fault(f"{self.file}:{self.line}", REFERENCE, self.operator, "", (Edit(module, *self._sources()),))

    def __str__(self) -> str:
        after = self._sources()[1].splitlines()[self.line - 1].strip()
        return f"{self.file}:{self.line} {self.operator.removeprefix('core/')}: {after}"

    def _sources(self) -> tuple[str, str]:
        source = (RUNTIME / self.file).read_text("utf-8")
        return source, mutate_code(source, plugins.get_operator(self.operator)(), self.occurrence)


def all_mutants() -> list[Mutant]:
    """List every mutant but those in type annotations, which no program runs."""
    return [mutant for path in sorted(RUNTIME.rglob("*.py")) for mutant in _mutants_of(path)]


def _mutants_of(path: Path) -> Iterator[Mutant]:
    source = path.read_text("utf-8")
    nodes, tree = list(ast_nodes(get_ast(source))), ast.parse(source)
    annotations = [getattr(node, field, None) for node in ast.walk(tree) for field in ("annotation", "returns")]
    bodies = [each for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) for each in node.body]
    statements = [node for each in bodies for node in ast.walk(each) if isinstance(node, ast.stmt)]
    for name in sorted(plugins.operator_names()):
        kind = plugins.get_operator(name)
        if kind.arguments():
            continue
        starts = (start for node in nodes for start, _ in kind().mutation_positions(node))
        for occurrence, start in enumerate(starts):
            if not any(each and _holds(each, start) for each in annotations):
                spans = [range(each.lineno, (each.end_lineno or 0) + 1) for each in statements if _holds(each, start)]
                file = path.relative_to(RUNTIME).as_posix()
                yield Mutant(file, name, occurrence, start[0], min(spans, key=len, default=None))


def _holds(node: ast.expr | ast.stmt, position: Position) -> bool:
    return (node.lineno, node.col_offset) <= position < (node.end_lineno or 0, node.end_col_offset or 0)

"""Conditional tasks, by which a graph runs a branch only if a word on the card says so."""

from collections.abc import Iterable
from dataclasses import dataclass

from .errors import Code, require
from .graphs import Graph
from .memory import Memory
from .spans import Span
from .tasks import FLAG_BYTES, Footprint, Kernel, PointerKernel


@dataclass(eq=False)
class Condition:
    graph: Graph
    address: int
    default: int | None
    """Each replay begins with this value, if there is one."""


class Branch:
    """A branch is captured as a graph of its own, and runs as one task of its parent."""

    def __init__(self, condition: Condition) -> None:
        self._condition = condition
        self._word = Span(condition.address, FLAG_BYTES)
        self._kernels: list[Kernel] = []
        self.task = PointerKernel("conditional branch", self._run, reads=[self._word], writes=())
        self.task.operands = self._operands = list[object]()
        """The task is captured, and so copied, before its kernels are."""

    def fill(self, graph: Graph) -> None:
        self._kernels = [task for task in graph.tasks() if isinstance(task, Kernel)]
        is_plain = len(graph.lanes) == 1 and self._kernels == graph.lanes[graph.origin]
        reason = "a conditional branch that has side streams, events, collectives or task groups is not modelled"
        require(is_plain, reason, Code.NOT_MODELLED)
        self._operands += [kernel.operands for kernel in self._kernels]

    def _run(self, memory: Memory) -> Footprint:
        reads, writes = [self._word], list[Span]()
        for kernel in self._kernels if any(memory.read(self._word)) else ():
            kernel.check(memory)
            if not kernel.follows_pointers:
                _keep(memory, kernel.writes)
            kernel.run(memory)
            its_reads, its_writes = kernel.touched if kernel.follows_pointers else (kernel.reads, kernel.writes)
            reads += its_reads
            writes += its_writes
        # Setting the word back now has the same effect as setting it when the next replay begins.
        if self._condition.default is not None:
            _keep(memory, [self._word])
            memory.write(self._word.address, self._condition.default.to_bytes(FLAG_BYTES, "little"))
        return reads, writes


def _keep(memory: Memory, spans: Iterable[Span]) -> None:
    for span in spans:
        if memory.undo_log and span.size:
            memory.undo_log.keep(span.view_in(memory.array(span)))

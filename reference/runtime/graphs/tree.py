"""The graph tree: for each call, whether to warm up, to record or to replay."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import Enum, auto
from typing import Any

from ..core import Core
from . import update_plan
from .capture import NPUGraph
from .log import log
from .nodes import MOVED_INPUTS, Function, Mode, Model, Node, RecordedNode, WarmUpNode

STALE_OUTPUT = "this output of a graph has been overwritten by a subsequent run: clone it to keep it"


class State(Enum):
    """What the open path's last call did."""

    NONE = auto()
    WARMUP = auto()
    RECORDING = auto()
    EXECUTION = auto()


class Forest:
    """A process's trees, one for each device, and the generation that they share."""

    def __init__(self, core: Core, new_graph: Callable[[], NPUGraph]) -> None:
        self.core = core
        self.new_graph = new_graph
        self.generation = object()
        """Each compiled call starts a new one. After the first marked step, only a mark does."""
        self.steps_are_marked = False
        self.rerecord_limit: int | None = None
        """How often moved inputs may make one function record again under one parent, before it runs eagerly."""
        self._trees: dict[int, GraphTree] = {}

    def begin_compiled_call(self) -> None:
        if not self.steps_are_marked:
            self.generation = object()

    def mark_step_begin(self) -> None:
        self.steps_are_marked, self.generation = True, object()

    def graphify(
        self,
        model: Model,
        static_inputs: Iterable[int] = (),
        mutated_inputs: Iterable[int] = (),
        mode: Mode = Mode.INFERENCE,
    ) -> Model:
        """`model`, through the current device's tree, with one function for each key."""
        device = self.core.streams.current_device()
        planned = update_plan.planned_inputs(getattr(model, update_plan.ATTRIBUTE, None) or [])
        functions: dict[Hashable, Function] = {}

        def call(inputs: list[Any]) -> Sequence[Any]:
            if device not in self._trees:
                self._trees[device] = GraphTree(self, device)
            tree, key = self._trees[device], key_of(inputs, planned)
            if key not in functions:
                log.debug("NPUGRAPH-TREE Compile recording, key=%s", key)
                number = next(tree.function_numbers)
                functions[key] = Function(number, model, frozenset(static_inputs), frozenset(mutated_inputs), mode)
            return tree.run(functions[key], inputs)

        return call


def key_of(inputs: Sequence[Any], planned: set[int]) -> Hashable:
    """The ints that a recording bakes in. Those in the plan are updated on each replay, and stay out."""
    ints = tuple(each for index, each in enumerate(inputs) if isinstance(each, int) and index not in planned)
    return ints[0] if len(ints) == 1 else ints or None


class GraphTree:
    def __init__(self, forest: Forest, device: int) -> None:
        self.function_numbers = itertools.count()
        self._forest = forest
        self._streams = forest.core.streams
        self._stream = self._streams.draw_by_priority(device=device)
        self._roots: defaultdict[Function, list[RecordedNode]] = defaultdict(list)
        self._warmed_up: set[Function] = set()
        self._rerecordings: Counter[tuple[Node | None, Function]] = Counter()
        self._current: Node | None = None
        self._state = State.NONE
        self._generation = forest.generation
        self._backward_is_pending = False
        self._graph_numbers = itertools.count()
        self._warm_up_numbers = itertools.count(-1, -1)

    def run(self, function: Function, inputs: list[Any]) -> Sequence[Any]:
        outputs = self._run(function, inputs)
        if function.mode is not Mode.INFERENCE:
            self._backward_is_pending = function.mode is Mode.FORWARD
        return outputs

    def _run(self, function: Function, inputs: list[Any]) -> Sequence[Any]:
        if self._state in (State.WARMUP, State.RECORDING):
            self._end_path_if_over()
        if self._mutates_callers_tensor(function, inputs):
            return function.model(inputs)  # A graph would change only its own copy.
        if self._is_past_limit(function):
            return function.model(inputs)
        if function not in self._warmed_up or self._state is State.WARMUP:
            return self._warm_up(function, inputs)
        if self._state is not State.RECORDING:
            if child := self._matching_child(function, inputs):
                return self._replay(child, inputs)
            # An executed path is ended only now, so that a loop's next call can be its child.
            if self._current is not None and self._end_path_if_over():
                return self._run(function, inputs)
            if any(child.mismatch(inputs) in MOVED_INPUTS for child in self._children(function)):
                self._rerecordings[self._current, function] += 1
                if self._is_past_limit(function):
                    return function.model(inputs)
        return self._record(function, inputs)

    def _end_path_if_over(self) -> bool:
        assert self._current is not None
        new_generation = self._forest.generation is not self._generation
        may_leave = new_generation and (self._forest.steps_are_marked or not self._backward_is_pending)
        live = self._current.live_outputs()
        if live and not may_leave:
            return False
        if self._state is not State.EXECUTION:
            for storage in live:
                storage.stale_reason = STALE_OUTPUT
        self._current, self._state = None, State.NONE
        return True

    def _is_past_limit(self, function: Function) -> bool:
        limit = self._forest.rerecord_limit
        return limit is not None and self._rerecordings[self._current, function] > limit

    def _mutates_callers_tensor(self, function: Function, inputs: Sequence[Any]) -> bool:
        copied = function.mutated_inputs - function.static_inputs
        return any(self._current is None or not self._current.owns(inputs[index]) for index in copied)

    def _children(self, function: Function) -> list[RecordedNode]:
        return (self._roots if self._current is None else self._current.children)[function]

    def _matching_child(self, function: Function, inputs: Sequence[Any]) -> RecordedNode | None:
        for child in self._children(function):
            if (mismatch := child.mismatch(inputs)) is None:
                return child
            log.debug("NPUGRAPH-TREE Invariant node=%s mismatch: %s", child, mismatch)
        return None

    def _warm_up(self, function: Function, inputs: list[Any]) -> Sequence[Any]:
        if function in self._warmed_up:
            log.debug("NPUGRAPH-TREE Eager Running eager (ancestor warmup), function=%s", function.id)
        else:
            log.debug("NPUGRAPH-TREE Warmup Running warmup, function=%s", function.id)
        self._warmed_up.add(function)
        node = WarmUpNode(next(self._warm_up_numbers), self._current)
        self._enter(node, State.WARMUP)
        return node.run(function, inputs, self._stream)

    def _record(self, function: Function, inputs: list[Any]) -> Sequence[Any]:
        number = next(self._graph_numbers)
        log.debug("NPUGRAPH-TREE Node Record function=%s, graph=%s", function.id, number)
        node = RecordedNode(number, self._current, function, inputs, self._forest.new_graph())
        outputs = node.record(inputs, self._stream)
        self._children(function).append(node)
        self._enter(node, State.RECORDING)
        # This stands in for the fence after a recording's first replay.
        self._streams.synchronize()
        return outputs

    def _replay(self, node: RecordedNode, inputs: list[Any]) -> Sequence[Any]:
        self._enter(node, State.EXECUTION)
        log.debug("NPUGRAPH-TREE Execute node=%s", node)
        return node.replay(inputs)

    def _enter(self, node: Node, state: State) -> None:
        self._current, self._state, self._generation = node, state, self._forest.generation
        log.debug("NPUGRAPH-TREE State state=%s, node=%s", state.name, node)

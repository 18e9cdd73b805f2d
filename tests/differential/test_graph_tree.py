"""Calls with changing keys, lengths and live outputs: both trees warm up, record and replay at the same calls."""

import functools

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import rule

from npu_cts.fixtures import watch_graphs
from npu_cts.fixtures.properties import check_state_machine
from npu_cts.suites.graphs.decoding import Layer, from_inputs, plan_entry
from npu_cts.suites.graphs.graphed import Graphed, data

from .twins import DifferentialMachine


class Trees:
    def __init__(self, defers, npu):
        self.npu, self.defers, self.layer = npu, defers, Layer(npu)
        self.weights = [npu.to_device(data(each)) for each in (1, 2)]
        self.functions = {
            "scale": Graphed(npu, lambda x, key: [x * key, x + key], outputs=2),
            "shift": Graphed(npu, lambda x, weight: [x + weight], outputs=1, static_inputs=[1]),
            "attend": Graphed(npu, lambda *ints: self.layer(list(ints[:2])), plan=[plan_entry(from_inputs(0, 1))]),
        }
        self.live, self.attended, self.old, self.calls = [], [], [], 0

    def call(self, name, choice, source, keep):
        self.calls += 1
        chained = source is not None and self.live
        x = self.live[source % len(self.live)] if chained else self.npu.to_device(data(self.calls))
        with watch_graphs(self.npu) as seen:
            outputs = self.functions[name](x, 2 + choice if name == "scale" else self.weights[choice])
        self.live += outputs[:keep]
        return self._observe(name, seen) | {"outputs": [each.cpu().tolist() for each in outputs]}

    def attend(self, lengths, keep):
        # A release with no deferred update keys on the lengths. Given again, outside the plan, they do so in both.
        with watch_graphs(self.npu) as seen:
            output = self.functions["attend"](*lengths, *([] if self.defers else lengths))
        self.layer.check(output, lengths)
        self.attended += [output] * keep
        return self._observe("attend", seen)

    def drop(self, index):
        if self.live:
            del self.live[index % len(self.live)]

    def mark(self):
        self.npu.mark_step_begin()
        self.old, self.live, self.attended = self.old + self.live, [], []

    def _observe(self, name, seen):
        stale = [self._is_stale(each) for each in self.old]
        self.old = []
        return {
            "graph calls": seen.order if self.defers else sorted(seen.order),
            "python runs": self.functions[name].python_runs,
            "stale outputs": stale,
            "live outputs": [each.cpu().tolist() for each in self.live],
        }

    def _is_stale(self, tensor):
        try:
            tensor + 1
        except RuntimeError as error:
            return "overwritten by a subsequent run" in str(error)
        return False


class TreeMachine(DifferentialMachine):
    @rule(
        name=st.sampled_from(["scale", "shift"]),
        choice=st.integers(0, 1),
        source=st.none() | st.integers(0, 3),
        keep=st.integers(0, 2),
        new_step=st.booleans(),
    )
    def call(self, name, choice, source, keep, new_step):
        if new_step:
            self.step("mark")
        self.step("call", name, choice, source, keep)

    @rule(
        lengths=st.lists(st.sampled_from([3, 20]), min_size=2, max_size=2), keep=st.booleans(), new_step=st.booleans()
    )
    def attend(self, lengths, keep, new_step):
        if new_step:
            self.step("mark")
        self.step("attend", lengths, keep)

    @rule(index=st.integers(0, 3))
    def drop(self, index):
        self.step("drop", index)


@pytest.mark.npu_needs("update-plan")
def test_the_same_decisions_and_values(npu_fresh, npu_stack):
    observer = functools.partial(Trees, "deferred-update" in npu_stack.features)
    check_state_machine(lambda: TreeMachine(npu_fresh, npu_stack, observer), 6, steps=60)

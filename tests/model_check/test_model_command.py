"""`npu-cts model`, and that its checks can fail."""

import json
import re
import runpy
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from npu_cts.harness.model_check import checks
from npu_cts.harness.model_check.packed import PackedModel
from npu_cts.harness.model_check.plan import Check, run_check
from npu_cts.harness.model_check.programs.folding import fold
from npu_cts.harness.targets.adapters.reference import DIALECT, lone_runtime
from npu_cts.harness.workers.failures import Loss, failure_from
from npu_cts.suites.graphs.small_models import exported_decoder
from npu_cts.support.errors import SetupError

SMALL = "npu_cts.suites.graphs.small_models:decoder"
_PROGRAMS = runpy.run_path(Path(__file__).parents[1] / "emulator/operators/programs.py")
SIZES, EXPERTS = _PROGRAMS["SIZES"], _PROGRAMS["EXPERTS"]
WITHOUT_TANH = """
    from npu_cts.operators import operator

    @operator("aclnnTanh", "tensor self, out tensor out")
    def tanh(self):
        raise NotImplementedError
"""
"""This plugin makes a gap in the emulator, which has every operator that a small model would use."""
FACTORIES = """
    import torch
    from torch import nn

    class Function(nn.Module):
        def __init__(self, function):
            super().__init__()
            self.function = function

        def forward(self, x):
            return self.function(x)

    def unemulated():
        return nn.Sequential(nn.Linear(3, 3), nn.Tanh()), torch.rand(2, 3)

    def branching():
        return Function(lambda x: x if x.sum() > 0 else -x), torch.rand(2, 3)

    def nothing():
        return nn.ReLU()

    def exiting():
        raise SystemExit(0)

    def empty():
        return nn.ReLU(), torch.rand(0, 3)

    def constant():
        return Function(lambda x: x * 0), {"x": torch.rand(2, 3)}
    """


@pytest.mark.long
def test_distilgpt2_whole_and_with_its_weights_matches_the_cpu(project):
    """It downloads the model, once."""
    arguments = ("distilbert/distilgpt2", "--whole", "--weights", "--target=emulated", "--report=report.json")
    finished = project.run("npu-cts", "model", *arguments)
    assert finished.status == 0, finished
    assert finished.output.endswith("5 passed on emulated; no hardware ran\n")

    report = json.loads((project.folder / "report.json").read_text())
    assert (report["passed"], report["hardware_ran"], report["weights"]) == (True, False, "the model's")
    assert [each["blocks"] for each in report["kinds"]][1:-1] == [[f"transformer.h.{n}"] for n in range(6)]
    assert [2, 8, 50257] in report["micro_batches"]["valid"]["2"].values()
    assert 0 < report["checks"][0]["worst_error"] < 1e-5
    assert list(project.temporary.glob("npu-cts*")) == project.processes() == []


@pytest.mark.long
def test_a_config_is_enough_and_a_block_too_large_for_memory_is_refused(project):
    config = {"model_type": "gpt2", "n_layer": 4, "n_embd": 32, "n_head": 2, "vocab_size": 99}
    project.write("small/config.json", json.dumps(config))
    project.write("huge/config.json", json.dumps(config | {"n_inner": 2**31}))
    finished = project.run("npu-cts", "model", "small", "--target=reference", "--ranks=4", "--ranks-per-host=2")
    assert finished.status == 0, finished
    for line in (
        "4 x h.0, h.1, ..., h.3",
        "Stage 2 begins at h.2, across hosts",
        "2 of [2, 8]",
        "5 passed on reference",
    ):
        assert line in finished.output

    finished = project.run("npu-cts", "model", "huge", "--target=reference")
    assert finished.status == 2, finished
    assert "4 x h.0" in finished.output
    assert "GiB of memory are free" in finished.output


@pytest.mark.long
@pytest.mark.parametrize("kind", EXPERTS)
def test_a_mixture_of_experts_passes(project, kind):
    project.write("small/config.json", json.dumps({"model_type": kind, **SIZES, **EXPERTS[kind]}))
    finished = project.run("npu-cts", "model", "small", "--target=emulated")
    assert finished.status == 0, finished
    assert "one graph: passed" in finished.output


@pytest.mark.long
def test_a_check_that_could_not_fail_does_not_pass(project):
    project.write("mine.py", FACTORIES)
    finished = project.run("npu-cts", "model", "mine:constant", "--target=reference", "--report=report.json")
    assert finished.status == 1, finished
    assert "one graph: failed: the rows of the example batch give the same results" in finished.output
    assert "decode loop: skipped" in finished.output
    assert json.loads((project.folder / "report.json").read_text())["passed"] is False


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["mine:unemulated", "--plugin=lacking.py"], "without a card, because of aten.tanh.default in 1: "),
        (["mine:branching"], "torch.export cannot trace the model: GuardOnDataDependentSymNode"),
        (["mine:nothing"], "must return a module and its example inputs"),
        (["mine:exiting"], "called sys.exit(0)"),
        (["mine:empty"], "have no elements"),
        (["mine:absent"], "has no attribute 'absent'"),
        (["./absent"], "is not a folder"),
        ([SMALL, "--ranks=4"], "the counts that can are 1, 2, 3, 6"),
        ([SMALL, "--micro-batches=3"], "the counts that can are 1, 2, 4"),
        ([SMALL, "--report=mine.py"], "is not a model report"),
    ],
)
def test_what_cannot_be_checked_gives_status_2_and_the_cause(project, arguments, cause):
    project.write("mine.py", FACTORIES)
    project.write("lacking.py", WITHOUT_TANH)
    finished = project.run("npu-cts", "model", *arguments, "--target=emulated")
    assert finished.status == 2, finished
    assert cause in finished.output
    assert "Traceback" not in finished.output


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "case", "symptom"),
    [
        ("stale-lengths", "decodes and awaited", r"the decode loop against eager, step \d: layers.0 is the first"),
        ("skipped-input-copy", "as_one_graph", r"one graph against eager, step \d: prologue is the first"),
        ("npu-skipped-input-copy", "as_one_graph", r"one graph against eager, step \d: prologue is the first"),
    ],
)
def test_the_seeded_faults_are_caught_on_the_folded_model(project, fault, case, symptom):
    finished = project.run("npu-cts", "run", "graphs/test_models.py", "-k", case, f"--npu-fault={fault}")
    assert finished.status == 1, finished
    assert re.search(symptom, finished.output)


def small_model():
    exported = exported_decoder()
    return PackedModel(fold(exported.graph), exported.values([*exported.graph.inputs, *exported.graph.weights]))


def test_a_mismatch_names_the_first_block_that_diverges():
    npu, packed = lone_runtime({}, DIALECT), small_model()
    blocks, replay = [], npu.NPUGraph.replay

    def skip_the_third_block(graph):
        blocks.append(graph)
        if len(blocks) < len(packed.folded.blocks) or graph is not blocks[2]:
            replay(graph)

    npu.NPUGraph.replay = skip_the_third_block
    with pytest.raises(AssertionError, match=r"step 2: layers\.1 is the first block that diverges"):
        checks.as_a_graph_per_block(npu, packed)


def test_a_run_that_breaks_down_is_no_failure_of_the_model():
    started = Mock(stack=Mock(lacking=lambda needs: [], defects=(), absent_features=[]))
    started.ranks.side_effect = failure_from([Loss("crashed", "the fork server was lost", runner_broke=True)])
    with pytest.raises(SetupError, match="the fork server was lost"):
        run_check(Check("one graph", checks.as_one_graph, []), started)


def test_the_modules_own_outputs_are_what_eager_must_match():
    packed = small_model()
    wrong = {packed.folded.graph.outputs[0]: torch.zeros(4, 2, 50)}
    with pytest.raises(AssertionError, match="epilogue is the first block that diverges"):
        checks.eager_against_cpu(lone_runtime({}, DIALECT), packed, wrong)

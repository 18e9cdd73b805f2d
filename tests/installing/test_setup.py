import runpy
from pathlib import Path

import pytest

SETUP = runpy.run_path(str(Path(__file__).parents[2] / "tools/setup_venv.py"))
TORCH, TORCH_NPU = "torch==2.13.0+cpu", "torch-npu==2.13.0"


@pytest.mark.parametrize(("available", "adds_index"), [({TORCH, TORCH_NPU}, False), ({TORCH_NPU}, True)])
def test_every_step_pins_the_cpu_build_and_the_index_is_added_only_if_needed(available, adds_index):
    steps = SETUP["plan"]("Linux", available.__contains__)
    assert all(TORCH in step for step in steps)
    assert [SETUP["CPU_INDEX"] in step for step in steps] == [adds_index, False, False]
    assert TORCH_NPU in steps[1]


@pytest.mark.parametrize("system", ["Linux", "Darwin"])
def test_with_no_torch_npu_wheel_it_says_that_the_reference_will_run(system, capsys):
    steps = SETUP["plan"](system, {TORCH}.__contains__)
    assert not any(TORCH_NPU in step for step in steps)
    assert "will run on `reference`" in capsys.readouterr().out

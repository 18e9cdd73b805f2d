"""The plugin's flags."""

import argparse

import pytest

from npu_cts.reference.device.config import CANN_VERSIONS, CHIPS, MachineConfig, parse_schedule
from npu_cts.reference.runtime.alloc_conf import Dialect

from ..catalogue.stack import PROFILES
from ..support.errors import SetupError

_FLAGS = """
    target devices profile schedule workers example fault perturb dialect chip cann expectations report nodes check
    plugin baseline strict
""".split()


def any_flag_given(config: pytest.Config) -> bool:
    """Every flag's default is None, so that this can tell."""
    return any(config.getoption(f"npu_{flag}") is not None for flag in _FLAGS)


def machine_for(option: argparse.Namespace) -> MachineConfig:
    """Return the device model that the flags ask for."""
    given = {
        "schedule": option.npu_schedule,
        "perturbed": option.npu_perturb,
        "chip": option.npu_chip,
        "cann": option.npu_cann,
        "plugins": tuple(option.npu_plugin or ()),
    }
    return MachineConfig(**{name: value for name, value in given.items() if value is not None})


def _located_plugin(plugin: str) -> str:
    from ..emulator.operators.plugins import located  # Other people's runs should not pay for this import.

    try:
        return located(plugin)
    except SetupError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("npu", "torch_npu conformance")
    group.addoption(
        "--npu-target",
        choices=("auto", "hardware", "emulated", "reference"),
        help="What to test. auto, the default, takes hardware where there is a sign of it, "
        "else emulated if torch_npu is installed, else reference.",
    )
    group.addoption("--npu-devices", type=int, metavar="N", help="Use N cards, and fail if there are fewer.")
    group.addoption(
        "--npu-profile",
        choices=tuple(PROFILES),
        help="The features that the stack must have: base, the default, needs none, and full needs all.",
    )
    group.addoption(
        "--npu-schedule",
        type=parse_schedule,
        metavar="SEED",
        help="The device model's order of independent work: a seed, awaited-first, others-first or at-once.",
    )
    group.addoption(
        "--npu-check",
        action="store_true",
        default=None,
        help="Fail your own tests on a race, as the suites' cases always do.",
    )
    group.addoption(
        "--npu-workers",
        choices=("fork", "spawn"),
        help="How workers start. The default is spawn on hardware and fork elsewhere.",
    )
    group.addoption("--npu-example", metavar="TOKEN", help="Run the one generated example that a failure printed.")
    group.addoption(
        "--npu-fault", metavar="NAME", help="Put in a seeded fault, and run the cases that should catch it."
    )
    group.addoption(
        "--npu-perturb",
        action="store_true",
        default=None,
        help="Put each rounded result of the device model off by one unit in the last place.",
    )
    group.addoption(
        "--npu-dialect",
        choices=[each.value for each in Dialect],
        help="The dialect in which the reference reads allocator settings. The default is the newest.",
    )
    group.addoption(
        "--npu-chip",
        type=str.upper,
        choices=list(CHIPS),
        help=f"The modelled chip. The default is {MachineConfig.chip}.",
    )
    group.addoption(
        "--npu-cann",
        choices=CANN_VERSIONS,
        help=f"The modelled CANN. The default is {MachineConfig.cann}, and the oldest lacks value waits.",
    )
    group.addoption(
        "--npu-baseline",
        metavar="RELEASE",
        help="The known release that the build descends from. Its features are required and its known defects "
        "allowed. The default comes from the build's version.",
    )
    group.addoption(
        "--npu-strict",
        action="store_true",
        default=None,
        help="Fail a case whose known defect has gone. This checks our list of defects, on upstream's own wheels.",
    )
    group.addoption(
        "--npu-plugin",
        action="append",
        type=_located_plugin,
        metavar="MODULE",
        help="A module, or a Python file, that declares operators of your own to the emulator.",
    )
    group.addoption("--npu-expectations", metavar="FILE", help="Cases that you expect to fail, each with a reason.")
    group.addoption("--npu-report", metavar="DIR", help="Write the verdict and every case as JSON, JUnit and HTML.")
    group.addoption(
        "--npu-nodes", type=int, metavar="N", help="Spread each case's ranks over the N nodes that torchrun started."
    )
    parser.addini("npu_cts_run", "Set by `npu-cts run`: paths are relative to the suites.", "bool", False)

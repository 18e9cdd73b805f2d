"""The options with which a command chooses what is emulated."""

from collections.abc import Callable
from typing import Any

import click

from npu_cts.reference.device.config import CANN_VERSIONS, CHIPS, MachineConfig


def stack_options(command: Callable[..., Any]) -> Callable[..., Any]:
    chip = click.Choice(list(CHIPS), case_sensitive=False)
    help_for_cann = "The CANN version. The oldest stands for one that lacks value waits."
    for option in (
        click.option(
            "--cann",
            type=click.Choice(CANN_VERSIONS),
            default=MachineConfig.cann,
            show_default=True,
            help=help_for_cann,
        ),
        click.option("--chip", type=chip, default=MachineConfig.chip, show_default=True, help="The chip of the cards."),
    ):
        command = option(command)
    return command


def _located(context: click.Context, parameter: click.Parameter, plugins: tuple[str, ...]) -> tuple[str, ...]:
    from ..emulator.operators.plugins import located

    return tuple(map(located, plugins))


plugin_option = click.option(
    "--plugin",
    "plugins",
    multiple=True,
    callback=_located,
    metavar="MODULE",
    help="A module, or a Python file, that declares operators of your own. It can be given several times.",
)

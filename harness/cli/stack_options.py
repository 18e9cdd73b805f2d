"""The options with which a command chooses what is emulated."""

from collections.abc import Callable
from typing import Any

import click

from npu_cts.reference.device.config import MachineConfig
from npu_cts.reference.device.stacks import CANN_VERSIONS, CHIPS, MOST_CARDS, parse_cann, parse_driver


def stack_options(command: Callable[..., Any]) -> Callable[..., Any]:
    chip = click.Choice(list(CHIPS), case_sensitive=False)
    help_for_cann = f"One of {', '.join(CANN_VERSIONS)}. The oldest stands for a CANN that lacks value waits."
    for option in (
        click.option(
            "--cards",
            type=click.IntRange(1, MOST_CARDS),
            metavar="N",
            help="How many cards the node has. The default is 8, or 16 for the A3.",
        ),
        click.option(
            "--driver",
            type=parse_driver,
            default=MachineConfig.driver,
            show_default=True,
            metavar="VERSION",
            help="The driver's version. From 25.5 on it pools the queues of graphs.",
        ),
        click.option(
            "--cann",
            type=parse_cann,
            metavar="VERSION",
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

"""The other process of the probes that need one."""

import signal
import sys

from ..support.descendants import die_with_parent
from ..targets import cann

HOLDING = b"holding\n"


def _print_the_count_of_cards() -> None:
    try:
        print(cann.result_of("aclrtGetDeviceCount", ...))
    except cann.CannError:
        print(0)


def _hold_a_stream_until_killed() -> None:
    die_with_parent()
    cann.start()
    cann.wait_for_flag(cann.new_word(), cann.new_stream())
    print(HOLDING.decode(), end="", flush=True)
    signal.pause()


if __name__ == "__main__":
    {"count": _print_the_count_of_cards, "hold": _hold_a_stream_until_killed}[sys.argv[1]]()

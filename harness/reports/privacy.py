"""Keeping a machine's names and secrets out of a report."""

import os
import re
import socket
from collections.abc import Iterable

from ..support.text import printable

_SECRET_NAME = re.compile(r"TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|(^|_)(API)?(KEY|PAT|PASS)($|_)", re.IGNORECASE)
_SHORTEST_SECRET = 6
_HOST_VARIABLES = ("HOSTNAME", "MASTER_ADDR", "LWS_LEADER_ADDRESS", "RUNNER_NAME")
_PATTERNS = {
    r"(?<=://)[^\s/'\"]+": "<host>",
    # Versions have three or five parts.
    r"(?<![\w.])(?:[0-9]{1,3}\.){3}[0-9]{1,3}(?!\.?\w)": "<address>",
    r"(?<=\bBearer )\S+|\b(?:gh[opsu]_|github_pat_|hf_|glpat-)[\w-]{16,}": "<secret>",
}


def scrubbed(text: str, other_hosts: Iterable[str] = ()) -> str:
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "<secret>")
    for pattern, replacement in _PATTERNS.items():
        text = re.sub(pattern, replacement, text)
    hosts = filter(None, (socket.gethostname(), *map(os.environ.get, _HOST_VARIABLES), *other_hosts))
    names = {name for host in hosts for name in (host, host.partition(".")[0]) if not name.isdigit()}
    for name in sorted(names, key=len, reverse=True):
        text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])(\.[\w-]+)*", "<host>", text, flags=re.IGNORECASE)
    if len(home := os.path.expanduser("~")) > 1:
        text = re.sub(rf"(?<![\w/]){re.escape(home)}(?![\w.-])", "~", text)
    return printable(text)

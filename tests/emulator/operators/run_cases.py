"""Runs the `CASES` of some modules on the device, and writes what each raised: run_cases.py RESULTS MODULE...

A case that is marked with `apart` gets a process of its own, as it leaves the device in no state for another.
"""

import importlib
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path

import torch


def error_of(case):
    try:
        torch.manual_seed(0)
        case()
    except Exception:
        return traceback.format_exc()
    return None


def error_apart(case):
    def run():
        os.environ.update(case.environment)
        theirs.send(error_of(case))

    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(120) else "it hung"
    except EOFError:
        return "it crashed"
    finally:
        child.kill()


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = {name: case for module in sys.argv[2:] for name, case in importlib.import_module(module).CASES.items()}
    # These come first, since a process cannot fork once it has used the device.
    errors = {name: error_apart(case) for name, case in cases.items() if hasattr(case, "environment")}
    errors |= {name: error_of(case) for name, case in cases.items() if name not in errors}
    Path(sys.argv[1]).write_text(json.dumps(errors))

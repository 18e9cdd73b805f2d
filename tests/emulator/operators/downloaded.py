"""The programs that download a model."""

import functools
import runpy
from pathlib import Path

_programs = runpy.run_path(Path(__file__).with_name("programs.py"))
# It asks for the exact gelu, and gets CANN's tanh form.
CASES = {"whisper": functools.partial(_programs["compare"], _programs["whisper"], tolerance=1e-2)}

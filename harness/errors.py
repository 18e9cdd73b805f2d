"""Errors of the harness itself, as opposed to those of the stack under test."""


class SetupError(Exception):
    """Something that a run needs is missing or broken. The message says what, and what to do."""

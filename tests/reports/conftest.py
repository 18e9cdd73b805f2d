"""Calling the commands that read reports, without a new interpreter for each."""

import functools

import pytest
from click.testing import CliRunner

from npu_cts.harness.cli import main
from npu_cts.harness.plugin import listing

_listed_once = functools.cache(listing.listed_cases)


@pytest.fixture
def npu_cts(monkeypatch):
    """A traceback fails the test."""
    monkeypatch.setattr(listing, "listed_cases", _listed_once)

    def call(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        print(result.output)
        return result.exit_code, result.output

    return call

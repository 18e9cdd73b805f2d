"""Checking a model of the user's: `npu-cts model`, and the bodies that it shares with the suites."""

"""Targets, the emulator, process supervision, assertions, the pytest plugin and the command line."""

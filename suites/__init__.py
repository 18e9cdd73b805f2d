"""The conformance cases, a folder for each area."""

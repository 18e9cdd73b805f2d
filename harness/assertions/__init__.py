"""The checks and controls from which cases are written."""

"""Captured graphs, the graph tree and its updates."""

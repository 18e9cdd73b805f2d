"""Streams, events, copies, and the streams of process groups."""

"""Stream pools, and the streams of process groups."""

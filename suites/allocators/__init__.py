"""The device and pinned allocators, and their settings."""

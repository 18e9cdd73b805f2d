"""The caching allocators for device and pinned memory."""

"""Allocator settings, and pinned memory."""

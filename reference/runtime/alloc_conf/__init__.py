"""PYTORCH_NPU_ALLOC_CONF. Each dialect accepts just what its releases accept, slips included."""

from collections.abc import Mapping, Set
from dataclasses import replace
from enum import Enum

from . import c10, legacy
from .settings import AllocatorSettings

__all__ = ["AllocatorSettings", "Dialect", "change", "from_environment", "keys_of", "parse"]

NPU_VARIABLE, SHARED_VARIABLE = "PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
_CHANGEABLE = {"expandable_segments", "max_split_size_mb", "max_non_split_rounding_mb", "release_lock_on_npumalloc"}
_RESET_BY_EACH_CHANGE = ("max_split_size_mb", "garbage_collection_threshold", "roundup_power2_divisions")


class Dialect(Enum):
    LEGACY = "legacy"
    """torch_npu's own parser: releases up to 2.9, and the -26.x branches."""
    C10 = "c10"
    """On top of PyTorch's tokenizer, as in 2.10."""
    C10_LARGE_SEGMENT = "c10-large-segment"
    """The same with large_segment_size_mb, as in 2.11 and 2.12."""
    C10_EXTENDED = "c10-extended"
    """With the limits on pinned sizes and throw_on_npumalloc_oom as well, as in 2.13."""


_NEWEST_KEYS = {*c10.PINNED_LIMITS, "throw_on_npumalloc_oom"}
_ABSENT_KEYS = {
    Dialect.C10: {c10.LARGE_SEGMENT, *_NEWEST_KEYS},
    Dialect.C10_LARGE_SEGMENT: _NEWEST_KEYS,
    Dialect.C10_EXTENDED: set(),
}


def keys_of(dialect: Dialect) -> Set[str]:
    return legacy.KEYS if dialect is Dialect.LEGACY else c10.KEYS.difference(_ABSENT_KEYS[dialect])


def parse(text: str, dialect: Dialect) -> AllocatorSettings:
    """Raises the RuntimeError or ValueError that torch_npu raises."""
    return _parse(text, dialect, AllocatorSettings(), allowed=None)


def change(settings: AllocatorSettings, text: str, dialect: Dialect) -> AllocatorSettings:
    """_set_allocator_settings. Three settings go back to their defaults unless the text has them."""
    if not text and dialect is not Dialect.LEGACY:
        return settings
    reset = replace(settings, **{key: getattr(AllocatorSettings, key) for key in _RESET_BY_EACH_CHANGE})
    newest = {*_NEWEST_KEYS, "per_process_memory_fraction"} if dialect is Dialect.C10_EXTENDED else set()
    return _parse(text, dialect, reset, _CHANGEABLE.union(newest))


def _parse(text: str, dialect: Dialect, earlier: AllocatorSettings, allowed: Set[str] | None) -> AllocatorSettings:
    if dialect is Dialect.LEGACY:
        return legacy.parse(text, earlier, allowed)
    return c10.parse(text, earlier, allowed, keys_of(dialect))


def from_environment(environment: Mapping[str, str], dialect: Dialect) -> AllocatorSettings:
    if dialect is Dialect.LEGACY or SHARED_VARIABLE not in environment:
        return parse(environment.get(NPU_VARIABLE, ""), dialect)
    if NPU_VARIABLE in environment:
        raise RuntimeError(f"{NPU_VARIABLE} and {SHARED_VARIABLE} are both set: set only one")
    return parse(environment[SHARED_VARIABLE], dialect)

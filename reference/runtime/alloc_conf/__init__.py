"""PYTORCH_NPU_ALLOC_CONF. Each dialect accepts just what its releases accept, slips included."""

from collections.abc import Mapping
from enum import Enum

from . import c10, legacy
from .settings import AllocatorSettings

__all__ = ["AllocatorSettings", "Dialect", "from_environment", "parse"]

NPU_VARIABLE, SHARED_VARIABLE = "PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


class Dialect(Enum):
    LEGACY = "legacy"
    """torch_npu's own parser: releases up to 2.9, and the -26.x branches."""
    C10 = "c10"
    """On top of PyTorch's tokenizer, as in 2.10."""
    C10_EXTENDED = "c10-extended"
    """The same with large_segment_size_mb and the limits on pinned sizes, as in 2.13."""


def parse(text: str, dialect: Dialect) -> AllocatorSettings:
    """Raises the RuntimeError or ValueError that torch_npu raises."""
    if dialect is Dialect.LEGACY:
        return legacy.parse(text)
    return c10.parse(text, extended=dialect is Dialect.C10_EXTENDED)


def from_environment(environment: Mapping[str, str], dialect: Dialect) -> AllocatorSettings:
    if dialect is Dialect.LEGACY or SHARED_VARIABLE not in environment:
        return parse(environment.get(NPU_VARIABLE, ""), dialect)
    if NPU_VARIABLE in environment:
        raise RuntimeError(f"{NPU_VARIABLE} and {SHARED_VARIABLE} are both set: set only one")
    return parse(environment[SHARED_VARIABLE], dialect)

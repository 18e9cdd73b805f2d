"""How large a block and a segment are, for a request and the settings."""

from ...device.memory import round_up
from ..alloc_conf.settings import MB, AllocatorSettings
from .segments import MIN_BLOCK

_LARGEST_SMALL_BLOCK = MB
_SMALL_SEGMENT = 2 * MB
_SMALLEST_BLOCK_WITH_OWN_SEGMENT = 10 * MB
_SEGMENT_STEP = 2 * MB
_HUGE_PAGE = 1024 * MB


class Sizing:
    def __init__(self, settings: AllocatorSettings, padding: int) -> None:
        self._padding = padding
        self._settings = settings

    def block_size(self, requested: int) -> int:
        size = requested + self._padding
        divisions = self._settings.divisions_for(size)
        if divisions > 1 and size > MIN_BLOCK * divisions:
            power_below = 1 << (size.bit_length() - 1)
            return round_up(size, power_below // divisions)
        return round_up(size, MIN_BLOCK)

    def is_small(self, size: int) -> bool:
        return size <= _LARGEST_SMALL_BLOCK

    def is_oversize(self, size: int) -> bool:
        limit = self._settings.max_split_size_mb
        return limit is not None and size >= limit * MB

    def segment_size(self, size: int) -> int:
        if self.is_small(size):
            return _SMALL_SEGMENT
        if self._settings.page_size:
            return round_up(size, _HUGE_PAGE)
        if size < _SMALLEST_BLOCK_WITH_OWN_SEGMENT:
            return self._settings.large_segment_size_mb * MB
        return round_up(size, _SEGMENT_STEP)

    def page_size(self, size: int) -> int:
        """The step by which an expandable segment grows."""
        if self.is_small(size):
            return _SMALL_SEGMENT
        if self._settings.page_size:
            return _HUGE_PAGE
        return (self._settings.segment_size_mb or self._settings.large_segment_size_mb) * MB

    def alignment(self, size: int) -> int:
        aligned = self._settings.expandable_segments and size >= _SEGMENT_STEP
        return max(self._settings.base_addr_aligned_kb * 1024, 1) if aligned else 1

    def may_serve(self, block_size: int, size: int) -> bool:
        """An oversize block is kept for oversize requests of nearly its size."""
        if not self.is_oversize(size):
            return not self.is_oversize(block_size)
        return block_size < size + self._settings.max_non_split_rounding_mb * MB

    def should_split(self, block_size: int, size: int) -> bool:
        rest = block_size - size
        if self.is_small(size) or self._settings.expandable_segments:
            return rest >= MIN_BLOCK
        return rest > _LARGEST_SMALL_BLOCK and not self.is_oversize(size)

"""An expandable segment through long programs, against a plain model of its pages."""

import itertools
import random

import pytest

from npu_cts.suites.allocators.conf import MB, allocate, current, only

pytestmark = pytest.mark.npu

PAGE, STEPS = 20 * MB, 400
FAR = 1 << 50


class Pages:
    """All that it knows is which pages are mapped, and where the live blocks are, from the segment's start."""

    def __init__(self):
        self.mapped, self.live = set(), {}

    def gaps(self):
        edges = [0, *(edge for start, size in sorted(self.live.items()) for edge in (start, start + size)), FAR]
        return [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start < end]

    def free_blocks(self):
        """Each as (size, start, size with the unmapped pages that follow it)."""
        blocks = []
        for start, end in self.gaps():
            pages = range(start // PAGE, min(-(-end // PAGE), max(self.mapped, default=0) + 2))
            runs = [(is_mapped, next(run)) for is_mapped, run in itertools.groupby(pages, self.mapped.__contains__)]
            edges = [start, *(page * PAGE for _, page in runs[1:]), end, end]
            blocks += [
                (edges[at + 1] - edges[at], edges[at], edges[at + 2] - edges[at])
                for at, (is_mapped, _) in enumerate(runs)
                if is_mapped
            ]
        return blocks

    def allocate(self, size):
        if fitting := sorted(each for each in self.free_blocks() if each[0] >= size):
            # The best fit is passed over while the next one has less room to grow.
            pairs = itertools.pairwise([*fitting, (0, 0, FAR)])
            start = next(block[1] for block, following in pairs if following[2] >= block[2])
        else:
            start = next(start for start, end in self.gaps() if end - start >= size)
        self.live[start] = size
        self.mapped |= self.pages_of(start, size)
        return start

    def empty_cache(self):
        self.mapped = {page for block in self.live.items() for page in self.pages_of(*block)}

    @staticmethod
    def pages_of(start, size):
        return set(range(start // PAGE, (start + size - 1) // PAGE + 1))


def follow_the_model(npu, grain):
    choices, model = random.Random(grain), Pages()
    # It stays, so that the segment does.
    first = allocate(npu, 10 * MB)
    origin, tensors = first.data_ptr() - model.allocate(10 * MB), {}
    for step in range(STEPS):
        if (chance := choices.random()) < 0.15:
            npu.empty_cache()
            model.empty_cache()
        elif chance < 0.15 + len(tensors) / 25:
            start = choices.choice(sorted(tensors))
            del tensors[start], model.live[start]
        else:
            size = max(choices.randint(0, choices.choice([12, 30, 70]) * MB) // grain * grain, 2 * MB, grain)
            start = model.allocate(size)
            tensors[start] = allocate(npu, size)
            assert tensors[start].data_ptr() - origin == start, f"the place of {size} bytes, at step {step}"

        blocks = [block for segment in npu.memory_snapshot() for block in segment["blocks"]]
        free = sorted((each["size"], each["address"] - origin) for each in blocks if each["state"] == "inactive")
        assert free == sorted(each[:2] for each in model.free_blocks()), f"the free blocks after step {step}"
        assert current(npu, "reserved_bytes") == len(model.mapped) * PAGE, f"the pages after step {step}"


@pytest.mark.parametrize("grain", [512, MB, 10 * MB])
@pytest.mark.npu_requirement("allocator.expandable")
def test_each_block_has_its_place_and_only_its_pages_are_mapped(npu_fresh, grain):
    npu_fresh(follow_the_model, grain, env=only("expandable_segments:True,base_addr_aligned_kb:0"))

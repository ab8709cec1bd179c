"""Keeps the results of fixed blocks that are likely to be needed again."""

from collections import OrderedDict, defaultdict
from collections.abc import Container

import torch

from shardinit.torch._tape._blocks import Block
from shardinit.torch._tape._steps import Step, View

Written = dict[View, torch.Tensor]
_Name = tuple[Step, int]  # a block's step, and the number of its first row

# Enough for the blocks that the next piece of a result, or the next tensor, begins in.
_RECENT_BYTES = 2**22

# Code that reads across the blocks, as through a transpose, needs each for every piece. So once a
# step has been computed this many times over for small parts of its blocks, they are all kept.
_MOST_WASTE = 4


class BlockCache:
    """For one thread."""

    def __init__(self) -> None:
        self._recent: OrderedDict[_Name, Written] = OrderedDict()
        self._recent_bytes = 0
        self._kept: dict[_Name, Written] = {}
        self._wasted: dict[Step, float] = defaultdict(float)

    def for_another_thread(self) -> "BlockCache":
        """It shares the blocks that are all kept."""
        other = BlockCache()
        other._kept = self._kept
        return other

    def get(self, step: Step, block: Block) -> Written | None:
        name = step, block.numbers.offset
        return self._kept.get(name) or self._recent.get(name)

    def add(self, step: Step, block: Block, written: Written, waste: float) -> None:
        """`waste` is the block's share of its step if little of it was needed, and otherwise 0."""
        name = step, block.numbers.offset
        self._wasted[step] += waste
        if self._wasted[step] > _MOST_WASTE:
            self._kept[name] = written
            return
        self._recent[name] = written
        self._recent_bytes += _bytes_of(written)
        while self._recent_bytes > _RECENT_BYTES and len(self._recent) > 1:
            self._recent_bytes -= _bytes_of(self._recent.popitem(last=False)[1])

    def keep_only(self, steps: Container[Step]) -> None:
        for blocks in (self._recent, self._kept):
            for name in [name for name in blocks if name[0] not in steps]:
                del blocks[name]
        self._recent_bytes = sum(map(_bytes_of, self._recent.values()))


def _bytes_of(written: Written) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in written.values())

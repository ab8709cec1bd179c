"""Keeps the results of the latest fixed blocks."""

from collections import OrderedDict

import torch

from shardinit.torch._tape._blocks import Block
from shardinit.torch._tape._steps import Step, View

Written = dict[View, torch.Tensor]

# Enough for the blocks that the next piece of a result, or the next tensor, begins in.
MOST_BYTES = 2**22


class BlockCache:
    """For one thread."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[tuple[Step, int], Written] = OrderedDict()
        self._nbytes = 0

    def get(self, step: Step, block: Block) -> Written | None:
        return self._blocks.get((step, block.numbers.offset))

    def add(self, step: Step, block: Block, written: Written) -> None:
        self._blocks[step, block.numbers.offset] = written
        self._nbytes += _bytes_of(written)
        while self._nbytes > MOST_BYTES and len(self._blocks) > 1:
            self._nbytes -= _bytes_of(self._blocks.popitem(last=False)[1])


def _bytes_of(written: Written) -> int:
    return sum(tensor.untyped_storage().nbytes() for tensor in written.values())

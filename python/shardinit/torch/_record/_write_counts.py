"""Shows that a memory was written behind a session's back, as by another thread.

Autograd counts each tensor's writes, and views share the count. We keep the counts that the
recorded writes explain, so any other count means a write that we missed.
"""

import torch

from shardinit.torch._compat import _tensors
from shardinit.torch._tape._steps import Attachment, Memory


class Writes(Attachment):
    __slots__ = ("counts", "is_checked", "last_in_plain_code")

    def __init__(self) -> None:
        self.counts, self.is_checked, self.last_in_plain_code = {0}, True, -1

    def explain(self, tensor: torch.Tensor) -> bool:
        return not self.is_checked or _tensors.version(tensor) in self.counts

    def expect(self, tensor: torch.Tensor) -> None:
        """Before a recorded write."""
        if (count := _tensors.version(tensor)) in self.counts or not self.is_checked:
            self.counts.add(count + 1)

    def admit(self, tensor: torch.Tensor, old: Memory | None = None) -> None:
        """For a tensor that brings a count of its own, which must not pass for another's. If it
        comes from an `old` memory, the tensors there go on sharing that count."""
        if old is not None:
            Writes.of(old).counts |= self.counts
            self.counts = Writes.of(old).counts
        self.counts.add(count := max(self.counts) + 1000)
        if not tensor.is_inference():
            _tensors.set_versions({tensor: count})

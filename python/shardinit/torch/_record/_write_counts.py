"""Shows that a memory was written behind a session's back, as by another thread.

Autograd counts each tensor's writes, and views share the count. We keep the counts that the
recorded writes explain, so any other count means a write that we missed.
"""

from dataclasses import dataclass, field

import torch

from shardinit.torch._compat import _tensors
from shardinit.torch._tape._steps import Attachment, Memory


@dataclass
class Writes(Attachment):
    counts: set[int] = field(default_factory=lambda: {0})
    is_checked: bool = True
    last_in_plain_code: int = -1

    def explain(self, tensor: torch.Tensor) -> bool:
        return not self.is_checked or _tensors.version(tensor) in self.counts

    def expect(self, tensor: torch.Tensor) -> None:
        """Before a recorded write."""
        if self.explain(tensor):
            self.counts.add(_tensors.version(tensor) + 1)

    def admit(self, tensor: torch.Tensor, old: Memory | None = None) -> None:
        """For a tensor that brings a count of its own, which must not pass for another's. If it
        comes from an `old` memory, the tensors there go on sharing that count."""
        if old is not None:
            Writes.of(old).counts |= self.counts
            self.counts = Writes.of(old).counts
        self.counts.add(count := max(self.counts) + 1000)
        if not tensor.is_inference():
            _tensors.set_versions({tensor: count})

"""Lets initialization code work on a sharded tensor as on the whole."""

import torch

from shardinit.torch._compat import _tensors
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._record import _initial_values
from shardinit.torch._record._function_mode import FunctionMode
from shardinit.torch._record._places import META
from shardinit.torch._tape import _steps
from shardinit.torch._tape._faults import Fault
from shardinit.torch._tape._steps import Copy, Unknown


class StandIn:
    """A meta tensor of the global shape, which the code gets in a sharded tensor's place.

    Code may also write a DTensor's local shard. From then on the shard alone counts, and DTensor
    does the work.
    """

    def __init__(self, entry: TensorEntry, functions: FunctionMode) -> None:
        self._entry, self._functions = entry, functions
        storages = functions.storages
        whole = torch.empty(entry.shape, dtype=entry.local.dtype, device=META)
        self.whole, self.local = storages.add(whole, entry.place), storages.add(entry.local)
        storages.given.update((self.whole.memory, self.local.memory))
        functions.stand_ins[id(entry.tensor)] = entry.tensor, whole
        self._tensor = whole
        self._copied_at: int | None = None  # how many writes the whole had then
        self.is_local = False
        if _tensors.is_dtensor(entry.tensor):
            functions.dtensors[self.local.memory, self.local.layout, entry.shape] = entry.tensor
            storages.before_use[self.local.memory] = self._before_local_use
        else:
            _steps.append(Unknown(self.local, Fault.SHARD_THROUGH_ALIAS))

    def _before_local_use(self, is_write: bool) -> None:
        if self.is_local:
            return
        whole, local = self.whole, self.local
        local.memory.name, local.memory.ignored_writes = whole.memory.name, None
        if self._copied_at != len(whole.memory.writes):
            self._copied_at = len(whole.memory.writes)
            assert self._entry.shard is not None
            for own, part in _initial_values.shard_parts(whole, local, self._entry.shard):
                _steps.append(Copy(own, part))
        local.memory.ignored_writes = whole.memory.ignored_writes
        if is_write and whole.memory.ignored_writes is None:
            self.is_local = True
            self._functions.storages.before_use[whole.memory] = self._refuse
            stand_ins = self._functions.stand_ins
            for alias in [key for key, (_, whole) in stand_ins.items() if whole is self._tensor]:
                del stand_ins[alias]

    def _refuse(self, is_write: bool) -> None:
        raise ValueError(
            f"the model's code uses a view of all of {self._entry.name!r} after writing its local "
            "shard: work on one or the other"
        )

    def check(self, start: int) -> None:
        """Raises if code has written the shard's own memory, and not the stand-in."""
        if not _tensors.is_dtensor(self._entry.tensor) and _steps.was_written(self.local, start):
            fault = Fault.SHARD_THROUGH_ALIAS.value
            raise ValueError(f"the code that initializes {self._entry.name!r} {fault}")

"""Lets initialization code work on a sharded tensor as on the whole."""

import torch

from shardinit.torch import _compat
from shardinit.torch._model._inventory import TensorEntry
from shardinit.torch._record._function_mode import FunctionMode
from shardinit.torch._record._storages import META
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import row_major
from shardinit.torch._tape import _steps
from shardinit.torch._tape._steps import Copy, Unknown

_BEHIND_ITS_BACK = "reaches the memory of a shard through another tensor: use the parameter itself"


class StandIn:
    """A meta tensor of the global shape, which the code gets in a sharded tensor's place.

    Code may also write a DTensor's local shard. From then on the shard alone counts, and DTensor
    does the work.
    """

    def __init__(self, entry: TensorEntry, disguise: FunctionMode, device: torch.device) -> None:
        self._entry, self._disguise = entry, disguise
        storages = disguise.storages
        whole = torch.empty(entry.shape, dtype=entry.local.dtype, device=META)
        self.whole, self.local = storages.add(whole, device), storages.add(entry.local, device)
        storages.given.update((self.whole.memory, self.local.memory))
        disguise.stand_ins[id(entry.tensor)] = entry.tensor, whole
        self._tensor = whole
        self._copied_at: int | None = None  # how many writes the whole had then
        self.is_local = False
        if _compat.is_dtensor(entry.tensor):
            storages.before_use[self.local.memory] = self._before_local_use
        else:
            _steps.append(Unknown(self.local, _BEHIND_ITS_BACK))

    def _before_local_use(self, is_write: bool) -> None:
        if self.is_local:
            return
        whole, local = self.whole, self.local
        local.memory.name, local.memory.is_closed = whole.memory.name, False
        if self._copied_at != len(whole.memory.writes):
            self._copied_at = len(whole.memory.writes)
            assert self._entry.shard is not None
            order = row_major(local.layout.shape)
            for part in self._entry.shard.parts:
                for positions, index in _layouts.translate(part, order, local.layout):
                    _steps.append(
                        Copy(local._replace(layout=positions), whole._replace(layout=index))
                    )
        local.memory.is_closed = whole.memory.is_closed
        if is_write and not whole.memory.is_closed:
            self.is_local = True
            self._disguise.storages.before_use[whole.memory] = self._refuse
            stand_ins = self._disguise.stand_ins
            for each in [key for key, (_, whole) in stand_ins.items() if whole is self._tensor]:
                del stand_ins[each]

    def _refuse(self, is_write: bool) -> None:
        raise ValueError(
            f"the model's code uses a view of all of {self._entry.name!r} after writing its local "
            "shard: work on one or the other"
        )

    def check(self, start: int) -> None:
        """Raises if code has written the shard's memory since, and the stand-in knows nothing."""
        if not _compat.is_dtensor(self._entry.tensor) and _steps.was_written(self.local, start):
            raise ValueError(f"the code that initializes {self._entry.name!r} {_BEHIND_ITS_BACK}")

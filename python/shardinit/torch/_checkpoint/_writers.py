"""The processes that write one checkpoint together."""

import contextlib
import datetime
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from shardinit.torch._checkpoint._safetensors import WeightsFile

Result = TypeVar("Result")

# A rank that has no file waits for all the others' writes.
_PATIENCE = datetime.timedelta(days=1)


class Writers:
    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.count = 1 if group is None else dist.get_world_size(group)

    def gather(self, step: Callable[[], Result]) -> list[Result]:
        """Each rank's result of the step. If it fails on one, it fails on all, and none waits."""
        if self._group is None:
            return [step()]
        outcomes: list[Any] = [None] * self.count
        try:
            result = step()
        except Exception as error:
            failure = f"rank {self.rank} could not write the checkpoint: {error}"
            dist.all_gather_object(outcomes, (None, failure), self._group)
            raise
        dist.all_gather_object(outcomes, (result, None), self._group)
        for _, failed in outcomes:
            if failed is not None:
                raise OtherRankError(failed)
        return [result for result, _ in outcomes]

    def from_first(self, step: Callable[[], Result]) -> Result:
        """Rank 0 does the step, and all get its result."""
        results: list[Any] = self.gather(step if self.rank == 0 else lambda: None)
        first: Result = results[0]
        return first

    def share(self, files: Sequence[WeightsFile]) -> list[WeightsFile]:
        """This rank's files. Each in turn goes to the rank that has the fewest bytes so far."""
        loads, own = [0] * self.count, []
        for file in files:
            rank = loads.index(min(loads))
            loads[rank] += file.nbytes
            if rank == self.rank:
                own.append(file)
        return own


class OtherRankError(RuntimeError):
    """Another rank has failed, and has raised the error itself."""


@contextlib.contextmanager
def joined(is_collective: bool) -> Iterator[Writers]:
    """All ranks of the default group, if there is one. They talk over Gloo, which needs no GPU."""
    if not (is_collective and dist.is_available() and dist.is_initialized()):
        yield Writers()
        return
    group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        yield Writers(group)
    finally:
        dist.destroy_process_group(group)

"""Ties the storages of all deferred models to the tape. Call it with PyTorch's hooks off."""

import functools
import weakref

import torch

from shardinit.torch._compat import _frames
from shardinit.torch._record._identities import identity_of
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._tape import _steps
from shardinit.torch._tape._steps import Memory, Moment, View

_EMPTIED = "_shardinit_emptied"  # an attribute of a real storage

published: weakref.WeakKeyDictionary[torch.UntypedStorage, Memory] = weakref.WeakKeyDictionary()


def all_memories() -> list[Memory]:
    """`keyrefs` copies in one step, so other threads may go on publishing."""
    storages = (reference() for reference in published.keyrefs())
    return [*filter(None, (published.get(alive) for alive in storages if alive is not None))]


def recorded_view(tensor: torch.Tensor) -> View | None:
    """Where a meta tensor of a deferred model lies on the tape."""
    memory = published.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
    return None if memory is None else view_in(memory, tensor)


def view_in(memory: Memory, tensor: torch.Tensor) -> View:
    dtype, is_conj, is_neg = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    if dtype != memory.dtype or is_conj or is_neg:
        memory.is_reinterpreted = True
    return View(memory, dtype, shared_layout_of(tensor), is_conj, is_neg)


def shared_layout_of(tensor: torch.Tensor) -> Layout:
    """A model has few layouts. One object for each is quicker to get, to compare and to keep."""
    return _layout(tensor.shape, tensor.stride(), tensor.storage_offset())


@functools.lru_cache(maxsize=1024)
def _layout(shape: torch.Size, strides: tuple[int, ...], offset: int) -> Layout:
    return Layout(tuple(shape), strides, offset)


def note_emptied(real: torch.Tensor, recorded: torch.Tensor) -> None:
    """Real, empty memory has been made in the place of a recorded tensor, as by `to_empty`."""
    if (view := recorded_view(recorded)) is not None:
        moment = Moment(view, _steps.now())
        setattr(real.untyped_storage(), _EMPTIED, moment)
        # FSDP moves an uneven shard to padded memory at once, so its module must know too.
        if (identity := identity_of(recorded)) is not None:
            identity.emptied, identity.is_emptied_to_load = moment, _frames.is_loading_checkpoint()


def before_emptying(real: torch.Tensor) -> Moment | None:
    moment: Moment | None = getattr(real.untyped_storage(), _EMPTIED, None)
    return moment


def forget_emptying(real: torch.Tensor) -> None:
    vars(real.untyped_storage()).pop(_EMPTIED, None)


def fake_address(storage: torch.UntypedStorage) -> int:
    """Code compares addresses to find ties, and on meta all are 0. No memory lies this high."""
    return (1 << 62) + (id(storage) << 12)

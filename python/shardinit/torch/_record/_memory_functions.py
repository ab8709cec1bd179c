"""The function mode's handlers for the calls that replace, locate or copy a tensor's memory."""

import copy
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardinit.torch._compat import _aten, _frames, _tensors
from shardinit.torch._record import _edit_keys, _published, _subclass, _too_early
from shardinit.torch._record._function_mode import GET_DATA, SET_DATA, FunctionMode, T, handles
from shardinit.torch._record._subclass import DeferredTensor
from shardinit.torch._sharding import _layouts, _shards, _wrappers
from shardinit.torch._sharding._shards import layout_of


@handles(SET_DATA, in_plain_code=True)
def _assign_data(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> None:
    old = self.storages.find(args[0])
    self.set_data(*args)
    if old is not None and _edit_keys.Provenance.of(old).is_in_model:
        _edit_keys.note_weights(args[:1])


@handles(GET_DATA)
def _data(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """`detach` shares autograd's count of writes, which shows those of other threads."""
    return args[0].detach() if args[0].is_meta and not is_lazy(args[0]) else func(*args)


@handles(_aten.CAN_TAKE_DATA)
def _can_take_data(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> bool:
    """Answers as for plain tensors, or a cast would replace a parameter and undo its ties."""
    if all(_subclass.has_own_memory(type(tensor)) for tensor in args):
        args = map(_subclass.plain_alias, args)
    return bool(func(*args))


@handles(T.data_ptr, in_plain_code=True)
def _address(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> int:
    address: int = func(*args)
    memory = self.storages.find(args[0]) if args[0].is_meta else None
    if memory is not None and _frames.is_writing_a_checkpoint():
        raise _too_early.UsedTooEarlyError("a checkpoint is being saved")
    return (
        address if memory is None else address + _published.fake_address(args[0].untyped_storage())
    )


@handles(T.__deepcopy__, in_plain_code=True)
def _deepcopy(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """PyTorch copies a real tensor through its storage, which no mode sees, and a meta one apart
    from the other views of its storage."""
    tensor, memo = args
    source = self.in_place_of(tensor)
    if _wrappers.has_inner_tensors(source):
        with self:  # PyTorch copies them while this mode is off, unless they are in the memo.
            for leaf in _wrappers.leaves(source):
                copy.deepcopy(leaf, memo)
    is_ours = type(source) is torch.Tensor or isinstance(source, DeferredTensor)
    if not is_ours or source.layout != torch.strided or not tensor.is_leaf:
        return func(source, memo)
    if isinstance(tensor, torch.nn.Parameter):
        made = source.detach().clone()  # Eagerly too, a parameter's copy has memory of its own.
    else:
        made = _on_copied_storage(source.detach(), memo)
    if source.shape != _shards.local_of(tensor).shape or _tensors.is_dtensor(tensor):
        # The copy is of the whole that stands in for a shard, so it gets none of its marks.
        made = torch.nn.Parameter(made, False) if isinstance(tensor, torch.nn.Parameter) else made
        return made.requires_grad_(tensor.requires_grad)
    if isinstance(tensor, DeferredTensor):
        made = self.as_recorded(made)
        made.__class__ = type(tensor)
    vars(made).update(copy.deepcopy(vars(tensor), memo))
    return made.requires_grad_(tensor.requires_grad)


def _on_copied_storage(tensor: torch.Tensor, memo: dict[Any, Any]) -> torch.Tensor:
    storage = tensor.untyped_storage()
    key = "storage", id(storage), tensor.dtype
    count = storage.nbytes() // tensor.itemsize
    if key not in memo:
        is_all = count == tensor.numel() and _layouts.is_nested(layout_of(tensor))
        copied = (tensor if is_all else tensor.as_strided((count,), (1,), 0)).clone()
        memo[key] = copied, storage  # Keeping the storage keeps its id.
    return _shards.at(memo[key][0], layout_of(tensor)).detach()

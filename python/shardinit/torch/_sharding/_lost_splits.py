"""Refuses a fill of a tensor that lies in a shard's memory, but does not know the shard's split.

Megatron and DeepSpeed keep a split on the parameter object, so its `.data` has none, and no slice
has a mark. Such a tensor would be filled as a whole, and the ranks would get equal values.
"""

import torch

from shardinit import Constant, Distribution
from shardinit.torch._compat import _tensors
from shardinit.torch._sharding import _layouts, _shards, _tensor_parallel, _zero


def refuse_if_lost(tensor: torch.Tensor, dist: Distribution) -> None:
    """For a tensor that `shard_of` takes to be all there is."""
    if tensor.layout != torch.strided or isinstance(tensor, torch.nn.Parameter):
        return
    if tensor.shape == (0,) and _zero.is_zero_loaded() and _tensors.has_other_holders(tensor):
        raise ValueError(
            "this empty tensor may be the .data of a ZeRO-3 parameter, whose partition would "
            "stay as it is: fill the parameter itself"
        )
    elif not isinstance(dist, Constant) and (origin := _origin(tensor)) is not None:
        raise ValueError(
            f"this tensor of shape {tuple(tensor.shape)} {origin}, but does not know its part, "
            f"so ranks that have one key would get equal values: fill the parameter or the "
            f"marked tensor itself, or {_tensor_parallel.HOW_TO_MARK}"
        )


def refuse_if_gathered(tensor: torch.Tensor) -> None:
    """DTensor takes a slice along a sharded dimension from a gathered copy, yet calls it a view."""
    base = _tensors.base_of(tensor) if _tensors.is_dtensor(tensor) else None
    if base is None or not _tensors.is_dtensor(base):
        return
    own, bases = (_tensors.unwrap_dtensor(one) for one in (tensor, base))
    if type(own) is not type(bases) or own.untyped_storage() is not bases.untyped_storage():
        raise ValueError(
            f"this slice of shape {tuple(tensor.shape)} of a DTensor of shape {tuple(base.shape)} "
            "is a gathered copy, so filling it would leave that DTensor as it was: fill all of "
            "the DTensor, or write the slice in materialize's init_fn"
        )


def _origin(tensor: torch.Tensor) -> str | None:
    """Words for the shard that the tensor shares elements with, if there may be one."""
    if tensor.numel() == 0:
        return None
    for marked, (global_shape, _) in _shards.marks_on_storage(tensor).items():
        layout = _shards.layout_of(tensor).without_repeats()
        if marked.shape != global_shape and _layouts.overlap(layout, marked):
            return f"overlaps a marked shard of {global_shape}"
    if not _tensor_parallel.is_megatron_splitting():
        return None
    base = _tensors.base_of(tensor)
    if getattr(base, "tensor_model_parallel", False):
        return "is a view of a Megatron tensor-parallel parameter"
    if not isinstance(base, torch.nn.Parameter) and _tensors.has_other_holders(tensor):
        return "may be the .data of a Megatron tensor-parallel parameter"
    return None

"""Tensor parallelism, by the attributes that Megatron-Core and Transformer Engine set.

They are all that one parameter tells. `_megatron_splits` knows more, where there is a model to ask.
"""

import sys
from typing import Any

import torch
import torch.distributed as dist

SPLIT_FLAG = "tensor_model_parallel"
LAYER_ATTRIBUTES = frozenset({"tp_group", "tp_size"})
"""A layer that may split a weight without that flag has one of these."""
HOW_TO_MARK = "say which part it is with shardinit.torch.mark_shard(tensor, global_shape, index)"


def _megatron_state() -> Any:
    """The module that knows Megatron's process groups, if it has made them."""
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state is not None and state.model_parallel_is_initialized() else None


def is_megatron_splitting() -> bool:
    """Whether Megatron splits any weights over tensor-parallel ranks."""
    if (state := _megatron_state()) is None:
        return False
    dense = state.get_tensor_model_parallel_world_size()
    return bool(dense > 1 or state.get_expert_tensor_parallel_world_size() > 1)


def group_of(owner: object) -> Any:
    """A layer's tensor-parallel group. Megatron keeps it under a second name in the layers of
    Transformer Engine, which is not always told of it."""
    attributes = {} if owner is None else vars(owner)
    group = attributes.get("tp_group")
    return attributes.get("_tp_group") if group is None else group


def _place(tensor: torch.Tensor, owner: object) -> tuple[int, int]:
    """This rank's place in the group that splits the tensor, and that group's size."""
    if (group := group_of(owner)) is not None:
        return dist.get_rank(group), dist.get_world_size(group)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return 0, 1
    if (state := _megatron_state()) is not None:
        dense = state.get_tensor_model_parallel_rank(), state.get_tensor_model_parallel_world_size()
        expert = (
            state.get_expert_tensor_parallel_rank(),
            state.get_expert_tensor_parallel_world_size(),
        )
        # Experts have a group of their own, but are told apart only under expert parallelism.
        if not getattr(tensor, "allreduce", True):
            return expert
        if dense == expert or state.get_expert_model_parallel_world_size() > 1:
            return dense
    raise ValueError(f"it is tensor-parallel, but its process group is not known: {HOW_TO_MARK}")


def says_it_is_split(tensor: torch.Tensor) -> bool:
    return bool(vars(tensor).get(SPLIT_FLAG))


def is_unsplit_engine_layer(owner: object) -> bool:
    """Transformer Engine marks each weight as split along its rows, even in a layer that it does
    not split. Such a layer is replicated, or else Megatron has split it without telling it."""
    attributes = {} if owner is None else vars(owner)
    if "tp_size" not in attributes or "parallel_mode" not in attributes:
        return False
    # Megatron clears the mode of a shared expert that is split, to do the communication itself.
    has_no_mode = attributes["parallel_mode"] is None and "_tp_group" not in attributes
    return bool(attributes["tp_size"] == 1 or has_no_mode)


def split_of(
    tensor: torch.Tensor, owner: torch.nn.Module | None
) -> tuple[tuple[int, ...], tuple[Any, ...]] | None:
    """The global shape and the index of a tensor-parallel parameter."""
    if is_unsplit_engine_layer(owner):
        _check_not_a_split_expert(tensor, owner)
        return None
    if not getattr(tensor, SPLIT_FLAG, False):
        if owner is not None and "tp_group" in vars(owner):
            _check_not_split(tensor, owner)
        return None
    if owner is None and hasattr(tensor, "sequence_parallel"):
        return None  # Megatron gives this attribute to replicated weights alone.
    rank, size = _place(tensor, owner)
    if size == 1:
        return None
    dim, stride = getattr(tensor, "partition_dim", None), getattr(tensor, "partition_stride", 1)
    if dim is None or not 0 <= dim < tensor.dim() or tensor.shape[dim] % stride:
        raise ValueError(
            f"partition_dim {dim} and partition_stride {stride} do not describe a split of shape "
            f"{tuple(tensor.shape)}: {HOW_TO_MARK}"
        )
    # The unsplit tensor is `stride` matrices end to end, and each of them is split.
    width = tensor.shape[dim] // stride
    starts = [(matrix * size + rank) * width for matrix in range(stride)]
    shape = [extent * size if d == dim else extent for d, extent in enumerate(tensor.shape)]
    return tuple(shape), (*[slice(None)] * dim, [slice(at, at + width) for at in starts])


def _check_not_split(tensor: torch.Tensor, owner: Any) -> None:
    """With `perform_initialization=False`, Megatron leaves its weights without their attributes."""
    splits = any(name.endswith("_per_partition") for name in vars(owner))
    is_weight = tensor is getattr(owner, "weight", None)
    if splits and is_weight and _place(tensor, owner)[1] > 1:
        raise ValueError(
            f"{type(owner).__name__} splits it, but it does not say how: build the model with "
            f"perform_initialization=True, or {HOW_TO_MARK}"
        )


def _check_not_a_split_expert(tensor: torch.Tensor, owner: Any) -> None:
    is_expert = "num_gemms" in vars(owner) or not getattr(tensor, "allreduce", True)
    if not is_expert or not isinstance(tensor, torch.nn.Parameter):
        return
    if (group := group_of(owner)) is not None:
        size = dist.get_world_size(group)
    else:
        state = _megatron_state()
        size = 1 if state is None else state.get_expert_tensor_parallel_world_size()
    if size > 1:
        raise ValueError(
            f"Megatron splits experts over {size} tensor-parallel ranks, but "
            f"{type(owner).__name__} does not say how: {HOW_TO_MARK}"
        )

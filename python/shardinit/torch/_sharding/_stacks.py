"""How Megatron-Core and DeepSpeed split their parameters, read off what they attach to them."""

import sys
from typing import Any

import torch
import torch.distributed as dist

_HOW_TO_MARK = "say which part it is with shardinit.torch.mark_shard(tensor, global_shape, index)"


def zero_partition(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's flat range of a ZeRO-3 parameter, which is itself empty between uses."""
    partition: torch.Tensor | None = getattr(tensor, "ds_tensor", None)
    return partition


def is_zero_loaded() -> bool:
    return "deepspeed.runtime.zero.partition_parameters" in sys.modules


def is_gathered(tensor: torch.Tensor) -> bool:
    """Whether ZeRO-3 has the whole parameter here, beside the partition."""
    return zero_partition(tensor) is not None and tensor.numel() > 0


def zero_range(tensor: Any) -> tuple[tuple[int, ...], int]:
    """The global shape, and the offset of the partition."""
    partition = tensor.ds_tensor
    if (
        partition.numel() != partition.ds_numel
        or partition.dtype != tensor.dtype
        or getattr(partition, "final_location", None) is not None
        or getattr(tensor, "ds_secondary_tensor", None) is not None
    ):
        raise ValueError(
            "its ZeRO-3 partition is on NVMe, quantized or held twice (hpZ), and cannot be filled "
            "in place: initialize the model without those options, and save a checkpoint"
        )
    return tuple(tensor.ds_shape), dist.get_rank(tensor.ds_process_group) * partition.numel()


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


def _tensor_parallel_place(tensor: torch.Tensor, owner: Any) -> tuple[int, int]:
    """This rank's place in the group that splits the tensor, and that group's size."""
    if (group := getattr(owner, "tp_group", None)) is not None:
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
    raise ValueError(f"it is tensor-parallel, but its process group is not known: {_HOW_TO_MARK}")


def says_it_is_split(tensor: torch.Tensor) -> bool:
    return bool(vars(tensor).get("tensor_model_parallel"))


def megatron_split(
    tensor: torch.Tensor, owner: torch.nn.Module | None
) -> tuple[tuple[int, ...], tuple[Any, ...]] | None:
    """The global shape and the index of a tensor-parallel parameter."""
    if not getattr(tensor, "tensor_model_parallel", False):
        if owner is not None and "tp_group" in vars(owner):
            _check_not_split(tensor, owner)
        return None
    rank, size = _tensor_parallel_place(tensor, owner)
    if size == 1:
        return None
    dim, stride = getattr(tensor, "partition_dim", None), getattr(tensor, "partition_stride", 1)
    if dim is None or not 0 <= dim < tensor.dim() or tensor.shape[dim] % stride:
        raise ValueError(
            f"partition_dim {dim} and partition_stride {stride} do not describe a split of shape "
            f"{tuple(tensor.shape)}: {_HOW_TO_MARK}"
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
    if splits and is_weight and _tensor_parallel_place(tensor, owner)[1] > 1:
        raise ValueError(
            f"{type(owner).__name__} splits it, but it does not say how: build the model with "
            f"perform_initialization=True, or {_HOW_TO_MARK}"
        )


def is_numbered_locally(path: str, child: torch.nn.Module) -> bool:
    """Whether this is a Megatron layer, or a set of experts, that other ranks give the same names.

    Each pipeline stage counts its layers from 0, and each expert-parallel rank its experts.
    """
    attributes = vars(child)
    if "layer_number" in attributes and (name := path.rpartition(".")[2]).isdigit():
        from_megatron = any(each.__module__.startswith("megatron.") for each in type(child).__mro__)
        return from_megatron and attributes["layer_number"] != int(name) + 1
    experts = attributes.get("local_expert_indices")
    return isinstance(experts, list) and experts[:1] not in ([], [0])

"""How DeepSpeed's ZeRO-3 splits a parameter, read off what it attaches to it."""

import sys
from typing import Any

import torch
import torch.distributed as dist

PARTITION = "ds_tensor"


def zero_partition(tensor: torch.Tensor) -> torch.Tensor | None:
    """This rank's flat range of a ZeRO-3 parameter, which is itself empty between uses."""
    partition: torch.Tensor | None = getattr(tensor, PARTITION, None)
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
    # MiCS splits a parameter over a smaller group, and the other groups hold replicas.
    group = getattr(getattr(tensor, "comm", None), "param_shard_group", tensor.ds_process_group)
    return tuple(tensor.ds_shape), dist.get_rank(group) * partition.numel()

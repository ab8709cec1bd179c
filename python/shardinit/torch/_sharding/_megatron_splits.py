"""How a Megatron-Core model's weights are split, as its own checkpoints say.

A parameter's attributes leave out the sections of a fused weight, and under Transformer Engine
they are often wrong. A module's `sharded_state_dict` is what Megatron trusts to reshard a model.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import Module

from shardinit.torch._compat import _modules, _tensors
from shardinit.torch._sharding import _shards, _tensor_parallel, _zero
from shardinit.torch._sharding._shards import Shard
from shardinit.torch._sharding._tensor_parallel import HOW_TO_MARK

Piece = Any
"""Megatron's `ShardedTensor`: a block of a tensor in a checkpoint, with its `data`."""


class Splits:
    """Asks the modules once, and then gives each tensor's shard."""

    def __init__(self, named: Sequence[tuple[str, Module]]) -> None:
        self._shards: dict[int, Shard] = {}
        self._whole: dict[int, Module] = {}  # with the innermost module that says so
        self._fused_experts: set[int] = set()
        self._group: Any = None  # the tensor-parallel group of the outermost module that has one
        askable = [(path, module) for path, module in named if _can_be_asked(module)]
        if not askable or not dist.is_initialized():
            return
        groups = (_tensor_parallel.group_of(module) for _, module in named)
        self._group = next((group for group in groups if _is_several(group)), None)
        for _, module in askable:
            self._add_fused_experts(module)
        if self._group is None and not _tensor_parallel.is_megatron_splitting():
            return
        # Megatron takes all within a plain PyTorch container to be replicated, so its word that a
        # tensor is whole does not end the search.
        for path, module in askable:
            held = {id(weight) for weight in module.parameters()} - self._fused_experts
            if held and held.isdisjoint(self._shards):
                self._ask(path, module)

    def shard_of(self, tensor: torch.Tensor, owner: Module) -> Shard | None:
        """As `_shards.shard_of`, with what the modules have said."""
        is_plain = id(tensor) not in self._shards and _shards.is_plainly_whole(tensor, owner)
        if not is_plain and _shards.has_mark(tensor):
            return _shards.shard_of(tensor, owner)
        if getattr(tensor, "is_gtp_weight_remat", False):
            raise ValueError(
                "generalized tensor parallelism has split and padded it again: initialize the "
                "model without that, and save a checkpoint"
            )
        if is_plain:
            return None
        if _tensors.is_dtensor(tensor) or _zero.zero_partition(tensor) is not None:
            self._check_sharded_once(tensor, owner)
        elif id(tensor) in self._shards:
            return self._shards[id(tensor)]
        elif self._is_surely_whole(tensor, owner):
            return None
        return _shards.shard_of(tensor, owner)

    def _is_surely_whole(self, tensor: torch.Tensor, owner: Module) -> bool:
        """Megatron also calls a tensor whole that it does not know, so this needs more proof."""
        if id(tensor) not in self._whole:
            return False
        if _tensor_parallel.is_unsplit_engine_layer(owner):
            return True
        group = _tensor_parallel.group_of(self._whole[id(tensor)])
        has_no_group = _tensor_parallel.group_of(owner) is None
        return has_no_group and group is not None and not _is_several(group)

    def is_described(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._shards

    def is_fused_experts(self, tensor: torch.Tensor) -> bool:
        """Whether its shard, and not its name, says which experts it has."""
        return id(tensor) in self._fused_experts

    def _ask(self, path: str, module: Any) -> None:
        pieces: dict[torch.Tensor, list[Piece]] = defaultdict(list)
        try:
            # That group decides only which replica is saved, and Megatron may not know it.
            entries = module.sharded_state_dict(
                prefix="", sharded_offsets=(), metadata={"dp_cp_group": dist.group.WORLD}
            )
            for entry in entries.values():
                if (tensor := _parameter_of(entry)) is not None and id(tensor) not in self._shards:
                    pieces[tensor] += _pieces_of(entry)
        except Exception as error:  # It is the model's code, which may need what is not here yet.
            if all(map(_shards.has_mark, module.parameters())):
                return
            raise ValueError(
                f"sharded_state_dict of {path or 'the model'!r} fails, so it is not known how its "
                f"weights are split: mend that method, or for each {HOW_TO_MARK}"
            ) from error
        for tensor, its_pieces in pieces.items():
            shard = _shard_from(tuple(tensor.shape), its_pieces)
            if shard is not None and shard.global_shape != shard.local_shape:
                self._shards[id(tensor)] = shard
            elif shard is not None:
                self._whole[id(tensor)] = module

    def _add_fused_experts(self, module: Any) -> None:
        """`GroupedMLP` keeps all its experts in two matrices, which it views in three dimensions.
        Its checkpoint has transposed copies, which do not tell where they come from."""
        own = _modules.parameters(module)
        if own.keys() != {"weight1", "weight2"} or "num_local_experts" not in vars(module):
            return
        experts, hidden = module.num_local_experts, module.config.hidden_size
        width = own["weight2"].shape[0] // experts
        gates = 2 if module.config.gated_linear_unit else 1
        groups = {"expert": module.ep_group, "width": module.tp_group}
        count = math.prod(group.size() for group in groups.values())
        if count == 1:
            return
        views = {
            "weight1": ({"expert": experts, "hidden": hidden, "gate": gates, "width": width}, 1),
            "weight2": ({"expert": experts, "width": width, "hidden": hidden}, 0),
        }
        for name, (sizes, dim) in views.items():
            viewed_shape, held = [], []
            for axis, size in sizes.items():
                rank, ranks = (
                    (groups[axis].rank(), groups[axis].size()) if axis in groups else (0, 1)
                )
                viewed_shape.append(size * ranks)
                held.append([range(rank * size, (rank + 1) * size)])
            parts = Shard.of_segments(tuple(viewed_shape), tuple(sizes.values()), held).parts
            local = tuple(own[name].shape)
            shape = tuple(size * count if d == dim else size for d, size in enumerate(local))
            self._shards[id(own[name])] = Shard(shape, local, parts)
            self._fused_experts.add(id(own[name]))

    def _check_sharded_once(self, tensor: Any, owner: Module) -> None:
        """FSDP and ZeRO take a tensor-parallel slice for the whole, unless their mesh has both."""
        group = _tensor_parallel.group_of(owner)
        says_so = _tensor_parallel.says_it_is_split(tensor)
        says_so &= not _tensor_parallel.is_unsplit_engine_layer(owner)
        if group is None and says_so:
            group = self._group
        if not _is_several(group) or not (says_so or _has_split_weight(owner, tensor)):
            return
        ranks = tensor.device_mesh.mesh.flatten().tolist() if _tensors.is_dtensor(tensor) else []
        if not set(dist.get_process_group_ranks(group)) <= set(ranks):
            raise ValueError(
                "it is a tensor-parallel slice that FSDP or ZeRO has sharded again, and all slices "
                "would be equal: materialize the model before it is wrapped"
            )


def constructors_cut(tensor: torch.Tensor, owner: Module) -> Shard | None:
    """The slice that Megatron keeps of a whole weight that it has drawn, which is what the
    attributes say."""
    try:
        return _shards.shard_of(tensor, owner)
    except ValueError:
        return None


def _can_be_asked(module: Module) -> bool:
    """A whole language model adds only its ties to what its children say, and fails on some."""
    kind = type(module)
    return hasattr(kind, "sharded_state_dict") and not hasattr(
        kind, "shared_embedding_or_output_weight"
    )


def _is_several(group: Any) -> bool:
    return isinstance(group, dist.ProcessGroup) and group.size() > 1


def _has_split_weight(owner: Module, tensor: torch.Tensor) -> bool:
    """For a tensor that has lost its attributes, as `fully_shard` makes it."""
    attributes = vars(owner)
    splits = any(name.endswith("_per_partition") for name in attributes)
    splits |= attributes.get("parallel_mode") is not None
    splits |= bool(attributes.get("explicit_expert_comm"))
    return splits and tensor.dim() > 1


def _parameter_of(entry: Any) -> torch.Tensor | None:
    """The parameter that an entry saves. A fused one may be saved as several views."""
    data = getattr(entry, "data", None)
    if isinstance(data, torch.nn.Parameter):
        return None if _tensors.is_dtensor(data) else data
    base = _tensors.base_of(data) if isinstance(data, torch.Tensor) else None
    return base if base is not None and _tensor_parallel.says_it_is_split(base) else None


def _pieces_of(entry: Any) -> list[Piece]:
    """A `ShardedTensorFactory` cuts its tensor into sections as it is saved."""
    if not hasattr(entry, "build_fn"):
        return [entry]
    data = torch.empty(entry.data.shape, dtype=entry.data.dtype, device="meta")
    pieces = entry.build_fn(entry.key, data, entry.replica_id, None)
    return pieces if isinstance(pieces, list) else [pieces]


def _shard_from(local: tuple[int, ...], pieces: list[Piece]) -> Shard | None:
    """None unless the pieces are the tensor's rows in order, as Megatron's sections are.

    The tensors that they belong to, one after another, are the weight of one process. Their
    leading axes count layers and experts, which we tell apart by name.
    """
    starts: dict[str, int] = {}
    rows: list[range] = []
    total = 0
    for piece in pieces:
        if not local or not hasattr(piece, "prepend_axis_num"):
            return None
        shape = piece.global_shape[piece.prepend_axis_num :]
        offset = piece.global_offset[piece.prepend_axis_num :]
        skipped = sum(map(len, rows)) * math.prod(local[1:])
        is_next = piece.data.storage_offset() - pieces[0].data.storage_offset() == skipped
        if not is_next or tuple(piece.data.shape[1:]) != local[1:]:
            return None
        if piece.key not in starts:
            starts[piece.key] = total
            total += shape[0]
        start = starts[piece.key] + offset[0]
        rows.append(range(start, start + piece.data.shape[0]))
    if not rows or sum(map(len, rows)) != local[0]:
        return None
    others = [[range(at, at + size)] for at, size in zip(offset[1:], local[1:], strict=True)]
    return Shard.of_segments((total, *shape[1:]), local, [rows, *others])

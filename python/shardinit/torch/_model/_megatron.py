"""What a rank's part of a Megatron-Core model is called in the model of one process.

Each pipeline stage counts its layers from 0, and each expert-parallel rank its experts. A later
stage holds its copy of a shared embedding under the name of the output layer.
"""

import functools
import importlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from shardinit import _rules
from shardinit.torch._model import _slots
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._slots import join

_EMBEDDING = "embedding.word_embeddings.weight"
SHARE = "setup_embeddings_and_output_layer"
_EXPERT_COUNTS = ("num_moe_experts", "num_experts", "n_routed_experts")


class Unnamed(NamedTuple):
    """A parameter whose name in the model of one process is not known. Every rank refuses it, so
    that none goes on to wait for the others."""

    holder: str
    is_first: bool
    """Whether this is the first of those ranks, whose name for it may be the right one."""


@dataclass
class Renaming:
    numbers: dict[str, str] = field(default_factory=dict)
    """By the path of a layer, an expert or a tensor, its last part in the model of one process.
    That is empty for a container that was put round a chunk after it was recorded."""
    copies: dict[str, str] = field(default_factory=dict)
    """By the name of a shared embedding's copy, that of the original."""
    unknown: dict[str, Unnamed] = field(default_factory=dict)
    """By name, the parameters whose names other ranks use for others."""

    def __or__(self, other: "Renaming") -> "Renaming":
        if self == Renaming():  # as for a layer, which need not copy the whole model's
            return other
        return Renaming(
            self.numbers | other.numbers, self.copies | other.copies, self.unknown | other.unknown
        )

    def whole_name(self, name: str) -> str:
        if not self.numbers and not self.copies:
            return name
        parts = self.copies.get(name, name).split(".")
        renamed = map(self.numbers.get, itertools.accumulate(parts, join), parts)
        return ".".join(filter(None, renamed))


def renaming_of(named: Sequence[tuple[str, Module]]) -> Renaming:
    """The outermost module's own path is not renumbered, because the caller has given it."""
    renaming = Renaming()
    root = named[0][0]
    for path, module in named:
        attributes = vars(module)
        if "layer_number" in attributes and path != root:
            _number_layer(renaming, path, module)
        first = _first_expert(module)
        if first is not None and is_megatrons(module):
            _number_experts(renaming, join(path, "experts"), module.experts, first)
        elif first is not None:
            # Other libraries have copied the attribute, but we do not know their names for experts.
            experts = module.get_submodule("experts")
            names = (name for name, _ in experts.named_parameters(join(path, "experts")))
            unnamed = Unnamed(f"the experts of {type(module).__name__}", first == 0)
            renaming.unknown |= dict.fromkeys(names, unnamed)
        elif path == root and "num_local_experts" in attributes and is_megatrons(module):
            group = attributes.get("ep_group")
            if group is not None and group.size() > 1:
                _number_experts(renaming, path, module, group.rank() * module.num_local_experts)
        if "vp_stage" in attributes and hasattr(module, SHARE):
            _name_stage(renaming, path, root, module)
    return renaming


def is_megatrons(module: Module) -> bool:
    return any(base.__module__.startswith("megatron.") for base in type(module).__mro__)


def _first_expert(layer: Module) -> int | None:
    """The number of this rank's first expert, if other ranks may hold more of the layer's."""
    indices = vars(layer).get("local_expert_indices")
    if not isinstance(indices, list) or not indices:
        return None
    if not isinstance(getattr(layer, "experts", None), Module):
        return None
    owners = (layer, vars(layer).get("config"))
    counts = [getattr(owner, name, None) for owner in owners for name in _EXPERT_COUNTS]
    if totals := [count for count in counts if isinstance(count, int)]:
        is_split = max(totals) > len(indices)
    else:
        is_split = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
    return int(indices[0]) if indices[0] or is_split else None


def may_lie_on_other_ranks(pattern: str, named: Sequence[tuple[str, Module]]) -> bool:
    """Whether it may match layers or experts that this rank has never built."""
    configs = [vars(module).get("config") for _, module in named if is_megatrons(module)]
    kinds = ("pipeline", "expert") if re.search(r"\d", pattern) else ("pipeline",)
    return any(getattr(c, f"{kind}_model_parallel_size", 1) > 1 for c in configs for kind in kinds)


def _number_layer(renaming: Renaming, path: str, layer: Any) -> None:
    own_number = path.rpartition(".")[2]
    if not own_number.isdigit() or not is_megatrons(layer):
        return
    config = getattr(layer, "config", None)
    if getattr(config, "pipeline_model_parallel_size", None) == 1 or layer.layer_number is None:
        return
    number = str(layer.layer_number - 1)
    if getattr(config, "moe_shortcut_connection", False):
        # One process numbers a pair of such layers as one, and earlier stages' pairs are not here.
        unnamed = Unnamed("a pipeline stage with shortcut connections", number == own_number)
        renaming.unknown |= {join(path, name): unnamed for name, _ in layer.named_parameters()}
    elif number != own_number:
        renaming.numbers[path] = number


def _number_experts(renaming: Renaming, path: str, experts: Any, first: int) -> None:
    for name, _ in experts.named_parameters():
        owner, _, attribute = name.rpartition(".")
        if apart := re.match(r"(local_experts\.)(\d+)", name):
            renaming.numbers[join(path, apart[0])] = str(first + int(apart[2]))
        elif "num_gemms" in vars(experts.get_submodule(owner)) and (
            grouped := re.fullmatch(r"(weight|bias)(\d+)", attribute)
        ):
            renaming.numbers[join(path, name)] = f"{grouped[1]}{first + int(grouped[2])}"
        else:
            renaming.unknown[join(path, name)] = Unnamed(
                f"the experts of {type(experts).__name__}", first == 0
            )


def _name_stage(renaming: Renaming, path: str, root: str, model: Any) -> None:
    if model.vp_stage is not None:
        _name_chunk(renaming, path, root, model)
    for name, parameter in model.named_parameters():
        if _is_embedding_copy(parameter):
            renaming.copies[join(path, name)] = join(path, _EMBEDDING)


def _name_chunk(renaming: Renaming, path: str, root: str, model: Any) -> None:
    """Numbers a chunk of a virtual pipeline 0, since one process has a single chunk."""
    outside = root.count(".") + 1 if root else 0
    paths = list(itertools.accumulate(path.split("."), join))[outside:] if path else []
    # Under a prefix, names follow the present paths in one process too.
    if (record := _slots.record_of(model)) is not None and not root:
        added = len(paths) - (record.path.count(".") + 1 if record.path else 0)
        renaming.numbers |= dict.fromkeys(paths[: max(added, 0)], "")
    for outer in reversed(paths):
        if model.vp_stage and outer.rpartition(".")[2] == str(model.vp_stage):
            renaming.numbers.setdefault(outer, "0")
            break


def _is_embedding_copy(tensor: torch.Tensor | None) -> bool:
    return getattr(tensor, "shared", False) and getattr(tensor, "shared_embedding", False)


def refuse_init_fn_on_copies(entries: Sequence[TensorEntry]) -> None:
    copies = [
        entry.slots[0].path
        for entry in entries
        if _is_embedding_copy(entry.tensor)
        and not entry.is_decided
        and not entry.slots[0].path.endswith(_EMBEDDING)
    ]
    if copies:
        raise ValueError(
            f"{_rules.listed(copies)} is this stage's copy of {_EMBEDDING!r}, and the two differ "
            "unless init_fn treats them alike: give that name a rule, which holds for both"
        )


def draw_shared_embedding(model: Module) -> None:
    """For a recorded module with `SHARE`: has a later stage draw a shared embedding as the first
    one does. Megatron would send it the values, which nobody has before the key is known."""
    vars(model).setdefault(SHARE, functools.partial(_share_by_drawing, model))


def _share_by_drawing(model: Any) -> None:
    vars(model)["_is_in_embd_group"] = lambda: False
    try:
        getattr(type(model), SHARE)(model)
    finally:
        del vars(model)["_is_in_embd_group"]
    for weight in filter(_is_embedding_copy, model.parameters()):
        layers = importlib.import_module("megatron.core.tensor_parallel")
        group = model.pg_collection.tp
        original = layers.VocabParallelEmbedding(
            weight.shape[0] * group.size(),
            weight.shape[1],
            init_method=model.config.embedding_init_method,
            config=model.config,
            tp_group=group,
        )
        weight.data.copy_(original.weight.data)

"""The private parts of `nn.Module`, and of the wrappers that PyTorch puts round one."""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from shardinit.torch._compat import FSDP, UnsupportedPyTorchError

# The classes of activation checkpointing, torch.compile and FSDP1, and where each holds the module
# that it wraps.
_WRAPPERS = {
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
WRAPPER_ATTRIBUTES = frozenset(_WRAPPERS.values())

RESET_METHODS = ("reset_parameters", "_reset_parameters")
"""Attention and transformer modules keep theirs private."""

MODULE_STORES = ("_parameters", "_buffers", "_modules")
MODULE_FIELDS = frozenset(vars(Module()))
"""What every module has in its `__dict__`."""


@functools.cache
def _wrapped_attribute(kind: type) -> str | None:
    bases = (base for base in kind.__mro__ if base.__module__.startswith("torch."))
    return next((_WRAPPERS[base.__name__] for base in bases if base.__name__ in _WRAPPERS), None)


def check_wrapper(module: Module) -> None:
    """A wrapper whose attribute we did not know would become a part of names, and so of keys."""
    attribute = _wrapped_attribute(type(module))  # type: ignore[arg-type]
    if attribute is not None and attribute not in module._modules:
        raise UnsupportedPyTorchError(f"{type(module).__name__} has no {attribute}")


def offloaded_shards(module: Any) -> list[tuple[torch.Tensor, bool]]:
    """The parameters that this module has FSDP2 keep on the CPU, and whether each is pinned."""
    fsdp = sys.modules.get(FSDP)
    if fsdp is None or not isinstance(module, fsdp.FSDPModule):
        return []
    try:
        state = module._get_fsdp_state()
        has_several = hasattr(state, "_fsdp_param_groups")
        groups = state._fsdp_param_groups if has_several else [state._fsdp_param_group]
        managed = [param for group in groups if group is not None for param in group.fsdp_params]
        return [
            (param.sharded_param, param.pin_memory) for param in managed if param.offload_to_cpu
        ]
    except AttributeError:
        raise UnsupportedPyTorchError("FSDP2 notes its offloading otherwise") from None


class Flattened(NamedTuple):
    """What this rank has of a parameter in FSDP1's flat one: its elements from `offset` on."""

    owner: Module
    attribute: str
    shape: tuple[int, ...]
    offset: int
    local: torch.Tensor


def flattened_parameters(module: Any) -> list[Flattened]:
    """Those of a unit of FSDP1, and none for any other module."""
    if _wrapped_attribute(type(module)) != _WRAPPERS["FullyShardedDataParallel"]:  # type: ignore[arg-type]
        return []
    try:
        if (flat := module._flat_param) is None:
            return []
        own = getattr(flat, "_local_shard", flat).detach()  # The first forward pass sets that.
        described = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
        return [
            Flattened(
                info.module,
                info.param_name,
                tuple(shape),
                part.intra_param_start_idx or 0,
                own.narrow(0, part.offset_in_shard or 0, part.numel_in_shard or 0),
            )
            for info, shape, part in described
        ]
    except AttributeError:
        raise UnsupportedPyTorchError("FSDP1 describes its flat parameter otherwise") from None


def parameters(module: Module) -> dict[str, Any]:
    return module._parameters


def saved_beside_tensors(module: Module) -> dict[str, Any]:
    """What the module itself puts in a state dict, other than its parameters and buffers."""
    saved: dict[str, Any] = {}
    module._save_to_state_dict(saved, "", True)
    own = {*module._parameters.keys(), *module._buffers.keys()}
    return {name: value for name, value in saved.items() if name not in own}


def unsaved_buffers(module: Module) -> set[str]:
    """The names of those that a state dict leaves out."""
    return module._non_persistent_buffers_set


def buffers(module: Module) -> dict[str, Any]:
    return module._buffers


def children(module: Module) -> dict[str, Any]:
    return module._modules


def default_initializer(module: Module) -> Callable[[], object] | None:
    return next(filter(None, (getattr(module, name, None) for name in RESET_METHODS)), None)


def recomputes_before_forward(module: Module, attribute: str) -> bool:
    """As the hooks of weight_norm, spectral_norm and pruning do, which each hold its name."""
    for hook in module._forward_pre_hooks.values():
        fields = getattr(hook, "__dict__", {}).values()
        if any(isinstance(field, str) and field == attribute for field in fields):
            return True
    return False


def watches_conversions(kind: type[Module]) -> bool:
    """Whether it keeps records of its tensors' memory, as FSDP2 and the RNNs do."""
    return kind._apply is not Module._apply


def announce_conversion(model: Module) -> None:
    model._apply(lambda tensor: tensor)

"""What we read off PyTorch's call stack, where no hook tells us why it asks something.

`_model/_probe.py` tries these for their effect, and `check_frames` covers the rest, but for
those that only word an error.
"""

import inspect
import itertools
import pkgutil
import re
import sys
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from shardinit import _callers
from shardinit.torch._compat import DTENSOR, FSDP, UnsupportedPyTorchError
from shardinit.torch._compat._aten import tree_leaves

# Functions that cannot be tried without a process group or a GPU, and the locals that we read. Each
# is looked up once its package has been imported.
_WATCHED: dict[str, dict[str, tuple[str, ...]]] = {
    "torch": {
        "_tensor:Tensor._reduce_ex_internal": (),
        "nn.modules.module:Module.to": ("args", "kwargs"),
        "nn.modules.rnn:RNNBase.flatten_parameters": (),
    },
    "torch.distributed.checkpoint": {"planner_helpers:_init_state_dict": ()},
    FSDP: {
        "_fully_shard._fsdp_init:_move_states_to_device": ("device",),
        "_fully_shard._fsdp_param:FSDPParam._init_sharded_param": ("padded_sharded_param",),
    },
    DTENSOR: {
        "_api:distribute_tensor": ("device_mesh",),
        "_api:DTensor.from_local": ("device_mesh",),
        "_collective_utils:mesh_scatter": ("scatter_list", "mesh", "mesh_dim"),
        "_redistribute:redistribute_local_tensor": (),
        "placement_types:Shard._shard_tensor": ("scatter_list", "mesh", "mesh_dim"),
    },
}


def check_frames() -> None:
    """Raises unless a call of each watched function would still have the frame that we expect."""
    for package in filter(sys.modules.__contains__, _WATCHED):
        for path, locals_ in _WATCHED[package].items():
            try:
                code = inspect.unwrap(pkgutil.resolve_name(f"{package}.{path}")).__code__
            except (ImportError, AttributeError):
                raise UnsupportedPyTorchError(f"{package}.{path} has moved") from None
            has_locals = {*locals_} <= {*code.co_varnames, *code.co_cellvars}
            if not has_locals or code.co_name != re.split("[:.]", path)[-1]:
                raise UnsupportedPyTorchError(f"{package}.{path} has changed")


def is_saving_a_tensor() -> bool:
    """A plain tensor is pickled without a word to the modes."""
    return _callers.is_inside("torch", "_reduce_ex_internal", within=9)


def is_in_a_forward_pass() -> bool:
    return any(map(_runs_a_module, _callers.frames()))


def _runs_a_module(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    return name in ("_call_impl", "forward") and isinstance(frame.f_locals.get("self"), Module)


def inputs_of_forward_pass() -> list[Any]:
    """Those of the outermost module that is being called, if any is."""
    calls = list(filter(_runs_a_module, _callers.frames()))
    if not calls:
        return []
    names, more, keywords, values = inspect.getargvalues(calls[-1])
    return tree_leaves([values.get(name) for name in (*names, more, keywords) if name])


def is_writing_a_checkpoint() -> bool:
    """These packages fetch a tensor to the CPU, and then read its memory."""
    _, frame = _callers.first_outside("shardinit")
    module = frame and frame.f_globals.get("__name__")
    is_writer = module in ("torch.distributed.checkpoint.filesystem", "safetensors.torch")
    return is_writer and not _callers.is_inside("safetensors", "load_model")


def is_loading_checkpoint() -> bool:
    return _callers.is_inside("torch", "_init_state_dict")


def is_converting_a_module() -> bool:
    return _callers.is_inside("torch", "_apply", within=24)


def module_destinations() -> list[Any]:
    """The arguments of the `Module.to` that is running. It hands only a copy of its device on."""
    for frame in itertools.islice(_callers.frames(), 128):
        if frame.f_code.co_name == "to" and frame.f_globals["__name__"] == Module.__module__:
            return [*frame.f_locals["args"], *frame.f_locals["kwargs"].values()]
    return []


def is_flattening_an_rnn() -> bool:
    """cuDNN would move its weights into one buffer, where no mode sees it."""
    return _callers.is_inside("torch", "flatten_parameters", within=8)


_DEEPEST_IN_A_WRAPPER = 6  # calls, from its hook to an operator on its inner tensor


def sharder_of(frame: FrameType | None) -> str | None:
    """`FSDP` or `DTENSOR`, if the call that has reached this frame comes from that package."""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module not in ("torch.overrides", "torch._tensor", "torch.nn.functional"):
            return next(filter(module.startswith, (FSDP, DTENSOR)), None)
        frame = frame.f_back
    return None


def is_redistributing() -> bool:
    """DTensor gathers a tensor by itself, where an operator such as a slice needs that."""
    return DTENSOR in sys.modules and _callers.is_inside("torch", "redistribute_local_tensor")


def caller_of_wrapper(frame: FrameType | None) -> FrameType | None:
    """If this frame works for a wrapper subclass's `__torch_dispatch__`: who used the wrapper."""
    found, distance = None, 0
    while frame is not None and distance < _DEEPEST_IN_A_WRAPPER:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.distributed."):
            break
        distance += 1
        hooks = ("__torch_dispatch__", "__torch_function__") if found else "__torch_dispatch__"
        if frame.f_code.co_name.endswith(hooks) and not module.startswith("shardinit."):
            found, distance = frame.f_back, 0
        frame = frame.f_back
    return found


def skipped_move(frame: FrameType) -> torch.device | None:
    """If FSDP2 or DTensor is here to move a tensor, unless it is on meta: the destination."""
    name = frame.f_code.co_name
    if name == "_move_states_to_device" and sharder_of(frame) == FSDP:
        return torch.device(frame.f_locals["device"])
    if name == "_init_sharded_param" and "padded_sharded_param" in frame.f_locals:
        return torch.device("cpu") if frame.f_locals["self"].offload_to_cpu else None
    if name in ("distribute_tensor", "from_local") and sharder_of(frame) == DTENSOR:
        return torch.device(frame.f_locals["device_mesh"].device_type)
    return None


def is_starting_fsdp(frame: FrameType) -> bool:
    """FSDP2 asks here whether a shard is on meta, just before it would advise `to_empty`."""
    is_resetting = frame.f_code.co_name == "reset_sharded_param"
    return is_resetting and _callers.is_inside("torch", "lazy_init", 8)


def is_an_init_function(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch.nn.init"


def skipped_scatter(frame: FrameType) -> torch.Tensor | None:
    """If this is DTensor's scatter, which does nothing on meta: what this rank would receive."""
    if frame.f_code.co_name != "mesh_scatter":
        return None
    given = frame.f_locals
    part: torch.Tensor = given["scatter_list"][given["mesh"].get_local_rank(given["mesh_dim"])]
    return part


def coming_scatter(frame: FrameType) -> tuple[torch.Tensor, torch.Tensor] | None:
    """If DTensor is here about to scatter: the part that its output is like, and this rank's."""
    if frame.f_code.co_name != "_shard_tensor" or "scatter_list" not in frame.f_locals:
        return None
    given = frame.f_locals
    parts = given["scatter_list"]
    return parts[0], parts[given["mesh"].get_local_rank(given["mesh_dim"])]

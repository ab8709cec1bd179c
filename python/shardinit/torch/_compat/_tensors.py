"""The private parts of tensors, DTensors among them."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from shardinit.torch._compat import UnsupportedPyTorchError
from shardinit.torch._compat._modes import without_modes

make_subclass: Callable[..., Any] = torch.Tensor._make_subclass
negated_view: Callable[[torch.Tensor], torch.Tensor] = torch._neg_view

plugged_in_backend: Callable[[], str] = torch._C._get_privateuse1_backend_name
"""The name of the device type that a package outside PyTorch has registered, or would."""

PARAMETER_FLAG = "_is_param"
"""For a subclass of Tensor, this attribute decides `isinstance(tensor, nn.Parameter)`."""


def version(tensor: torch.Tensor) -> int:
    """How many in-place operations autograd has seen."""
    return 0 if tensor.is_inference() else tensor._version


def set_versions(counts: dict[torch.Tensor, int]) -> None:
    torch._C._autograd._unsafe_set_version_counter(tuple(counts), tuple(counts.values()))


def is_held_by_pytorch(tensor: torch.Tensor) -> bool:
    """As the base of a view is, or what autograd has saved."""
    return tensor._use_count() > 1


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """What a view was taken from. The results of `.data` and `detach` do not know."""
    return tensor._base


def has_other_holders(tensor: torch.Tensor) -> bool:
    """Whether its storage belongs to a tensor other than itself and its base."""
    return holder_count(tensor.untyped_storage()) > (1 if base_of(tensor) is None else 2)


def holder_count(storage: torch.UntypedStorage) -> int:
    """How many tensors it has. The storage's Python object counts as a use too."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def is_device_class(kind: type) -> bool:
    """Whether all tensors of a device have this class, as on a backend written in Python."""
    name = plugged_in_backend()
    is_in_use = getattr(getattr(torch, name, None), "is_initialized", bool)()
    return is_in_use and kind is _class_on(name)


@functools.cache
def _class_on(device: str) -> type:
    with without_modes():
        return type(torch.empty(0, device=device))


def is_dtensor(tensor: object) -> bool:
    """Importing DTensor takes a second, and nobody has one who has not imported it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def unwrap_dtensor(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def with_local(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor like this one round another local tensor. `from_local` may communicate."""
    made: torch.Tensor = type(dtensor)(local, dtensor._spec, requires_grad=False)
    return made


def empty_wrapper_like(wrapper: torch.Tensor, device: torch.device) -> torch.Tensor:
    """One of the same class and geometry, without any attributes."""
    return torch.Tensor._make_wrapper_subclass(
        type(wrapper),
        wrapper.shape,
        strides=wrapper.stride(),
        storage_offset=wrapper.storage_offset(),
        dtype=wrapper.dtype,
        device=device,
    )


def split_factor(placement: Any) -> int | None:
    """That of a `_StridedShard`, and None for any other placement."""
    factor = getattr(placement, "split_factor", None)
    if factor is None and type(placement).__name__ == "_StridedShard":
        raise UnsupportedPyTorchError("_StridedShard has no split_factor")
    return None if factor is None else int(factor)


def is_flattened_by_fsdp1(tensor: torch.Tensor) -> bool:
    if (fsdp := sys.modules.get("torch.distributed.fsdp._flat_param")) is None:
        return False
    try:
        flag = sys.modules["torch.distributed.fsdp._common_utils"].FSDP_FLATTENED
        return flag in vars(tensor) or isinstance(tensor, fsdp.FlatParameter)
    except (AttributeError, KeyError):
        raise UnsupportedPyTorchError("FSDP1 marks its flattened parameters otherwise") from None


def become(tensor: Any, other: Any) -> None:
    """Gives a tensor another's memory, and leaves the other with the old.

    The object stays, and with it every tie, attribute and hook; its gradient is the caller's to
    move. `torch.utils.swap_tensors` refuses a tensor that has a view or a weak reference, as each
    weight of an RNN has.
    """
    other.requires_grad_(tensor.requires_grad)
    is_leaf = base_of(tensor) is None and tensor.is_leaf  # Asking some views raises.
    if is_leaf and getattr(tensor, "_has_grad_dtype_override", False):
        other.grad_dtype = tensor.grad_dtype
    if is_dtensor(tensor):
        tensor._local_tensor = other._local_tensor
    torch._C._swap_tensor_impl(tensor, other)
    attach_hooks(tensor)


def has_multi_grad_hook(tensor: Any) -> bool:
    """Such a hook waits for autograd's node of the tensor, which new memory does not keep."""
    if not (hooks := tensor._backward_hooks):
        return False
    return any(getattr(hook, "__module__", "") == "torch.autograd.graph" for hook in hooks.values())


def attach_hooks(tensor: Any) -> None:
    """A tensor's hooks are kept on its Python object, and setting them tells autograd again."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks

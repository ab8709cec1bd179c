"""PyTorch's operators: their schemas, and those that we know by a private name."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree

aten = torch.ops.aten

TO_COPY = aten._to_copy
UNSAFE_VIEW = aten._unsafe_view
WEIGHT_NORM = aten._weight_norm_interface.default
SOFTMAXES = ("_softmax", "_log_softmax")
CHECK_LINALG_STATUS = aten._linalg_check_errors.default
PARSE_TO = torch._C._nn._parse_to
"""`Module.to` reads its arguments with this."""
TRUNC_NORMAL = torch.nn.init._no_grad_trunc_normal_
BOTH_FANS = torch.nn.init._calculate_fan_in_and_fan_out
ONE_FAN = torch.nn.init._calculate_correct_fan
SET_STORAGE_ITEMS = "_setitem"
"""All of a `TypedStorage`'s writes of numbers go through this method."""
CAN_TAKE_DATA = torch._has_compatible_shallow_copy_type
CAN_TAKE_DATA_OPERATOR = aten._has_compatible_shallow_copy_type.default
tree_leaves = _pytree.tree_leaves

SOBOL_FUNCTIONS = [func for name, func in vars(torch).items() if name.startswith("_sobol_engine")]
"""They read and write their operands' memory where no mode sees it."""

FOREACH_WRITES = {
    f"_foreach_{name}_": f"{name}_" for name in ("add", "sub", "mul", "div", "lerp", "copy", "zero")
}
"""Operators on lists of tensors, and the method that does the same to one."""

CUTTING_OPERATORS = frozenset({"spmd_types::replicate_to_varying"})
"""Custom operators that cut a shard, as torchtitan's tensor parallelism does. Their Python bodies
are recorded, because a cut that stays hidden in one step cannot be traced back to the whole."""


class Signature(NamedTuple):
    names: tuple[str, ...]
    written: tuple[str, ...]
    defaults: dict[str, Any]


def signature(operator: Any) -> Signature:
    arguments = operator._schema.arguments
    return Signature(
        tuple(arg.name for arg in arguments),
        tuple(arg.name for arg in arguments if arg.alias_info and arg.alias_info.is_write),
        {arg.name: arg.default_value for arg in arguments if arg.has_default_value()},
    )


def returns_written(operator: Any) -> bool:
    return any(arg.alias_info is not None for arg in operator._schema.returns)


def is_default_generator(generator: torch.Generator) -> bool:
    """The dispatcher hands on another Python object for the same generator."""
    return bool(generator._cdata == torch.default_generator._cdata)  # type: ignore[attr-defined]


def is_composite(operator: Any) -> bool:
    """Whether it is made of other operators. Only inference mode lets a mode see PyTorch's own."""
    if operator.name() in CUTTING_OPERATORS:
        return True
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def decompose(operator: Any, args: Any, kwargs: Any) -> Any:
    if operator.name() in CUTTING_OPERATORS:
        return torch._library.custom_ops.OPDEFS[operator.name()]._init_fn(*args, **kwargs)
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def as_masked_fill(given: dict[str, Any]) -> tuple[torch.Tensor, ...] | None:
    """The arguments of the `masked_fill_` that equals this `index_put_`, if one does. That needs
    only a shard. In PyTorch 2.10, `w[mask] = 0` does not call it by itself."""
    tensor, (mask, *others), value = given["self"], given["indices"] or [None], given["values"]
    if others or mask is None or given["accumulate"] or value.dim() or value.dtype != tensor.dtype:
        return None
    return (tensor, mask, value) if (mask.dtype, mask.shape) == (torch.bool, tensor.shape) else None


def in_cpp(operator: Any) -> Callable[..., Any]:
    """Its kernel for every device, which PyTorch has replaced by one in Python for meta tensors."""
    return functools.partial(operator._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)


def wait_for(result: Any) -> None:
    """Until the collective that returned this is done."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.Tensor):
            torch.ops._c10d_functional.wait_tensor(leaf)
        elif isinstance(leaf, torch.ScriptObject):
            torch.distributed.Work.unbox(leaf).wait()

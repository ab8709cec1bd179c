"""An operator's results on the meta device, which have their shapes and dtypes and no values.

Most of PyTorch's meta kernels are written in Python. One takes as long as several recorded steps,
and the first imports the compiler, which takes seconds. So the common operators go other ways.
"""

from collections.abc import Sequence
from typing import Any

import torch

from shardinit.torch._compat import _aten, _modes
from shardinit.torch._compat._aten import aten
from shardinit.torch._record._places import CPU, META
from shardinit.torch._record._storages import on_meta
from shardinit.torch._sharding._layouts import row_major
from shardinit.torch._sharding._shards import layout_of
from shardinit.torch._tape import _operators
from shardinit.torch._tape._operators import Operator

_empty_like, _new_empty = map(_aten.in_cpp, (aten.empty_like.default, aten.new_empty.default))
_FILLED = ("zeros", "ones", "rand", "randn")

# For an operator that makes a tensor and fills it: a quicker call that makes the same tensor.
_QUICKER: dict[Any, Any] = {
    **{getattr(aten, name).default: aten.empty.memory_format for name in _FILLED},
    **{getattr(aten, f"{name}_like").default: _empty_like for name in ("empty", *_FILLED)},
    **{getattr(aten, f"new_{name}").default: _new_empty for name in ("empty", "zeros", "ones")},
    aten.empty.memory_format: aten.empty.memory_format,
    aten.full_like.default: lambda like, value, **options: _empty_like(like, **options),
    aten.full.default: _aten.in_cpp(aten.full.default),
    aten.scalar_tensor.default: _aten.in_cpp(aten.scalar_tensor.default),
}

_UNTAGGED_ELEMENTWISE = ("floor_divide", "log_sigmoid_forward")

_MOST_SEEN = 4096
_Geometry = tuple[Sequence[int], Sequence[int], torch.dtype]
_seen: dict[tuple[Any, str, torch.dtype], list[_Geometry]] = {}


def placed(described: Operator, kwargs: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """The keyword arguments with this device, if the operator takes one."""
    if "pin_memory" not in described.signature.names:
        return kwargs
    return kwargs | {"device": device, "pin_memory": None}


def run(func: Any, described: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What the operator returns. Real operands are neither read nor written."""
    if described.name != "empty":  # the commonest call by far, which takes no tensor
        args, kwargs = _operators.replace((args, kwargs), torch.Tensor, on_meta)
    kwargs = placed(described, kwargs, META)
    if "generator" in kwargs:
        kwargs = kwargs | {"generator": None}
    with _modes.without_dispatch_hooks():
        if func in _QUICKER:
            return _QUICKER[func](*args, **kwargs)
        if func.namespace != "aten" or described.signature.written not in ((), ("self",)):
            return func(*args, **kwargs)
        return _remembering(func, described, args, kwargs)


def _remembering(
    func: Any, described: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A model repeats its layers, and a loop its steps, so most calls have been seen before."""

    def spelt(tensor: torch.Tensor) -> tuple[Any, ...]:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()

    # `repr` tells 1 from 1.0 and True, which give other dtypes.
    arguments = repr(_operators.replace((args, kwargs), torch.Tensor, spelt))
    call = func, arguments, torch.get_default_dtype()
    if (known := _seen.get(call)) is not None:
        if described.signature.written:
            return args[0]
        return _new(*known[0]) if len(known) == 1 else tuple([_new(*result) for result in known])

    returned = _elementwise(func, described, args, kwargs)
    if returned is None:
        returned = func(*args, **kwargs)
        is_elementwise = described.is_pointwise or described.name in _UNTAGGED_ELEMENTWISE
        if is_elementwise and not (described.is_random or described.signature.written):
            returned = _in_the_cpus_order(func, args, kwargs, returned)
    results = returned if type(returned) is tuple and len(returned) > 1 else (returned,)
    operands = _operators.tensors_in([*args, *kwargs.values()])
    if described.signature.written:
        is_plain = isinstance(returned, torch.Tensor) and returned is args[0]
    else:
        is_plain = _are_new(results, operands)
    if is_plain:
        if len(_seen) >= _MOST_SEEN:
            _seen.clear()
        _seen[call] = [(result.shape, result.stride(), result.dtype) for result in results]
    return returned


def _in_the_cpus_order(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], returned: Any
) -> Any:
    """For permuted operands, some meta kernels lay their result out otherwise than the CPU's, and
    then a later `reshape` is a copy in place of a view. So the CPU's runs on small operands."""

    def order_of(tensor: torch.Tensor) -> list[int]:
        return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)

    def sample_of(tensor: torch.Tensor) -> torch.Tensor:
        shape = [min(size, 2) for size in tensor.shape]
        distinct = [min(size, 2) for size in layout_of(tensor).without_repeats().shape]
        sample = torch.empty_permuted(distinct, order_of(tensor), dtype=tensor.dtype, device=CPU)
        return sample.fill_(1).expand(shape)

    first, *rest = returned if type(returned) is tuple else (returned,)
    if not isinstance(first, torch.Tensor) or "device" in kwargs or not first.numel():
        return returned
    try:
        sample_args, sample_kwargs = _operators.replace((args, kwargs), torch.Tensor, sample_of)
        order = order_of(_operators.tensors_in(func(*sample_args, **sample_kwargs))[0])
    except RuntimeError:
        return returned
    if len(order) != first.dim() or first.permute(order).is_contiguous():
        return returned
    first = torch.empty_permuted(first.shape, order, dtype=first.dtype, device=META)
    return (first, *rest) if type(returned) is tuple else first


def _are_new(results: Sequence[Any], operands: Sequence[torch.Tensor]) -> bool:
    """Whether each is a plain meta tensor that has all of a new storage."""
    taken = {operand.untyped_storage() for operand in operands}
    for result in results:
        if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
            return False
        storage = result.untyped_storage()
        if storage in taken or not result.is_meta or storage.nbytes() != result.nbytes:
            return False
        if result.is_conj() or result.is_neg() or result.is_quantized:
            return False
        taken.add(storage)
    return True


def _new(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=META)


def _elementwise(
    func: Any, described: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> torch.Tensor | None:
    """The result for row-major operands, or None if the meta kernel must decide. Its dtype is what
    the CPU's kernel gives for operands without elements."""
    if not described.is_pointwise or described.is_random or "device" in kwargs:
        return None
    operands = _operators.tensors_in([*args, *kwargs.values()])
    written, shapes = described.signature.written, [tuple(tensor.shape) for tensor in operands]
    shape = max(shapes, key=len, default=None)
    if shape is None or 0 in shape:
        return None
    for operand, own in zip(operands, shapes, strict=True):
        fits = all(size in (1, full) for size, full in zip(own[::-1], shape[::-1], strict=False))
        if not fits or operand.stride() != row_major(own).strides:
            return None
    if written and (not isinstance(args[0], torch.Tensor) or shapes[0] != shape):
        return None

    def sample_of(tensor: torch.Tensor) -> torch.Tensor:
        # Type promotion tells a tensor of no dimensions from the others.
        return torch.ones((0,) if tensor.dim() else (), dtype=tensor.dtype, device=CPU)

    sample_args, sample_kwargs = _operators.replace((args, kwargs), torch.Tensor, sample_of)
    try:
        sample = func(*sample_args, **sample_kwargs)
    except RuntimeError:
        return None
    if written or not isinstance(sample, torch.Tensor):
        return args[0] if written else None
    return _new(shape, row_major(shape).strides, sample.dtype)

"""Small tensor subclasses that wrap plain tensors, each in a way that real libraries have."""

import torch
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten

KEEPING_THE_CLASS = (
    aten.detach, aten.clone, aten._to_copy, aten.split, aten.slice, aten.view, aten.new_zeros,
    aten.empty_like, aten.constant_pad_nd,
)  # fmt: skip


def shell(cls, like, dtype):
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, strides=like.stride(), dtype=dtype, device=like.device
    )


class Tagged(torch.Tensor):
    """Has the values of its inner tensor, as a weight for a float8 all-gather does."""

    def __new__(cls, inner):
        return shell(cls, inner, inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    def __tensor_flatten__(self):
        return ["inner"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, shape, strides):
        return cls(inner["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        result = func(*tree_map_only(cls, lambda each: each.inner, args), **kwargs or {})
        if func.overloadpacket in KEEPING_THE_CLASS:
            return tree_map_only(torch.Tensor, cls, result)
        return result


class Doubled(Tagged):
    """Looks like `Tagged` from outside, but has twice the values of its inner tensor."""

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        is_plain_copy = func is aten.copy_.default and type(args[0]) is type(args[1])
        if func.overloadpacket in KEEPING_THE_CLASS or is_plain_copy:
            return super().__torch_dispatch__(func, types, args, kwargs)
        return func(*tree_map_only(cls, lambda each: each.inner * 2, args), **kwargs or {})


class Quantized(torch.Tensor):
    """Integers, and a scale for each row. A write gives it new ones, or with `copy_` fills them."""

    def __new__(cls, integers, scale):
        return shell(cls, integers, scale.dtype)

    def __init__(self, integers, scale):
        self.integers, self.scale = integers, scale

    @classmethod
    def of(cls, weight):
        scale = weight.detach().abs().amax(1, keepdim=True) / 127
        return cls((weight.detach() / scale).round().to(torch.int8), scale)

    def __tensor_flatten__(self):
        return ["integers", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, inner, context, shape, strides):
        return cls(**inner)

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        first, rest, kwargs = args[0], args[1:], kwargs or {}
        operator = func.overloadpacket
        if operator is aten.view:  # FSDP keeps a flat view, and does not use it.
            return cls(first.integers, first.scale)
        if operator is aten.new_zeros:
            return cls(func(first.integers, rest[0]), func(first.scale, (rest[0][0], 1)))
        if operator is aten.split:
            return list(map(cls, func(first.integers, *rest), func(first.scale, *rest)))
        if operator is aten._to_copy:
            made = cls(first.integers.to(kwargs.get("device")), func(first.scale, **kwargs))
            return return_and_correct_aliasing(func, args, kwargs, made)
        if operator in KEEPING_THE_CLASS:
            made = cls(func(first.integers, *rest, **kwargs), func(first.scale, *rest, **kwargs))
            return return_and_correct_aliasing(func, args, kwargs, made)
        if operator is aten.copy_ and isinstance(first, cls):
            source = rest[0] if isinstance(rest[0], cls) else cls.of(rest[0])
            first.integers.copy_(source.integers)
            first.scale.copy_(source.scale)
            return first
        plain = tree_map_only(cls, lambda each: each.integers * each.scale, args)
        result = func(*plain, **kwargs)
        if func._schema.is_mutable and isinstance(first, cls):
            vars(first).update(vars(cls.of(result)))
            return first
        return result


def wrap_linears(model, wrap):
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(wrap(module.weight))
    return model

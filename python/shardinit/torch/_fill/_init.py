"""The random functions of `torch.nn.init`: the same signatures and units, with a key.

Each returns its tensor. `fill_` describes the tensors, keys, algorithms and errors that they share.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch

import shardinit
from shardinit import (
    Algorithm,
    Constant,
    Distribution,
    Key,
    Normal,
    TruncatedNormal,
    Uniform,
    VarianceScaling,
)
from shardinit._key import KeyLike
from shardinit.torch._fill import _compiled, _kernels
from shardinit.torch._sharding import _lost_splits, _shards

Tensor = TypeVar("Tensor", bound=torch.Tensor)
FanMode = Literal["fan_in", "fan_out"]


def _distribution(family: Callable[..., Distribution], first: float, second: float) -> Distribution:
    """A model has few, and making one takes a fifth of a small fill's time."""
    if type(first) is not float or type(second) is not float or torch.compiler.is_compiling():
        return family(first, second)
    return _remembered(family, first, second, math.copysign(1, first), math.copysign(1, second))


@functools.lru_cache(maxsize=256)
def _remembered(
    family: Callable[..., Distribution], first: float, second: float, *signs: float
) -> Distribution:
    """The signs tell -0.0 from 0.0."""
    return family(first, second)


def checked_shard(
    tensor: torch.Tensor, dist: Distribution, algorithm: Algorithm, is_whole: bool = False
) -> _shards.Shard:
    """The part that a fill writes, after all its errors. `is_whole` says that a tensor with no
    known split has none."""
    if (shard := _shards.shard_of(tensor)) is not None:
        _lost_splits.refuse_if_gathered(tensor)
    else:
        if not is_whole:
            _lost_splits.refuse_if_lost(tensor, dist)
        shard = _shards.Shard.whole(tuple(tensor.shape))
    _kernels.check(dist, shard.global_shape, tensor.dtype, algorithm)
    if isinstance(tensor, torch.nn.Parameter):
        _kernels.check_fans(dist, shard.global_shape)
    return shard


def fill_now(tensor: torch.Tensor, key: Key, dist: Distribution, algorithm: Algorithm) -> None:
    """`fill_`, once no mode has taken it over."""
    is_plain = _shards.is_plainly_whole(tensor) and tensor.is_cpu
    if is_plain and tensor.dtype in _kernels.DRAWN_DTYPES and algorithm == "philox":
        # The short way: C++ checks the request before it writes.
        if type(tensor) is not torch.nn.Parameter:
            _lost_splits.refuse_if_lost(tensor, dist)
        elif type(dist) is VarianceScaling:
            _kernels.check_fans(dist, tuple(tensor.shape))
        return _kernels.fill_whole(tensor, key, dist, algorithm)
    shard = checked_shard(tensor, dist, algorithm)
    if tensor.layout != torch.strided:
        raise TypeError("the tensor is sparse: fill a plain dense tensor")
    for piece, index in _shards.outputs(tensor, shard):
        _kernels.fill(piece, index, shard.global_shape, key, dist, algorithm)
    torch.autograd.graph.increment_version(tensor)


def fill_(
    tensor: Tensor, key: KeyLike, dist: Distribution, *, algorithm: Algorithm = "philox"
) -> Tensor:
    """Fills a tensor, parameter or DTensor in place, and returns it.

    A shard gets its slice of the global values, with no communication: a DTensor's, a marked
    tensor, or a Megatron or ZeRO-3 parameter. On a GPU the write is enqueued on the current stream.

    Args:
        tensor: A dense tensor with memory, on any device.
        key: A key, or an integer seed: one for each tensor, and the same on every rank.
        dist: The distribution. Its fans come from the global shape.
        algorithm: "philox", or "threefry" for JAX's numbers.

    Raises:
        ValueError: The tensor is on meta or overlaps itself, it is not known which part of the
            global tensor it holds, or the algorithm cannot draw this distribution in this dtype.
            Nothing has been written.
        TypeError: The tensor is sparse or has an unsupported dtype, or another argument has the
            wrong type.

    Examples:
        >>> fill_(torch.empty(2, 3), 42, Uniform(1, 2)).min() >= 1
        tensor(True)
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}")
    arguments = tensor, shardinit.key(key), dist, algorithm
    if torch.compiler.is_compiling():
        _compiled.fill(*arguments)
    elif torch.overrides.has_torch_function_unary(tensor):
        torch.overrides.handle_torch_function(fill_now, (tensor,), *arguments)
    else:
        fill_now(*arguments)
    return tensor


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, *, key: KeyLike, algorithm: Algorithm = "philox"
) -> Tensor:
    """Fills a tensor with values that are uniform on [a, b).

    Raises:
        ValueError: The bounds are reversed or not finite.
    """
    return fill_(tensor, key, _distribution(Uniform, a, b), algorithm=algorithm)


def normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    key: KeyLike,
    algorithm: Algorithm = "philox",
) -> Tensor:
    """Fills a tensor with normal values.

    Raises:
        ValueError: `mean` or `std` is not finite, or `std` is negative.
    """
    return fill_(tensor, key, _distribution(Normal, mean, std), algorithm=algorithm)


def truncated_at(mean: float, std: float, a: float, b: float) -> Distribution:
    """The normal cut to [a, b] in absolute values."""
    normal = Normal(mean, std)
    if not a < b:
        raise ValueError(f"a must be below b, but they are {a} and {b}")
    if normal.std == 0:
        return Constant(min(max(normal.mean, a), b))
    lower, upper = ((bound - normal.mean) / normal.std for bound in (a, b))
    return TruncatedNormal(mean, std, lower, upper)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    *,
    key: KeyLike,
    algorithm: Algorithm = "philox",
) -> Tensor:
    """Fills a tensor from a normal that is cut to [a, b].

    The bounds are absolute values, as in PyTorch, and not sigmas: with `std=0.02` the default
    bounds cut nothing.

    Args:
        mean: The mean before the cut.
        std: The standard deviation before the cut.

    Raises:
        ValueError: `std` is negative, or the interval is empty or over 10 sigma out.
    """
    return fill_(tensor, key, truncated_at(mean, std, a, b), algorithm=algorithm)


def _scaled(
    tensor: Tensor, gain: float, mode: Any, base: Any, key: KeyLike, algorithm: Algorithm
) -> Tensor:
    shard = _shards.shard_of(tensor)
    if len(shape := tuple(tensor.shape) if shard is None else shard.global_shape) < 2:
        raise ValueError(f"fans need two dimensions or more, but the shape is {shape}")
    if gain < 0 or math.isnan(gain):
        raise ValueError(f"gain must not be negative, but is {gain}")
    dist = VarianceScaling(gain * gain, mode, base, in_axis=1, out_axis=0)
    return fill_(tensor, key, dist, algorithm=algorithm)


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, *, key: KeyLike, algorithm: Algorithm = "philox"
) -> Tensor:
    """Uniform with variance `2 * gain^2 / (fan_in + fan_out)`.

    Args:
        gain: A factor for the standard deviation.

    Raises:
        ValueError: `gain` is negative, or the global shape has fewer than two dimensions.
    """
    return _scaled(tensor, gain, "fan_avg", "uniform", key, algorithm)


def xavier_normal_(
    tensor: Tensor, gain: float = 1.0, *, key: KeyLike, algorithm: Algorithm = "philox"
) -> Tensor:
    """A normal with variance `2 * gain^2 / (fan_in + fan_out)`; not truncated, unlike JAX's.

    Args:
        gain: A factor for the standard deviation.

    Raises:
        ValueError: `gain` is negative, or the global shape has fewer than two dimensions.
    """
    return _scaled(tensor, gain, "fan_avg", "normal", key, algorithm)


def _kaiming(
    tensor: Tensor,
    a: float,
    mode: str,
    nonlinearity: Any,
    base: str,
    key: KeyLike,
    algorithm: Algorithm,
) -> Tensor:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    gain = torch.nn.init.calculate_gain(nonlinearity, a)
    return _scaled(tensor, gain, mode.lower(), base, key, algorithm)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: FanMode = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    key: KeyLike,
    algorithm: Algorithm = "philox",
) -> Tensor:
    """Uniform with variance `gain^2 / fan`, where the nonlinearity and its slope set the gain.

    Args:
        a: The negative slope of "leaky_relu".
        mode: "fan_in" or "fan_out".
        nonlinearity: A name that `torch.nn.init.calculate_gain` knows.

    Raises:
        ValueError: A name is unknown, or the global shape has fewer than two dimensions.
    """
    return _kaiming(tensor, a, mode, nonlinearity, "uniform", key, algorithm)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: FanMode = "fan_in",
    nonlinearity: str = "leaky_relu",
    *,
    key: KeyLike,
    algorithm: Algorithm = "philox",
) -> Tensor:
    """A normal with variance `gain^2 / fan`; not truncated, unlike JAX's.

    Args:
        a: The negative slope of "leaky_relu".
        mode: "fan_in" or "fan_out".
        nonlinearity: A name that `torch.nn.init.calculate_gain` knows.

    Raises:
        ValueError: A name is unknown, or the global shape has fewer than two dimensions.
    """
    return _kaiming(tensor, a, mode, nonlinearity, "normal", key, algorithm)

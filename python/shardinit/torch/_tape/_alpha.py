"""Sums with `alpha=`, which PyTorch's vector code rounds once and its scalar code may round twice.

A part is always computed by the vector code, so it has the whole's bits if the whole is too, or if
the two kinds of code agree in this build.
"""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from shardinit.torch._sharding import _layouts
from shardinit.torch._tape import _heap, _operators
from shardinit.torch._tape._steps import Call, View

# A multiple of the elements that one turn of the vector loop takes, on any processor.
_TURN = 64

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def has_alpha(step: Call) -> bool:
    name, given = _operators.arguments_of(step)
    return name in ("add", "sub", "rsub") and given.get("alpha", 1) != 1


def is_exact(step: Call) -> bool:
    """Whether it is such a sum, and `compute` gives any part of it the bits that the whole has."""
    if not has_alpha(step):
        return False
    name, given = _operators.arguments_of(step)
    result = step.writes[0]
    views = [view for view in (result, *step.reads) if view.layout.shape]
    if not _operators.is_exact(name, given | {"alpha": 1}, result, step.reads):
        return False
    if any(view.dtype != result.dtype for view in views):
        return False
    if result.dtype not in _FLOATS:
        return not result.dtype.is_floating_point
    agreement = _agreement(result.dtype)
    if agreement.in_strided_runs and agreement.at_the_end_of_runs:
        return True

    layouts = [view.layout.broadcast(result.layout.shape) for view in views]
    if not all(_layouts.is_nested(each.without_repeats()) for each in layouts):
        return False
    walk = _layouts.merged(tuple(reversed(layouts)))
    is_whole_turns = walk[0].shape[-1] % _TURN == 0
    is_contiguous = all(each.strides[-1] == 1 for each in walk)
    return is_contiguous and (is_whole_turns or agreement.at_the_end_of_runs)


class _Agreement(NamedTuple):
    """Where this build of PyTorch gives the vector code's bits."""

    in_strided_runs: bool
    at_the_end_of_runs: bool


@functools.cache
def _agreement(dtype: torch.dtype) -> _Agreement:
    """Each sum is the rounding error of its product, which only a fused multiplication keeps."""
    factors = torch.linspace(1, 2, 2 * _TURN, dtype=torch.float64, device="cpu").to(dtype)
    alpha = torch.tensor(0.7, dtype=dtype, device="cpu")
    terms, number = -(factors * alpha), alpha.item()
    fused = torch.add(terms, factors, alpha=number)
    strided = torch.add(terms[::2], factors[::2], alpha=number)
    short_runs = [slice(1, 1 + length) for length in range(1, _TURN)]
    return _Agreement(
        torch.equal(strided, fused[::2]),
        all(torch.equal(terms[at].add(factors[at], alpha=number), fused[at]) for at in short_runs),
    )


def compute(step: Call, tensors: Mapping[View, torch.Tensor]) -> torch.Tensor:
    """On the CPU, from parts of its operands, which have one shape or no dimensions."""
    like = next(each for each in tensors.values() if each.dim())
    count = like.numel()

    @functools.cache
    def in_whole_turns(view: View) -> torch.Tensor:
        tensor = tensors[view]
        if not tensor.dim():
            return tensor
        if tensor.is_contiguous() and count % _TURN == 0:
            return tensor.view(-1)
        padded = tensor.new_zeros(count + -count % _TURN)
        padded[:count].view(like.shape).copy_(tensor)
        return padded

    with _heap.one_thread():
        result: torch.Tensor = _operators.invoke(step.invocation, in_whole_turns)
    return result[:count].view(like.shape)

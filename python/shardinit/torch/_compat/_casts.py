"""Casts from float64 to 16 or 8 bits. PyTorch 2.10 goes through float32, and so rounds twice."""

import functools

import torch

_DROPPED = 2**39 - 1  # all but 13 bits of the mantissa; float16 has 10


def to_round_once(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Prepares the values, in place, so that any PyTorch casts them to the nearest of the dtype."""
    if values.dtype == torch.float64 and dtype.itemsize < 4 and _rounds_twice(dtype):
        # Rounding to odd: float32 holds the result, and its last bit says whether any was dropped.
        bits = values.view(torch.int64)
        bits.bitwise_or_((bits & _DROPPED).add_(_DROPPED)).bitwise_and_(~_DROPPED)
    return values


@functools.cache
def _rounds_twice(dtype: torch.dtype) -> bool:
    past_a_tie = 1 + torch.finfo(dtype).eps / 2 + 2**-40
    return torch.tensor(past_a_tie, dtype=torch.float64, device="cpu").to(dtype).item() == 1

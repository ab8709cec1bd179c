"""Tells code that uses a deferred model, and does not just edit it, to materialize it first."""

from collections.abc import Sequence
from typing import Any

import torch

from shardinit.torch import _compat
from shardinit.torch._tape._operators import Operator


def check(
    func: Any, described: Operator, tensors: Sequence[torch.Tensor], args: Any, kwargs: Any
) -> None:
    if not all(each.is_meta for each in tensors) and _compat.is_in_a_forward_pass():
        func(*args, **kwargs)

"""Meta memory that `materialize` has replaced for some of its tensors, while others stay on it.

Eagerly they would all go on sharing their values. Now neither side sees the other's writes.
"""

from typing import NamedTuple

import torch

from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout
from shardinit.torch._sharding._shards import layout_of
from shardinit.torch._sharding._spans import Spans
from shardinit.torch._tape import _steps
from shardinit.torch._tape._faults import Fault
from shardinit.torch._tape._steps import Memory, Unknown, View

_MATERIALIZED = "_shardinit_materialized"  # an attribute of a meta storage


class _Materialized(NamedTuple):
    name: str
    footprint: Layout


def footprint(tensor: torch.Tensor) -> Layout:
    """Its bytes in its storage."""
    shape, strides, offset = layout_of(tensor).without_repeats()
    size = tensor.itemsize
    return Layout((*shape, size), (*[stride * size for stride in strides], 1), offset * size)


def note_materialized(name: str, tensor: torch.Tensor) -> None:
    """Call it before the tensor leaves its meta storage."""
    left = _Materialized(name, footprint(tensor))
    vars(tensor.untyped_storage()).setdefault(_MATERIALIZED, Spans()).add(left.footprint, left)


def materialized_from(tensor: torch.Tensor) -> str | None:
    """The name of a tensor that shared memory with this one, until it was materialized alone."""
    spans: Spans[_Materialized] | None = getattr(tensor.untyped_storage(), _MATERIALIZED, None)
    if spans is None or not tensor.numel():
        return None
    own = footprint(tensor)
    return next((name for name, its in spans.near(own) if _layouts.overlap(own, its)), None)


def view_of(tensor: torch.Tensor, name: str, is_write: bool) -> View:
    """For a tensor that shared memory with the one of this name. A read may be harmless, so it is
    an error only once it reaches a weight."""
    if is_write:
        raise ValueError(
            f"code writes to a tensor that shared memory with {name!r}, which was materialized "
            "without it and would miss the write: make this edit before materialize, or "
            "materialize a module that holds both in one call"
        )
    layout = layout_of(tensor)
    view = View(Memory(tensor.dtype, layout), tensor.dtype, layout)
    _steps.append(Unknown(view._replace(layout=layout.without_repeats()), Fault.LEFT_BEHIND))
    return view

"""Which elements of which steps a part of a result depends on."""

from collections.abc import Iterator, Sequence

from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import Layout, row_major
from shardinit.torch._tape import _operators, _steps
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Call, Copy, OtherRanks, Step, View


def refuse_other_ranks(what: str, recipe: Recipe, indices: Sequence[Layout]) -> None:
    """Raises if the result, at these row-major indices, needs values that only other ranks have."""
    if any(isinstance(step, OtherRanks) for step in recipe.origin):
        for step, _ in sources(recipe, indices):
            if isinstance(step, OtherRanks):
                raise ValueError(
                    f"{what} depends on other ranks' shards of {step.writes[0].memory.name!r}, "
                    "which would need communication: give it a rule, or set it after materialize"
                )


def sources(recipe: Recipe, indices: Sequence[Layout]) -> Iterator[tuple[Step, Layout]]:
    """Each step behind these row-major indices of the result, with the positions that count."""
    view, order = recipe.view, row_major(recipe.view.layout.shape)
    pending = [
        (view, recipe.time, positions)
        for index in indices
        for (positions,) in _layouts.translate((index,), order, view.layout)
    ]
    visited = set()
    while pending:
        view, time, positions = need = pending.pop()
        if need in visited:
            continue
        visited.add(need)
        wanted = view.footprint if view.memory.is_reinterpreted else positions
        found, _ = _steps.history(view.memory, time, (wanted.without_repeats(),))
        for (step, written), (part,) in found:
            yield step, written.layout if written.memory.is_reinterpreted else part
            pending += [
                (read, step.time, part_read) for read, part_read in _inputs(step, written, part)
            ]


def _inputs(step: Step, written: View, part: Layout) -> Iterator[tuple[View, Layout]]:
    """The positions of each operand that decide those positions of the result."""
    frame = written.layout
    is_simple = _layouts.is_nested(frame) and not written.memory.is_reinterpreted
    is_pointwise = isinstance(step, Copy) or (
        isinstance(step, Call) and _operators.describe(step.invocation.operator).is_pointwise
    )
    for read in step.reads:
        if is_simple and is_pointwise:
            image, sizes, strides = read.layout.broadcast(frame.shape), [], []
        elif is_simple and (reduced := _operators.reduced_dimensions(step)):
            shape, pitches, offset = read.layout
            kept = [pitch for dim, pitch in enumerate(pitches) if dim not in reduced]
            keeps_dimensions = len(frame.shape) == len(shape)
            image = Layout(frame.shape, pitches if keeps_dimensions else tuple(kept), offset)
            sizes, strides = [shape[dim] for dim in reduced], [pitches[dim] for dim in reduced]
        else:
            yield read, read.layout
            continue
        for (at,) in _layouts.translate((part,), frame, image):
            yield read, Layout((*at.shape, *sizes), (*at.strides, *strides), at.offset)

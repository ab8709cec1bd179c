"""Draws a summary: for each kind of weight, its spread against depth and its histogram."""

import fnmatch
import math
from collections.abc import Iterable, Sequence

import numpy as np

from shardinit._model_plan import folded_names, layer_numbers
from shardinit._summary.findings import grouped, kind_of
from shardinit._summary.tensor import TensorSummary

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("plot needs matplotlib: pip install 'shardinit[plot]'") from error

_COLUMNS = 3
_MOST_KINDS = 36


def plot(tensors: Iterable[TensorSummary], pattern: str) -> Figure:
    chosen = (
        tensor
        for tensor in tensors
        if tensor.is_saved and fnmatch.fnmatchcase(tensor.name, pattern)
    )
    kinds = [kind for kind in grouped(chosen, kind_of) if any(tensor.std > 0 for tensor in kind)]
    if not kinds:
        raise ValueError(f"no tensor that matches {pattern!r} has a spread to draw")
    largest = sorted(kinds, key=lambda kind: -sum(tensor.count for tensor in kind))[:_MOST_KINDS]
    shown = [kind for kind in kinds if kind in largest]

    columns = min(_COLUMNS, len(shown))
    rows = math.ceil(len(shown) / columns)
    figure = pyplot.figure(figsize=(4.4 * columns, 1.9 * rows + 0.2), layout="constrained")
    title = f"The {len(shown)} largest of {len(kinds)} kinds. " if len(shown) < len(kinds) else ""
    if any(tensor.planned_std is not None for kind in shown for tensor in kind):
        title += "Dots are measured, and dashes are planned."
    figure.suptitle(title, fontsize=9)
    cells = figure.subfigures(rows, columns, squeeze=False)
    for cell, kind in zip(np.ravel(np.asarray(cells)), shown, strict=False):
        cell.suptitle(folded_names(tensor.name for tensor in kind), fontsize=9, parse_math=False)
        left, right = cell.subplots(1, 2)
        _draw_spreads(left, kind)
        _draw_histogram(right, kind)
        for axes in (left, right):
            axes.tick_params(labelsize=7)
            axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_spreads(axes: Axes, kind: Sequence[TensorSummary]) -> None:
    depths = [next(iter(layer_numbers(tensor.name)), 0) for tensor in kind]
    axes.plot(depths, [tensor.std for tensor in kind], ".")
    planned = [math.nan if t.planned_std is None else t.planned_std for t in kind]
    axes.plot(depths, planned, "_", color="tab:orange", markersize=9, zorder=1)
    axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.set_ylabel("std", fontsize=8)
    if len(kind) > 1:
        axes.set_xlabel("layer", fontsize=8)
        axes.locator_params("x", integer=True)
    else:
        axes.set_xticks([])


def _draw_histogram(axes: Axes, kind: Sequence[TensorSummary]) -> None:
    """The bins of a narrower tensor lie within those of the widest, so they add up exactly."""
    units = np.linspace(-1, 1, len(kind[0].histogram) + 1)
    widest = max(tensor.histogram_exponent for tensor in kind)
    counts = np.zeros(len(units) - 1)
    for tensor in kind:
        centres = np.ldexp(
            (units[1:] + units[:-1]) / 2, max(tensor.histogram_exponent - widest, -9)
        )
        counts += np.histogram(centres, units, weights=tensor.histogram)[0]
    first, last = np.flatnonzero(counts)[[0, -1]]
    axes.stairs(counts[first : last + 1], np.ldexp(units[first : last + 2], widest), fill=True)
    axes.set_xlabel("value", fontsize=8)
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)

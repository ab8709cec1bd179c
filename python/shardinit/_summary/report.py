"""The summary of a model: printing, comparing and storing it."""

import dataclasses
import html
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING

from shardinit._model_plan import aligned, folded_names
from shardinit._summary.findings import findings_in, grouped, kind_of, spread_of
from shardinit._summary.tensor import TensorSummary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STATISTICS = ("mean", "std", "min", "max")


class Summary(Mapping[str, TensorSummary]):
    """A model's tensors by name. `print` shows what needs a look, and then a table.

    Two summaries are equal if their digests are.

    Attributes:
        digest: 16 hexadecimal digits, which cover the names, dtypes, shapes and every bit, and do
            not depend on the mesh, the device or the framework.
    """

    def __init__(self, tensors: Iterable[TensorSummary], digest: str) -> None:
        self._tensors, self.digest = {tensor.name: tensor for tensor in tensors}, digest

    def __getitem__(self, name: str) -> TensorSummary:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __eq__(self, other: object) -> bool:
        return self.digest == other.digest if isinstance(other, Summary) else NotImplemented

    @property
    def findings(self) -> list[str]:
        """Non-finite values, replicas that disagree, equal random tensors and unplanned spreads."""
        return list(findings_in(self.values()))

    def compare(self, other: "Summary") -> dict[str, str]:
        """The tensors that differ, each with how. An unsaved buffer counts only if both have it."""
        if not isinstance(other, Summary):
            raise TypeError(f"compare takes another summary, not {type(other).__name__}")
        pairs = ((name, self.get(name), other.get(name)) for name in {**self, **other})
        return {name: how for name, own, theirs in pairs if (how := _difference(own, theirs))}

    def plot(self, pattern: str = "*") -> "Figure":
        """Draws each kind of weight's spread against depth, and its histogram. It needs matplotlib.

        Args:
            pattern: A glob for the names of the tensors to draw.

        Returns:
            A figure of pyplot's, to show or to `savefig`.
        """
        from shardinit._summary.plot import plot

        return plot(self.values(), pattern)

    def to_json(self) -> str:
        """All of it, with null for NaN and infinity. `from_json` reads that back."""
        tensors = [
            vars(tensor) | {f: None for f in _STATISTICS if not math.isfinite(getattr(tensor, f))}
            for tensor in self.values()
        ]
        return json.dumps({"digest": self.digest, "tensors": tensors})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Summary":
        """Reads what `to_json`, or `shardinit summary --json`, has written."""
        try:
            stored = json.loads(text)
            return cls(map(_restored, stored["tensors"]), stored["digest"])
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"the text is not a summary's JSON: {error!r}") from None

    def _rows(self) -> list[list[str]]:
        rows = [["name", "shape", "dtype", "mean", "std", "planned", "min", "max", "zeros"]]
        alike = grouped(self.values(), lambda t: (kind_of(t), t.shape, t.dtype, t.planned_std))
        for group in alike:
            first, finite = group[0], [tensor for tensor in group if not math.isnan(tensor.mean)]
            zeros, count = sum(t.zeros for t in group), sum(t.count for t in group)
            rows.append(
                [
                    folded_names(tensor.name for tensor in group)
                    + (f" x{len(group)}" if len(group) > 1 else "")
                    + ("" if first.is_saved else " (unsaved)"),
                    str(first.shape),
                    first.dtype,
                    f"{sum(t.mean for t in finite) / len(finite) if finite else math.nan:.3g}",
                    spread_of(group),
                    "" if first.planned_std is None else f"{first.planned_std:.3g}",
                    f"{min((tensor.min for tensor in finite), default=math.nan):.3g}",
                    f"{max((tensor.max for tensor in finite), default=math.nan):.3g}",
                    f"{100 * zeros / max(count, 1):.3g}%" if zeros * 1000 > count else str(zeros),
                ]
            )
        is_planned = any(row[5] for row in rows[1:])
        return rows if is_planned else [row[:5] + row[6:] for row in rows]

    def _last_line(self) -> str:
        saved = [tensor for tensor in self.values() if tensor.is_saved]
        count = sum(math.prod(tensor.shape) for tensor in saved)
        return f"tensors: {len(saved):,}, elements: {count:,}, digest: {self.digest}"

    def __repr__(self) -> str:
        findings = [f"! {finding}" for finding in self.findings]
        return "\n".join([*findings, aligned(self._rows()), self._last_line()])

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: Iterable[str], style: str = "text-align: left") -> str:
            return "".join(f'<{tag} style="{style}">{html.escape(text)}</{tag}>' for text in texts)

        head, *rows = self._rows()
        body = "".join(f"<tr>{tagged('td', row)}</tr>" for row in rows)
        return (
            # Without these classes, a notebook would typeset a name that has dollar signs.
            '<div class="tex2jax_ignore mathjax_ignore">'
            + tagged("p", self.findings, "font-weight: bold")
            + f"<table><thead><tr>{tagged('th', head)}</tr></thead><tbody>{body}</tbody></table>"
            + tagged("p", [self._last_line()])
            + "</div>"
        )


def _difference(own: TensorSummary | None, theirs: TensorSummary | None) -> str | None:
    if own is None or theirs is None:
        only = own or theirs
        is_saved = only is not None and only.is_saved
        return f"only in the {'first' if own else 'second'}" if is_saved else None
    if own.shape != theirs.shape:
        return f"shape {own.shape} against {theirs.shape}"
    if own.dtype != theirs.dtype:
        return f"dtype {own.dtype} against {theirs.dtype}"
    if own.digest != theirs.digest:
        first, second = f"{own.std:.3g}", f"{theirs.std:.3g}"
        return "other values" + (f", with std {first} against {second}" if first != second else "")
    if own.is_saved != theirs.is_saved:
        return f"saved only in the {'first' if own.is_saved else 'second'}"
    return None


def _restored(fields: dict[str, object]) -> TensorSummary:
    tensor = TensorSummary(**fields)  # type: ignore[arg-type]
    tuples = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    nans = {name: math.nan for name in _STATISTICS if fields[name] is None}
    return dataclasses.replace(tensor, **tuples, **nans)  # type: ignore[arg-type]

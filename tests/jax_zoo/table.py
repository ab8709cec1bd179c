"""The census's results, as tables. docs/census.md has part of the first."""

from collections import Counter
from dataclasses import dataclass

from jax_zoo.comparison import Outcome
from jax_zoo.judge import Verdict

COSTS = [
    *("Temporaries: stock", "accelerated"),
    *("Compiling: stock", "accelerated"),
    *("Drawn by JAX: stock", "accelerated"),
]


@dataclass(frozen=True)
class Library:
    title: str
    verdicts: dict[str, Verdict]
    left_out: Counter[str]

    @property
    def passes(self):
        return bool(self.verdicts) and all(verdict.passes for verdict in self.verdicts.values())


def markdown(header, rows, alignment):
    lines = [header, ["---", *[alignment] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def size(count):
    for unit, name in ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if count >= unit:
            return f"{count / unit:.1f} {name}"
    return f"{count} B"


def summary_row(title, verdicts):
    outcomes = Counter(verdict.outcome for verdict in verdicts)
    compiled = [verdict for verdict in verdicts if verdict.stock]
    sides = [each.stock for each in compiled], [each.accelerated for each in compiled]
    return [
        title,
        len(verdicts),
        outcomes[Outcome.EQUAL],
        outcomes[Outcome.ROUNDED],
        outcomes[Outcome.REDRAWN],
        sum(not verdict.passes for verdict in verdicts),
        *(size(max((cost.temporary_bytes for cost in side), default=0)) for side in sides),
        *(f"{sum(cost.compile_seconds for cost in side):.0f} s" for side in sides),
        *(size(sum(cost.bytes_drawn_by_jax for cost in side)) for side in sides),
    ]


def model_row(name, verdict):
    costs = verdict.stock, verdict.accelerated
    return [
        name,
        verdict.outcome,
        f"{verdict.parameters / 1e6:,.0f} M",
        *(size(cost.temporary_bytes) for cost in costs),
        *(f"{cost.compile_seconds:.1f} s" for cost in costs),
        *(size(cost.bytes_drawn_by_jax) for cost in costs),
    ]


def render(libraries):
    header = ["Library", "Models", "Equal", "Rounded", "Redrawn", "Failed"]
    rows = [summary_row(each.title, list(each.verdicts.values())) for each in libraries]
    named = {
        f"{each.title}: `{name}`": verdict
        for each in libraries
        for name, verdict in each.verdicts.items()
    }
    everything = list(named.values())
    parts = [markdown([*header, *COSTS], [*rows, summary_row("All", everything)], "---:")]
    rows = [model_row(name, verdict) for name, verdict in named.items() if verdict.stock]
    parts.append(markdown(["Model", "Weights", "Compiled size", *COSTS], rows, "---:"))
    remarks = [
        [name, verdict.outcome, verdict.reason, verdict.warning or "none"]
        for name, verdict in named.items()
        if not verdict.passes or verdict.warning
    ]
    if remarks:
        parts.append(markdown(["Model", "Outcome", "Why", "Warning"], remarks, "---"))
    left_out = [
        f"{each.title} leaves out {count}: each {reason}."
        for each in libraries
        for reason, count in each.left_out.items()
    ]
    if rounded := [each.sigmas for each in everything if each.outcome is Outcome.ROUNDED]:
        parts.append(f"The largest rounding is {max(rounded):.1e} sigma.")
    return "\n\n".join([*parts, "\n".join(left_out)]).strip()

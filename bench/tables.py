"""The names that the suites share with the report, and Markdown tables of their figures."""

import math
from collections.abc import Mapping, Sequence

Figures = Mapping[str, float]
"""One suite's medians by case. A case that was not measured is NaN."""

Results = Mapping[str, Figures]
"""Figures by suite."""

Rows = dict[str, Sequence[str]]
"""Cells by the row's label."""

WORKS = ("uniform", "normal", "truncated")
LIBRARIES = {
    "si_philox": "shardinit.fill, philox",
    "sj_philox": "shardinit.jax, philox",
    "sj_threefry": "shardinit.jax, threefry",
    "numpy": "NumPy (PCG64)",
    "randompack_sfc64simd": "randompack, sfc64simd",
    "randompack_x256++simd": "randompack, x256++simd",
    "torch": "PyTorch",
    "torch_philox": "PyTorch, stateless Philox",
    "jax_philox4x32": "JAX, philox4x32 keys",
    "jax_threefry2x32": "JAX, default keys",
    "jax_rbg": "JAX, rbg keys",
}
# Each leaves a rank between 3 and 8 GB of bfloat16.
WORLD_SIZES = {"DeepSeek-V3": 256, "Qwen3-235B": 128, "gpt-oss-120b": 64, "Flux": 8, "Wan": 8}
BFLOAT16_ROUTES = {"built": "built in bfloat16", "cast": "cast afterwards"}
ABSENT = "-"

TIE = 1.05
"""Speeds within this factor of each other count as level."""


def number(value: float, decimals: int | None = None) -> str:
    if math.isnan(value):
        return ABSENT
    if decimals is None:
        decimals = sum(value < limit for limit in (100, 10, 0.1))
    return f"{value:,.{decimals}f}"


def lead(ratio: float) -> str:
    """Our speed as a multiple of a peer's, with a word for it unless we win."""
    if ratio < 1 / TIE:
        return f"{number(ratio)} (we lose)"
    if ratio <= TIE:
        return f"{number(ratio)} (a tie)"
    return number(ratio)


def table(title: str, columns: Sequence[str], rows: Rows) -> str:
    """Leaves out the rows that have no figure, and is empty if none has."""
    lines = [[label, *cells] for label, cells in rows.items() if set(cells) != {ABSENT}]
    if not lines:
        return ""
    lines = [["", *columns], ["---", *["---:"] * len(columns)], *lines]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def interface_ratios(figures: Figures) -> dict[str, float]:
    """Our speed over the stock way's, by label, the worst first."""
    cases = sorted((case for case in figures if case.startswith("ratio/")), key=figures.__getitem__)
    return {case.removeprefix("ratio/"): figures[case] for case in cases}


def fastest(figures: Figures, prefix: str) -> str:
    """The fastest case whose name starts so, or the prefix, which has no figure."""
    measured = [name for name in figures if name.startswith(prefix) and figures[name] > 0]
    return max(measured, key=figures.__getitem__, default=prefix)

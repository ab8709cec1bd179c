"""From the benchmarks' samples to the tables of docs/performance.md and the README's chart."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chart
import targets
from suites import medians
from tables import LIBRARIES, WORKS, Machines, Results, Rows, number, table

MARK = "<!-- ./dev bench writes all that follows. -->"
INSTRUCTION_SETS = {"avx512": "AVX-512", "avx2": "AVX2", "neon": "NEON", "scalar": "scalar"}

VARIATIONS = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "float64": "float64",
    "two_threads": "two threads",
    "avx2": "held to AVX2",
    "scalar": "held to scalar",
    "fresh": "fresh memory",
    "rows": "row shard",
    "block": "block shard",
    "columns_128": "128 columns",
    "columns_8": "8 columns",
    "transposed": "transposed",
    "odd_offset": "odd offset",
    "far_offset": "offset 2^59",
}
OTHER_KERNELS = {
    "memset/zero": "`memset` to zero",
    "memset/nonzero": "`memset` to another byte",
    "memset/zero/fresh": "`memset` to zero, fresh memory on small pages",
    "philox/bits": "philox, raw words",
    "philox/truncated/3_sigma": "philox, truncated at 3 sigma",
    "philox/small_tensors": "philox, truncated, 512 tensors of 64 KiB",
    "philox/small_tensors/two_threads": "the same, two threads",
}


def rates(
    title: str, machines: Machines, suite: str, cases: dict[str, str], columns: Sequence[str]
) -> str:
    """`cases` maps a case's name, with {} for the column, to its label."""

    def rows(results: Results) -> Rows:
        return {
            label: [number(results[suite][case.format(column)]) for column in columns]
            for case, label in cases.items()
        }

    return table(f"{title} (elements a nanosecond)", columns, machines, rows)


def libraries(machines: Machines) -> str:
    cases = {f"{name}/{{}}": label for name, label in LIBRARIES.items()}
    cases |= {f"{name}/{{}}/1KiB": f"{label}, 1 KiB" for name, label in LIBRARIES.items()}
    return rates("Python libraries on one core", machines, "one_core", cases, WORKS)


def kernels(machines: Machines) -> list[str]:
    cases = {}
    for name in ("philox", "threefry"):
        cases[f"{name}/{{}}"] = name
        cases |= {f"{name}/{{}}/{each}": f"{name}, {label}" for each, label in VARIATIONS.items()}
    cases |= {"mkl/{}": "oneMKL Philox4x32-10", "random123/{}": "plain Random123"}
    sizes = ("1KiB", "64KiB", "1MiB", "16MiB", "", "1GiB", "4GiB")
    by_size = {f"{{}}/{size}".rstrip("/"): size or "256MiB" for size in sizes}
    return [
        rates("Kernels", machines, "kernels", cases, WORKS),
        rates("Other kernel cases", machines, "kernels", OTHER_KERNELS, [""]),
        rates("Sizes", machines, "kernels", by_size, ["philox/uniform", "memset/zero"]),
    ]


def layer_rows(results: Results) -> Rows:
    return {
        label: [number(2**26 / results["layer"][f"{name}/layer"] / 1e6)]
        for name, label in {**LIBRARIES, "jax_zeros": "`jnp.zeros`"}.items()
    }


def compilation_rows(results: Results) -> Rows:
    figures = results["compilation"]
    return {
        label: [number(figures[f"{name}/compile"]), number(figures[f"{name}/temporaries"] / 2**20)]
        for name, label in {**LIBRARIES, "sj_threefry": "`accelerate`"}.items()
    }


def many_draws_rows(results: Results) -> Rows:
    figures = results["many_draws"]
    return {
        f"{count:,} x {label}": [
            number(figures[f"{name}/{count}/{part}"]) for part in ("compile", "total")
        ]
        for count in (560, 5600)
        for name, label in {"sj_threefry": "`lecun_normal`", "jax_zeros": "`zeros`"}.items()
    }


def torch_rows(results: Results) -> Rows:
    figures = results["torch_model"]
    return {
        f"{library}, {dtype}, {bounds}": [
            number(figures[f"{who}/{cut}/{dtype}"]),
            number(figures[f"{who}/{cut}/{dtype}/peak"], decimals=3),
        ]
        for cut, bounds in {"model": "cut at 2 sigma", "uncut": "default bounds"}.items()
        for dtype in ("float32", "bfloat16")
        for who, library in {"st_philox": "shardinit.torch", "torch": "PyTorch"}.items()
    }


def recording_rows(results: Results) -> Rows:
    figures = results["torch_recording"]
    models = {"70B": "70B Llama, one rank of 1,024", "1000": "1,000 small tensors"}
    models |= {"10000": "10,000 small tensors", "100000": "100,000 small tensors"}
    routes = ("meta", "deferred", "zeroed", "recorded", "unrecorded")
    return {
        label: [number(figures[f"{route}/{model}"], decimals=3) for route in routes]
        + [number(figures[f"recorded/{model}/peak"], decimals=3)]
        for model, label in models.items()
    }


def growth_rows(results: Results) -> Rows:
    figures = results["torch_recording"]
    cases = {
        "deferred": "`deferred`, tensors",
        "recorded": "`materialize`, recorded tensors",
        "unrecorded": "`materialize`, unrecorded tensors",
        "rules": "`materialize`, exact-name rules",
        "rows": "`materialize`, rows written one by one",
        "flat": "`materialize`, parameters on one flat buffer",
    }
    return {
        label: [number(figures[f"{case}/10000"] / figures[f"{case}/1000"] / 10)]
        for case, label in cases.items()
    }


def recording(machines: Machines) -> list[str]:
    columns = ["meta build", "`deferred`", "`to_empty`, `zero_`", "`materialize`"]
    columns += ["the same, unrecorded", "peak memory / weights"]
    growth = "Time for each of 10,000, against each of 1,000"
    return [
        table("Recording a PyTorch model (seconds)", columns, machines, recording_rows),
        table(growth, [""], machines, growth_rows),
    ]


def models(machines: Machines) -> list[str]:
    layer = "Jitted `lecun_normal`, 8192 x 8192, fresh memory, every core"
    compiling = "Tracing and compiling an unrolled 80-layer, 70B-class NNX model for 8 devices"
    many = "Compiling many arrays for 8 devices, draws under `accelerate` (CPU seconds)"
    torch = "`trunc_normal_` of 1.1B parameters from the meta device, every core"
    return [
        table(layer, ["milliseconds"], machines, layer_rows),
        table(compiling, ["seconds", "MiB of temporaries a device"], machines, compilation_rows),
        table(many, ["in XLA", "with tracing and lowering"], machines, many_draws_rows),
        table(torch, ["seconds", "peak memory / weights"], machines, torch_rows),
    ]


def results_of(record: dict[str, Any]) -> Results:
    results: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(lambda: math.nan))
    for suite, samples in record["suites"].items():
        results[suite].update(medians(samples))
    return results


def write(records: dict[str, Any], docs: Path) -> None:
    named = {name: records[each] for each, name in INSTRUCTION_SETS.items() if each in records}
    machines = {name: results_of(record) for name, record in named.items()}
    gpu_cases = {case: case for results in machines.values() for case in results["gpu"]}
    summary = table("Targets, as ratios of speed", [""], machines, targets.rows)
    parts = [
        f"{MARK}\n\n## Machines\n",
        "".join(f"- **{name}:** {record['machine']}.\n" for name, record in named.items()),
        summary,
        libraries(machines),
        *models(machines),
        *recording(machines),
        *kernels(machines),
        rates("GPU", machines, "gpu", gpu_cases, [""]),
    ]
    page = docs / "performance.md"
    page.write_text(page.read_text().partition(MARK)[0] + "\n".join(filter(None, parts)))
    for name, results in machines.items():
        if results["one_core"]:
            chart.draw(results["one_core"], name, docs / "performance.svg")
            break
    print(summary)

"""From the benchmarks' samples to tables: the main ones for docs/performance.md, and details."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import issue_limit
from huge_pages import CONDITIONS
from suites import medians
from tables import (
    BFLOAT16_ROUTES,
    LIBRARIES,
    WORKS,
    WORLD_SIZES,
    Figures,
    Results,
    Rows,
    fastest,
    interface_ratios,
    lead,
    number,
    table,
)
from timing import Samples

MARK = "<!-- ./dev bench writes all that follows. -->"
INSTRUCTION_SETS = {"avx512": "AVX-512", "avx2": "AVX2", "neon": "NEON", "scalar": "scalar"}

VARIATIONS = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "float8_e4m3fn": "float8_e4m3fn",
    "float8_e5m2": "float8_e5m2",
    "float64": "float64",
    "two_threads": "two threads",
    "avx2": "held to AVX2",
    "scalar": "held to scalar",
    "fresh": "fresh memory, huge pages",
    "rows": "row shard",
    "block": "block shard",
    "columns_128": "128 columns",
    "columns_8": "8 columns",
    "transposed": "transposed",
    "odd_offset": "odd offset",
    "far_offset": "offset 2^59",
}
OTHER_KERNELS = {
    "memset/zero/fresh": "`memset` to zero, fresh memory, huge pages",
    "memset/zero/fresh_small_pages": "the same, small pages",
    "philox/bits": "philox, raw words",
    "threefry/bits": "threefry, raw words",
    "philox/normal/columns_128/misaligned": "philox, normal, 128 columns, off a cache line",
    "philox/truncated/3_sigma": "philox, truncated at 3 sigma",
    "philox/small_tensors": "philox, truncated, 512 tensors of 64 KiB",
    "philox/small_tensors/two_threads": "the same, two threads",
}
LLAMA_PEERS = {"eager": "an eager build", "from_meta": "`init_weights`", "zeroed": "`zero_`"}


def rates(title: str, figures: Figures, cases: Mapping[str, str], columns: Sequence[str]) -> str:
    """`cases` maps a case's name, with {} for the column, to its label."""
    rows: Rows = {
        label: [number(figures[case.format(column)]) for column in columns]
        for case, label in cases.items()
    }
    return table(f"{title} (elements a nanosecond)", columns, rows)


def limit_rows(kernels: Figures, instruction_set: str) -> Rows:
    ours = [kernels[f"philox/{work}"] for work in WORKS]
    rows: Rows = {"philox, elements a nanosecond": [number(rate) for rate in ours]}
    issue_rate = kernels[f"issue/{instruction_set}"]
    if not math.isnan(issue_rate):
        counts = [issue_limit.operations_an_element(instruction_set, work) for work in WORKS]
        limits = [issue_rate / count for count in counts]
        rows["vector operations an element, at least"] = [number(count) for count in counts]
        rows[f"the limit, at {number(issue_rate)} operations a nanosecond"] = [
            number(limit) for limit in limits
        ]
        rows["our share of the limit"] = [
            number(rate / limit) for rate, limit in zip(ours, limits, strict=True)
        ]
    for case, what in {"memset/nonzero": "a nonzero byte", "memset/zero": "zero"}.items():
        label = f"our share of `memset` to {what} ({number(kernels[case])} elements a nanosecond)"
        rows[label] = [number(rate / kernels[case]) for rate in ours]
    return rows


def mkl_label(case: str) -> str:
    _, _, generator, method, _ = case.split("/")
    return f"oneMKL {generator}, method {method}"


def peer_rows(results: Results) -> Rows:
    """Each peer beside the fill of ours that took turns with it."""
    kernels, libraries = results["kernels"], results["one_core"]
    rows: Rows = {}

    def add(label: str, theirs: float, ours: float) -> None:
        if not math.isnan(theirs):
            rows[label] = [number(theirs), number(ours), lead(ours / theirs)]

    for work in WORKS:
        ours = kernels[f"philox/{work}"]
        mkl = fastest(kernels, f"mkl/{work}/")
        if not math.isnan(kernels[mkl]):
            add(f"{work}: {mkl_label(mkl)}", kernels[mkl], ours)
        add(f"{work}: plain Random123", kernels[f"random123/{work}"], ours)
        peers = {
            name: libraries[f"{name}/{work}"]
            for name in LIBRARIES
            if name[:3] not in ("si_", "sj_")
        }
        best = fastest(peers, "")
        if best:
            add(f"{work}: {LIBRARIES[best]}", peers[best], libraries[f"si_philox/{work}"])
    return rows


def one_core_tables(results: Results, instruction_set: str) -> list[str]:
    return [
        table(
            "Against the processor's limit", WORKS, limit_rows(results["kernels"], instruction_set)
        ),
        table(
            "Against the fastest peers (elements a nanosecond)",
            ["peer", "philox", "ratio"],
            peer_rows(results),
        ),
    ]


def layer_rows(layer: Figures) -> Rows:
    rows: Rows = {
        label: [number(layer[f"{name}/{condition}"] * 1000) for condition in CONDITIONS]
        for name, label in {**LIBRARIES, "jax_zeros": "`jnp.zeros`"}.items()
    }
    peers = {"jax_threefry2x32": "default keys", "jax_philox4x32": "philox4x32 keys"}
    for name, label in (peers | {"jax_zeros": "`jnp.zeros`"}).items():
        rows[f"philox's speed against {label}"] = [
            lead(layer[f"{name}/{condition}"] / layer[f"sj_philox/{condition}"])
            for condition in CONDITIONS
        ]
    return rows


def llama_rows(llama: Figures, dtype: str) -> Rows:
    def seconds(route: str) -> list[float]:
        return [llama[f"{route}/{dtype}/{condition}"] for condition in CONDITIONS]

    peak = number(llama[f"recorded/{dtype}/peak/both"], decimals=3)
    rows: Rows = {
        f"{dtype}: seconds, in {peak} of the weights' memory": [*map(number, seconds("recorded"))]
    }
    for route, label in LLAMA_PEERS.items():
        pairs = zip(seconds(route), seconds("recorded"), strict=True)
        rows[f"{dtype}: speed against {label}"] = [lead(theirs / ours) for theirs, ours in pairs]
    return rows


def fresh_memory_tables(results: Results) -> list[str]:
    conditions = list(CONDITIONS.values())
    layer = "Jitted `lecun_normal`, 8192 x 8192 (milliseconds)"
    llama = llama_rows(results["llama"], "float32") | llama_rows(results["llama"], "bfloat16")
    return [
        table(layer, conditions, layer_rows(results["layer"])),
        table("`deferred` and `materialize` of a 1.1B Hugging Face Llama", conditions, llama),
    ]


def interfaces_table(figures: Figures, against_our_draw: bool) -> str:
    rows: Rows = {
        f"`{label}`": [lead(ratio)]
        for label, ratio in interface_ratios(figures).items()
        if label.endswith("our plain draw") == against_our_draw
    }
    title = "Each interface / its peer, the worst first"
    if against_our_draw:
        title = "Steps after a draw / `fill_` alone, for 4096 x 14336 on one core"
    return table(title, ["our speed over the peer's"], rows)


def ranks_table(figures: Figures) -> str:
    rows: Rows = {}
    for model, world_size in WORLD_SIZES.items():
        for route, label in BFLOAT16_ROUTES.items():
            case = f"{model}/{route}"
            seconds = figures[f"{case}/seconds"]
            rows[f"{model} on {world_size} ranks, {label}"] = [
                number(figures[f"{case}/bytes"] / 1e9),
                number(seconds),
                number(seconds / figures[f"{case}/one_buffer"]),
                number(seconds / figures[f"{case}/same_tensors"]),
                number(figures[f"{case}/peak"], decimals=3),
            ]
    columns = [
        "GB",
        "seconds",
        "time / plain draw of one buffer",
        "time / plain draws of the same tensors",
        "peak memory / weights",
    ]
    return table("One rank of a full-size model, on every core", columns, rows)


def models_table(figures: Figures) -> str:
    def each_count(figure: Callable[[str], float]) -> list[str]:
        return [number(figure(threads)) for threads in "12"]

    def batch_overhead(threads: str) -> float:
        return (figures[f"batch/{threads}/call"] - figures[f"batch/{threads}/one_draw"]) * 1e6 / 1e4

    rows: Rows = {
        "a 70B Llama's rank of 1.2B bfloat16: seconds": each_count(
            lambda threads: figures[f"llama/{threads}/call"]
        ),
        "its time / one plain draw of as many": each_count(
            lambda threads: figures[f"llama/{threads}/call"] / figures[f"llama/{threads}/one_draw"]
        ),
        "its rise in resident memory, KiB": each_count(
            lambda threads: figures[f"llama/{threads}/bytes"] / 1024
        ),
        "10,000 tensors of 1 KiB: microseconds each, above one plain draw": each_count(
            batch_overhead
        ),
    }
    return table("The model call and the batch, in touched memory", ["one thread", "two"], rows)


def compilation_table(figures: Figures) -> str:
    rows: Rows = {
        label: [number(figures[f"{name}/compile"]), number(figures[f"{name}/temporaries"] / 2**20)]
        for name, label in {**LIBRARIES, "sj_threefry": "`accelerate`"}.items()
    }
    title = "Tracing and compiling an unrolled 80-layer, 70B-class NNX model for 8 devices"
    return table(title, ["seconds", "MiB of temporaries a device"], rows)


def many_draws_table(figures: Figures) -> str:
    rows: Rows = {
        f"{count:,} x {label}": [
            number(figures[f"{name}/{count}/{part}"]) for part in ("compile", "total")
        ]
        for count in (560, 5600)
        for name, label in {"sj_threefry": "`lecun_normal`", "jax_zeros": "`zeros`"}.items()
    }
    title = "Compiling many arrays for 8 devices, draws under `accelerate` (CPU seconds)"
    return table(title, ["in XLA", "with tracing and lowering"], rows)


def eager_table(figures: Figures) -> str:
    models = {
        "quantized": "48 layers, quantized to int8",
        "float8": "48 layers, cast to float8",
        "noise": "noise added to 48 donated weights",
        "looks": "a look at each of 100 small layers",
    }
    rows: Rows = {
        label: [
            number(figures[f"{name}/{model}/{unit}"])
            for unit in ("seconds", "MiB")
            for name in ("jax", "sj")
        ]
        for model, label in models.items()
    }
    columns = ["CPU seconds: JAX", "`accelerate`", "rise of peak memory, MiB: JAX", "`accelerate`"]
    return table("Eager calls, each in a new process", columns, rows)


def recording_table(figures: Figures) -> str:
    models = {"70B": "70B Llama, one rank of 1,024"}
    models |= {str(count): f"{count:,} small tensors" for count in (1_000, 10_000, 100_000)}
    routes = {
        "meta": "meta build",
        "deferred": "`deferred`",
        "zeroed": "`to_empty`, `zero_`",
        "recorded": "`materialize`",
        "unrecorded": "the same, unrecorded",
    }
    rows: Rows = {
        label: [number(figures[f"{route}/{model}"], decimals=3) for route in routes]
        + [number(figures[f"recorded/{model}/peak"], decimals=3)]
        for model, label in models.items()
    }
    columns = [*routes.values(), "peak memory / weights"]
    return table("Recording a PyTorch model, default pages (seconds)", columns, rows)


def growth_table(figures: Figures) -> str:
    cases = {
        "deferred": "`deferred`, tensors",
        "recorded": "`materialize`, recorded tensors",
        "unrecorded": "`materialize`, unrecorded tensors",
        "rules": "`materialize`, exact-name rules",
        "rows": "`materialize`, rows written one by one",
        "flat": "`materialize`, parameters on one flat buffer",
    }
    rows: Rows = {
        label: [number(figures[f"{case}/10000"] / figures[f"{case}/1000"] / 10)]
        for case, label in cases.items()
    }
    return table("Time for each of 10,000, against each of 1,000", ["ratio"], rows)


def planning_tables(results: Results) -> list[str]:
    return [
        compilation_table(results["compilation"]),
        many_draws_table(results["many_draws"]),
        eager_table(results["eager"]),
        recording_table(results["recording"]),
        growth_table(results["recording"]),
    ]


def kernel_tables(kernels: Figures) -> list[str]:
    cases = {}
    for name in ("philox", "threefry"):
        cases[f"{name}/{{}}"] = name
        cases |= {f"{name}/{{}}/{each}": f"{name}, {label}" for each, label in VARIATIONS.items()}
    sizes = ("1KiB", "64KiB", "1MiB", "16MiB", "", "1GiB", "4GiB")
    by_size = {f"{{}}/{size}".rstrip("/"): size or "256MiB" for size in sizes}
    return [
        rates("Dtypes, threads and shards", kernels, cases, WORKS),
        rates("Sizes", kernels, by_size, ["philox/uniform", "memset/zero"]),
        rates("Other cases", kernels, OTHER_KERNELS, [""]),
    ]


def section(title: str, tables: Sequence[str]) -> str:
    return "\n".join([f"## {title}\n", *filter(None, tables)]) if any(tables) else ""


def results_of(suites: Mapping[str, Samples]) -> Results:
    results: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(lambda: math.nan))
    for suite, samples in suites.items():
        results[suite].update(medians(samples))
    return results


def figures(record: Mapping[str, Any]) -> str:
    """The generated part of the page."""
    results, instruction_set = results_of(record["suites"]), record["instruction_set"]
    gpu = rates("Kernels", results["gpu"], {case: case for case in results["gpu"]}, [""])
    sections = [
        f"## Machine\n\n{INSTRUCTION_SETS[instruction_set]}: {record['machine']}.\n",
        section("One core", one_core_tables(results, instruction_set)),
        section("Interfaces", [interfaces_table(results["interfaces"], against_our_draw=False)]),
        section("Fresh memory, every core", fresh_memory_tables(results)),
        section("Compiling", [compilation_table(results["compilation"])]),
        section("GPU", [gpu]),
    ]
    return "\n".join(filter(None, sections))


def details(results: Results) -> str:
    """The tables that `./dev bench` prints, and the page leaves out."""
    libraries = {f"{name}/{{}}": label for name, label in LIBRARIES.items()}
    tables = [
        rates("Python libraries, at 64 MiB", results["one_core"], libraries, WORKS),
        *kernel_tables(results["kernels"]),
        interfaces_table(results["interfaces"], against_our_draw=True),
        models_table(results["models"]),
        ranks_table(results["ranks"]),
        *planning_tables(results),
    ]
    return "\n".join(filter(None, tables))


def write(record: Mapping[str, Any], page: Path) -> None:
    page.write_text(f"{page.read_text().partition(MARK)[0]}{MARK}\n\n{figures(record)}")

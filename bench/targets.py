"""The speed targets, each a ratio within one run. They are printed, and stay out of the manual."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tables import (
    BFLOAT16_ROUTES,
    WORKS,
    WORLD_SIZES,
    Results,
    Rows,
    fastest,
    interface_ratios,
    number,
    table,
)


class Target(NamedTuple):
    case: str
    measured: float
    required: float = 0
    goal: float = 0


INTERFACES = {
    "/ our plain draw": 0.8,
    "sparse_": 0.05,
    "orthogonal_": 0.9,
    "model: bernoulli_": 3,
    "model: randint": 3,
    "EfficientNet": 1,
    "Encodec": 1,
    "torchao": 1,
    "/ a meta build": 0.67,
    "/ to_empty and zero_": 0.8,
    "/ importing PyTorch": 3,
    "/ nn.init.normal_": 0.5,
    "channels-last": 0.6,
    "get_slice": 0.5,
    "si.fill, 16 x 16": 0.5,
    "si.fill, 8 x 8": 0.5,
    "vmapped keys": 1,
    "200 eager calls": 0.5,
    "accelerate, bits": 4,
    "accelerate, bernoulli": 4,
    "accelerate, randint": 4,
    "/ PyTorch and SHA-256": 3,
}
"""The required ratio of each case whose label has these words."""


def within_one_build(results: Results) -> list[Target]:
    """Where a target covers several distributions or dtypes, it takes the worst."""
    k, core, layer = results["kernels"], results["one_core"], results["layer"]

    def worst(*variations: str) -> float:
        return np.min([k[f"philox/{w}/{v}"] / k[f"philox/{w}"] for w in WORKS for v in variations])

    def over_mkl(work: str, theirs: str) -> float:
        return k[f"philox/{work}"] / k[fastest(k, f"mkl/{theirs}/")]

    def over_jax(work: str) -> float:
        return core[f"sj_threefry/{work}"] / core[f"jax_threefry2x32/{work}"]

    def layer_over(peer: str) -> float:
        return layer[f"{peer}/defaults"] / layer["sj_philox/defaults"]

    compiled = results["compilation"]
    compiling = compiled["jax_threefry2x32/compile"] / compiled["sj_threefry/compile"]
    ranks = results["ranks"]
    cases = [f"{model}/{route}" for model in WORLD_SIZES for route in BFLOAT16_ROUTES]
    rank = np.min([ranks[f"{case}/one_buffer"] / ranks[f"{case}/seconds"] for case in cases])
    models = results["models"]
    model_call = min(models[f"llama/{n}/one_draw"] / models[f"llama/{n}/call"] for n in "12")
    beside = max(models[f"llama/{n}/bytes"] for n in "12")
    extra = max(models[f"batch/{n}/call"] - models[f"batch/{n}/one_draw"] for n in "12") / 10_000

    def over_raw_words(dtype: str) -> float:
        return min(k[f"threefry/{work}/{dtype}"] for work in WORKS[1:]) / k["threefry/bits"]

    return [
        Target("uniform, against oneMKL's fastest", over_mkl("uniform", "uniform"), goal=1),
        Target("normal, against oneMKL's fastest", over_mkl("normal", "normal"), 1.1, 1.5),
        Target("truncated, against that normal", over_mkl("truncated", "normal"), 1.4, 2),
        Target("bfloat16 and float16, against float32", worst("bfloat16", "float16"), 0.85, 1),
        Target("float8, against float32", worst("float8_e4m3fn", "float8_e5m2"), 0.8),
        Target("a column shard 128 wide, against flat", worst("columns_128"), 0.8, 0.95),
        Target("a column shard 8 wide, against flat", worst("columns_8"), 0.25, 0.5),
        Target("a transposed view, against flat", worst("transposed"), 0.25, 0.5),
        Target("AVX2, against AVX-512", worst("avx2"), 0.5),
        Target("two threads, against one", worst("two_threads"), 1.85, 2),
        Target("4 GiB, against 256 MiB", k["philox/uniform/4GiB"] / k["philox/uniform"], goal=1),
        Target("jitted `lecun_normal`, against `jnp.zeros`", layer_over("jax_zeros"), 1, 2),
        Target("jitted `lecun_normal`, against JAX's", layer_over("jax_threefry2x32"), 10),
        Target("`threefry` uniform, against JAX's", over_jax("uniform"), 15),
        Target("`threefry` normals, against JAX's", min(map(over_jax, WORKS[1:])), 8),
        Target("compiling 80 layers, against JAX", compiling, 10),
        Target("one rank of a full-size model, against one plain draw", rank, 0.8),
        Target("the C++ model call, against one plain draw", model_call, 0.91),
        Target("1 MiB, against its memory beside the weights", 2**20 / max(beside, 1), 1),
        Target("1 microsecond, against a tensor's cost in a batch", 1e-6 / max(extra, 1e-9), 1),
        Target(
            "`threefry` normals in bfloat16, against raw words", over_raw_words("bfloat16"), 0.8
        ),
        Target("`threefry` normals in float16, against raw words", over_raw_words("float16"), 0.6),
        *(
            Target(label, ratio, required)
            for label, ratio in interface_ratios(results["interfaces"]).items()
            for words, required in INTERFACES.items()
            if words in label
        ),
    ]


def over_the_release(ratios: Mapping[str, float], suffix: str) -> list[Target]:
    """These are for AVX2, whose rows' names end in `suffix`."""
    aims = {
        "philox/uniform": (1.1, 1.35),
        "philox/normal": (1.25, 1.8),
        "philox/truncated": (1.2, 1.6),
        "threefry/normal": (1.1, 0),
        "threefry/truncated": (1.1, 0),
    }
    return [
        Target(row + suffix, ratios[row + suffix], *aim)
        for row, aim in aims.items()
        if row + suffix in ratios
    ]


def summary(targets: Sequence[Target]) -> str:
    rows: Rows = {}
    for case, measured, required, goal in targets:
        aims = (f"{name} {aim:g}" for name, aim in (("required", required), ("goal", goal)) if aim)
        verdict = "MISSED " if measured < required else ""
        rows[f"{case} ({', '.join(aims)})"] = [verdict + number(measured)]
    return table("Targets", ["ratio of speeds"], rows)

"""The steps that time the GPU, and the targets for their results."""

import statistics
import sys
from typing import Any

import building
from machine import need_gpu
from runner import Row, Shell

sys.path.append(str(building.ROOT / "bench"))
import suites

# Each is a case, its peer, and the least ratio of their speeds on an H100 in float32.
TARGETS = [
    ("philox/uniform", "memset/zero", 0.9),
    ("philox/truncated", "memset/zero", 0.9),
    ("philox/uniform", "curand/uniform", 1.0),
    ("philox/normal", "curand/normal", 1.0),
    ("jax: shardinit philox/truncated", "jax: jax.random, threefry2x32/truncated", 2.0),
    ("jax: shardinit threefry/uniform", "jax: jax.random, threefry2x32/uniform", 1.0),
    ("jax: shardinit threefry/normal", "jax: jax.random, threefry2x32/normal", 1.0),
    ("jax: shardinit threefry/truncated", "jax: jax.random, threefry2x32/truncated", 1.0),
]

# A filter for the cases of gpu_bench that have targets, and their peers.
MAIN_KERNELS = "^(memset|curand|philox)/[a-z]+/manual_time"


class Speeds:
    def __init__(self) -> None:
        self.rates: dict[str, float] = {}

    def kernels(self, only: str, shell: Shell) -> str:
        need_gpu()
        program = building.benchmark(shell)
        samples = suites.google_benchmark(program, 5, only, timeout=shell.seconds_left())
        self.rates |= {case: statistics.median(each) for case, each in samples.items()}
        return f"{len(samples)} cases"

    def keep_from_check(self, speeds: list[dict[str, Any]]) -> None:
        """Takes the first GPU's speeds from the JSON of `shardinit check`."""
        for each in speeds:
            if each["device"] == "cuda:0":
                case = f"{each['library']}: {each['contender']}/{each['work']}"
                self.rates[case] = each["elements_per_ns"]

    def rows(self) -> list[Row]:
        """Each speed so far, and each target that they decide."""
        rows = [Row(case, "", f"{rate:7.1f} elements/ns") for case, rate in self.rates.items()]
        for case, peer, least in TARGETS:
            if case in self.rates and peer in self.rates:
                ratio = self.rates[case] / self.rates[peer]
                verdict = "met" if ratio >= least else "missed"
                rows.append(Row(f"{case} over {peer}", verdict, f"{ratio:7.2f}, target {least}"))
        return rows

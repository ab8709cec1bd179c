"""Builds, tests and benchmarks on a GPU, within eight minutes. A table of the results comes last.

    python3 tools/cuda/gpu_check DEPENDENCIES [--results FOLDER]

DEPENDENCIES is a folder from `./dev gpu-deps`, so no network is needed. JAX, PyTorch and CuPy are
those of the Python that runs this. Without a GPU it rehearses all that needs none. A step that
fails or hangs does not stop the others, and a second run reuses the build.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import building
import checking
import speed
from runner import Runner, Step

LARGE = "Gpu.ThirtyTwo*"


def main(dependencies: Path, results: Path) -> int:
    speeds = speed.Speeds()
    # The most telling come first, in case time runs out. A bad access ends a process's use of
    # CUDA, so each group of tests has a process of its own. The numbers are limits in seconds.
    steps = [
        Step("unpack the dependencies", 60, partial(building.unpack, dependencies)),
        Step("build", 330, building.build_all),
        Step("shardinit check", 120, partial(checking.package, speeds)),
        Step("C++: every kernel and layout", 60, partial(checking.cpp, "*/gpu")),
        Step("PyTorch: streams, graphs, init_fn", 90, partial(checking.python, "pytorch")),
        Step("JAX and CuPy: streams, 8-way compile", 90, partial(checking.python, "not pytorch")),
        Step("speed beside memset and cuRAND", 30, partial(speeds.kernels, speed.MAIN_KERNELS)),
        Step("PyTorch: placement and replay", 120, checking.placement),
        Step("C++: graphs, pools, two GPUs", 60, partial(checking.cpp, f"Gpu*-{LARGE}")),
        Step("C++: 32 GiB", 100, partial(checking.cpp, LARGE)),
        Step("compute-sanitizer", 60, checking.sanitizer),
        Step("speed of the other kernels", 30, partial(speeds.kernels, f"-{speed.MAIN_KERNELS}")),
        Step("thread body on the host", 30, checking.thread_body),
    ]
    runner = Runner(results, seconds=470, more_rows=speeds.rows)
    return 0 if runner.run(steps) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dependencies", type=Path)
    parser.add_argument("--results", type=Path, default=building.WORK / "results")
    options = parser.parse_args()
    sys.exit(main(options.dependencies.resolve(), options.results.resolve()))

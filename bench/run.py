"""Runs the benchmarks and rewrites docs/performance.json, the page's tables and the chart.

Suites that are not named keep their results, if those are from the same machine and versions.
It then prints the other tables, and the targets. All suites take about twenty minutes.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import against
import chart
import cpu_rows
import huge_pages
import report
import targets
from suites import google_benchmark, python_script, run_program
from timing import Samples

import shardinit as si

ROOT = Path(__file__).parents[1]
PROGRAM = ROOT / "build/release/bench/cpu_bench"
DOCS = ROOT / "docs"


def mkl() -> dict[str, str]:
    """oneMKL from Intel's own Python package, if that is installed."""
    found = sorted(Path(sys.prefix, "lib").glob("libmkl_rt.so*"))
    return {"SHARDINIT_MKL": str(found[0]), "MKL_THREADING_LAYER": "SEQUENTIAL"} if found else {}


def pin_to_one_core() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])


def interfaces() -> Samples:
    samples = python_script("interfaces.py", "recipes", preexec_fn=pin_to_one_core)
    for group in ("steps", "tensors", "jax", "summaries"):
        samples |= python_script("interfaces.py", group)
    return samples


def layer() -> Samples:
    samples: Samples = {}
    for condition in huge_pages.CONDITIONS:
        samples |= huge_pages.under(condition, "jax_models.py", "layer")
    return samples


def llama() -> Samples:
    """PyTorch's own draws are slow, so they run only where they tell something new."""
    routes = {
        "both": ["recorded", "zeroed", "from_meta", "eager"],
        "neither": ["recorded", "zeroed", "eager"],
        "defaults": ["recorded", "zeroed"],
    }
    samples: Samples = {}
    for condition, chosen in routes.items():
        samples |= huge_pages.under(condition, "torch_llama.py", *chosen)
    return samples


SUITES: dict[str, Callable[[], Samples]] = {
    "kernels": lambda: cpu_rows.measure(PROGRAM, rounds=9, **mkl()),
    "one_core": lambda: python_script("one_core.py", preexec_fn=pin_to_one_core),
    "interfaces": interfaces,
    "models": lambda: run_program(PROGRAM.with_name("model_bench")),
    "layer": layer,
    "llama": llama,
    "compilation": lambda: python_script("jax_models.py", "threefry2x32"),
    "many_draws": lambda: python_script("jax_compile.py", "560"),
    "eager": lambda: python_script("jax_eager.py"),
    "recording": lambda: python_script("torch_recording.py", "models"),
    "ranks": lambda: python_script("torch_ranks.py"),
}
if si.info()["cuda_devices"]:
    SUITES["gpu"] = lambda: google_benchmark(PROGRAM.with_name("gpu_bench"), 7)


def print_long_cases() -> None:
    suites = {
        "compilation": python_script("jax_models.py", "rbg"),
        "many_draws": python_script("jax_compile.py", "560", "5600"),
        "recording": python_script("torch_recording.py", "growth"),
    }
    print("\n".join(report.planning_tables(report.results_of(suites))))


def describe_machine() -> str:
    cpu = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    cache = (PROGRAM.parents[1] / "CMakeCache.txt").read_text()
    compiler = re.findall(r"^CMAKE_CXX_COMPILER:\w+=(.*)$", cache, re.MULTILINE)[0]
    packages = ["numpy", "jax", "flax", "torch", "transformers", *(["mkl"] if mkl() else [])]
    model = f"family {cpu.get('cpu family')}, model {cpu.get('model')}"
    cores = "virtual cores" if "hypervisor" in cpu.get("flags", "") else "cores"
    return (
        f"{cpu.get('model name', platform.machine())} ({model}), {os.cpu_count()} {cores}, "
        f"transparent huge pages set to `{huge_pages.system_setting()}`; "
        f"{subprocess.check_output([compiler, '--version'], text=True).splitlines()[0]}; "
        + ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    )


def run_and_report(names: Sequence[str]) -> None:
    stored, page = DOCS / "performance.json", DOCS / "performance.md"
    record = json.loads(stored.read_text())
    for name in names:
        setting = {"machine": describe_machine(), "instruction_set": si.info()["instruction_set"]}
        if any(record[key] != value for key, value in setting.items()):
            record = {**setting, "suites": {}}
        print(f"Running {name}", end=": ", flush=True)
        start = time.perf_counter()
        samples = SUITES[name]()
        print(f"{time.perf_counter() - start:.0f} s")
        record["suites"][name] = {
            case: [float(f"{x:.4g}") for x in each] for case, each in samples.items()
        }
        stored.write_text(json.dumps(record).replace("], ", "],\n  ").replace("}, ", "},\n") + "\n")
        # Now too, so that the page matches the samples even if a later suite fails.
        report.write(record, page)

    report.write(record, page)
    results = report.results_of(record["suites"])
    if "one_core" in record["suites"]:
        instruction_set = report.INSTRUCTION_SETS[record["instruction_set"]]
        chart.draw(results, instruction_set, DOCS / "performance.svg")
    print(report.details(results))
    print(targets.summary(targets.within_one_build(results)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)}, or report to run none"
    )
    parser.add_argument("--long", action="store_true", help="print the largest cases instead")
    against.add_options(parser)
    options = parser.parse_args()
    if unknown := set(options.suites) - {*SUITES, "report"}:
        parser.error(f"unknown suites {sorted(unknown)}: choose from {', '.join(SUITES)}, report")
    if sum(map(bool, (options.suites, options.long, options.against))) > 1:
        parser.error("give suites, --long or --against, but only one of them")
    if not options.against and (options.rows or options.rounds):
        parser.error("--rows and --rounds need --against")
    if options.against:
        against.run(options, PROGRAM)
    elif options.long:
        print_long_cases()
    else:
        run_and_report([name for name in options.suites or SUITES if name != "report"])


if __name__ == "__main__":
    main()

"""Runs one benchmark program and collects its samples."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from timing import Samples


def google_benchmark(
    program: Path, rounds: int, only: str = ".", timeout: float | None = None, **environment: str
) -> Samples:
    """Elements a nanosecond, with the repetitions of all cases shuffled together."""
    flags = {
        "filter": only,
        "repetitions": rounds,
        "min_time": 0.1,
        "enable_random_interleaving": "true",
        "format": "json",
    }
    command = [str(program), *(f"--benchmark_{name}={value}" for name, value in flags.items())]
    output = subprocess.check_output(command, env=os.environ | environment, timeout=timeout)
    samples: Samples = {}
    for run in json.loads(output)["benchmarks"]:
        if run["run_type"] == "iteration":
            name = run["run_name"].rpartition("/")[0]  # without the kind of clock
            samples.setdefault(name, []).append(run["items_per_second"] / 1e9)
    return dict(sorted(samples.items()))


def run_program(*command: object, **options: Any) -> Samples:
    """A suite's last line of output is its result."""
    output = subprocess.check_output(list(map(str, command)), **options)
    samples: Samples = json.loads(output.splitlines()[-1])
    return samples


def python_script(name: str, *arguments: str, **options: Any) -> Samples:
    return run_program(sys.executable, Path(__file__).with_name(name), *arguments, **options)


def medians(samples: Samples) -> dict[str, float]:
    return {name: statistics.median(each) for name, each in samples.items()}

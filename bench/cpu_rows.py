"""Has the cases of one or more builds of cpu_bench take turns."""

import contextlib
import os
import random
import re
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from timing import Samples

Rows = Mapping[str, Callable[[], float]]
"""For each row, what times it once and gives its items a nanosecond."""

FLAT = r"^((philox|threefry)/(uniform|normal|truncated)|threefry/(bits|.*float16))/real_time$"

SECONDS_A_TIMING = 0.02
"""A case that is shorter is repeated until it has taken this long."""

NEAR_THE_BEST = 0.7
"""One timing can be this far off, so a setting that reaches this share might be the best."""


def lower_instruction_sets() -> list[str]:
    return ["avx2", "scalar"] if "avx512dq" in Path("/proc/cpuinfo").read_text() else ["scalar"]


@contextlib.contextmanager
def process_rows(program: Path, pattern: str, environment: Mapping[str, str]) -> Iterator[Rows]:
    """The matching cases of one process, which keeps its memory between timings."""
    variables = {**os.environ, **environment}
    listed = subprocess.check_output(
        [program, "--benchmark_list_tests=true"], input=pattern, env=variables, text=True
    )
    command = [str(program), f"--benchmark_min_time={SECONDS_A_TIMING}"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=variables, text=True) as process:

        def timer(case: str) -> Callable[[], float]:
            def time_once() -> float:
                print(f"^{case}$", file=process.stdin, flush=True)
                answer = process.stdout.readline() + process.stdout.readline()
                if not answer:
                    raise RuntimeError(f"{program} ended while timing {case}")
                return float(answer.split()[1])

            return time_once

        yield {case.removesuffix("/real_time"): timer(case) for case in listed.split()}


@contextlib.contextmanager
def program_rows(program: Path, **environment: str) -> Iterator[Rows]:
    """Every row. The library reads SHARDINIT_ISA once, so each cap takes a process."""
    with contextlib.ExitStack() as processes:
        rows = dict(processes.enter_context(process_rows(program, ".", environment)))
        for cap in lower_instruction_sets():
            capped = processes.enter_context(process_rows(program, FLAT, {"SHARDINIT_ISA": cap}))
            rows |= {f"{name}/{cap}": row for name, row in capped.items()}
        yield rows


def matching(rows: Rows, pattern: str) -> Rows:
    return {name: row for name, row in rows.items() if re.search(pattern, name)}


def without_slow_mkl(rows: Rows) -> Rows:
    """Tries each generator, method and length of call once, and keeps those near the best."""
    kept = dict(rows)
    for work in ("uniform", "normal"):
        trials = {name: row() for name, row in matching(rows, f"^mkl/{work}/").items()}
        for name, rate in trials.items():
            if rate < NEAR_THE_BEST * max(trials.values()):
                del kept[name]
    return kept


def measure(program: Path, rounds: int, **environment: str) -> Samples:
    """Items a nanosecond. Each round has another order, so no row always follows the same one."""
    with program_rows(program, **environment) as every_row:
        rows = without_slow_mkl(every_row)
        samples: Samples = {name: [] for name in sorted(rows)}
        for _ in range(rounds):
            for name in random.sample(list(rows), len(rows)):
                samples[name].append(rows[name]())
    return samples

"""The census of JAX models: python -m jax_zoo.census [--full-depth] [LIBRARY | LIBRARY:MODEL ...]

Writes each verdict to build/jax-zoo.jsonl. Fails if a weight differs beyond the documented
rounding, a model crashes or does not build, or a model needs more temporaries than stock JAX.

Each library's module states the rule that picks its models. Unrolled models are compiled with two
layers, since stock JAX compiles each anew; --full-depth takes them all.
"""

import argparse
import dataclasses
import functools
import importlib
import importlib.metadata
import json
import logging
import multiprocessing
import os
import pkgutil
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from jax_zoo import table
from jax_zoo.comparison import Outcome
from jax_zoo.judge import Verdict, judge
from jax_zoo.model import DEVICES
from jax_zoo.sizes import Size

HERE = Path(__file__).parent
OUTPUT = HERE.parents[1] / "build/jax-zoo.jsonl"
LIBRARIES = [module.name for module in pkgutil.iter_modules([HERE / "libraries"])]
XLA_FLAGS = [
    f"--xla_force_host_platform_device_count={DEVICES}",
    # `threefry` is defined by what XLA computes with these instructions.
    "--xla_cpu_max_isa=AVX2",
    # Stock JAX compiles in a quarter of the time. At level 0 its values would change.
    "--xla_backend_optimization_level=1",
]


def quieten():
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")


def module_of(library):
    return importlib.import_module(f"jax_zoo.libraries.{library}")


def catalog_of(library):
    """The library's title, and for each of its models why the rule leaves it out, or None."""
    module = module_of(library)
    release = importlib.metadata.version(module.DISTRIBUTION).partition(".dev")[0]
    return f"{module.TITLE} {release}", module.architectures()


def verdict_on(library, name, size):
    return judge(functools.partial(module_of(library).model, name), compiled_size=size)


class Worker:
    """A process for one library, whose stubs and settings must not reach the others."""

    def __init__(self):
        self.pool = None

    def call(self, function, *args):
        context = multiprocessing.get_context("spawn")
        self.pool = self.pool or ProcessPoolExecutor(1, context, quieten)
        try:
            return self.pool.submit(function, *args).result()
        except BrokenProcessPool:
            self.close()
            raise

    def close(self):
        if self.pool:
            self.pool.shutdown()
        self.pool = None


def run_library(library, asked, size, output):
    """Judges the models that were asked for, or else those that the library's rule picks."""
    worker = Worker()
    title, reasons = worker.call(catalog_of, library)
    if unknown := [name for name in asked if name not in reasons]:
        sys.exit(f"{title} has no model {unknown[0]!r}. It has: {', '.join(reasons)}")
    verdicts = {}
    for name in asked or [name for name, reason in reasons.items() if reason is None]:
        try:
            verdict = worker.call(verdict_on, library, name, size)
        except BrokenProcessPool:
            verdict = Verdict(Outcome.CRASHED, "its process died")
        verdicts[name] = verdict
        row = {"model": f"{library}:{name}", **dataclasses.asdict(verdict)}
        print(json.dumps(row | {"outcome": verdict.outcome.name}), file=output)
        print(f"{row['model']}: {verdict.outcome}, {verdict.seconds:.0f} s", file=sys.stderr)
    worker.close()
    left_out = Counter() if asked else Counter(filter(None, reasons.values()))
    return table.Library(title, verdicts, left_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=LIBRARIES, help=", ".join(LIBRARIES))
    parser.add_argument("--full-depth", action="store_true", help="compile every unrolled layer")
    arguments = parser.parse_args()
    size = Size.FULL if arguments.full_depth else Size.SHALLOW
    asked = {}
    for argument in arguments.models:
        library, _, name = argument.partition(":")
        if library not in LIBRARIES:
            parser.error(f"{library!r} is not one of {', '.join(LIBRARIES)}")
        asked.setdefault(library, []).extend([name] if name else [])
    os.environ |= {"XLA_FLAGS": " ".join(XLA_FLAGS), "JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1"}
    OUTPUT.parent.mkdir(exist_ok=True)
    with OUTPUT.open("w", buffering=1) as output:
        libraries = [run_library(library, names, size, output) for library, names in asked.items()]
    print(table.render(libraries))
    sys.exit(0 if all(library.passes for library in libraries) else 1)


if __name__ == "__main__":
    main()

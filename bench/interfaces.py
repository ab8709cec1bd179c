"""Times public interfaces beside the stock way, and prints the worst first.

python bench/interfaces.py GROUP [REGEX]

A group is a module interfaces_GROUP.py. Each of its `CASES` sets up, and returns our call and the
stock call. A call that returns a float has timed itself, as one must that needs a new model.
"""

import gc
import importlib
import re
import statistics
import sys
import time
from collections.abc import Callable

import timing

LEAST_ROUNDS, MOST_ROUNDS = 3, 25
SECONDS_A_CASE = 3


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = call()
    return result if isinstance(result, float) else time.perf_counter() - start


def take_turns(
    label: str, ours: Callable[[], object], stock: Callable[[], object]
) -> timing.Samples:
    ours(), stock()  # Imports and compiling are not timed, unless the case is about them.
    gc.collect()
    rounds: list[tuple[float, float]] = []
    end = time.perf_counter() + SECONDS_A_CASE
    while len(rounds) < (MOST_ROUNDS if time.perf_counter() < end else LEAST_ROUNDS):
        rounds.append((seconds_of(ours), seconds_of(stock)))
    return {
        f"ours/{label}": [mine for mine, _ in rounds],
        f"stock/{label}": [theirs for _, theirs in rounds],
        f"ratio/{label}": [theirs / mine for mine, theirs in rounds],
    }


def main(group: str, pattern: str = "") -> None:
    samples: timing.Samples = {}
    ratios = {}
    for label, case in importlib.import_module(f"interfaces_{group}").CASES.items():
        if re.search(pattern, label):
            samples |= take_turns(label, *case())
            ratios[label] = statistics.median(samples[f"ratio/{label}"])
    for label in sorted(ratios, key=ratios.__getitem__):
        print(f"{ratios[label]:8.3f}  {label}", file=sys.stderr)
    timing.emit(samples)


if __name__ == "__main__":
    main(*sys.argv[1:])

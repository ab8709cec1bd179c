"""Compares every kernel row of this build with that of another revision, in one run."""

import argparse
import re
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path

import cpu_rows
import revisions
import targets

RELEASED = "96b124a"
FIRST_RELEASE = "e3c05e0"  # The AVX2 targets are ratios to it.
ROUNDS = 7
OURS = "^(philox|threefry)/"

TOLERANCE = 0.02
"""Two processes with the same code can differ by this much, with where their memory lies."""


@dataclass
class Pairs:
    """A row's rates. The two of a round are timed back to back, so slow noise cancels."""

    old: list[float] = field(default_factory=list)
    new: list[float] = field(default_factory=list)

    def quartiles(self) -> list[float]:
        ratios = [new / old for old, new in zip(self.old, self.new, strict=True)]
        return statistics.quantiles(ratios, n=4)

    def is_slower(self) -> bool:
        return bool(self.old) and self.quartiles()[2] < 1 - TOLERANCE


def take_turns(
    old: cpu_rows.Rows, new: cpu_rows.Rows, pairs: dict[str, Pairs], rounds: int
) -> None:
    for turn in range(rounds):
        for name, pair in pairs.items():
            timings = [(new[name], pair.new)]
            if name in old:
                timings.append((old[name], pair.old))
            for row, rates in reversed(timings) if turn % 2 else timings:
                rates.append(row())


def compare(old: cpu_rows.Rows, new: cpu_rows.Rows, rounds: int) -> dict[str, Pairs]:
    pairs = {name: Pairs() for name in new}
    take_turns(old, new, pairs, rounds)
    # Among a hundred rows, chance alone makes one look slower. More rounds tell.
    take_turns(old, new, {name: pair for name, pair in pairs.items() if pair.is_slower()}, rounds)
    return pairs


def line(name: str, pair: Pairs) -> str:
    new = statistics.median(pair.new)
    if not pair.old:
        return f"{name:34} {'-':>7} {new:7.3f}   only in this build"
    low, middle, high = pair.quartiles()
    rates = f"{statistics.median(pair.old):7.3f} {new:7.3f}"
    verdict = "  SLOWER" if pair.is_slower() else ""
    return f"{name:34} {rates} {middle:7.3f}  {low:.3f} to {high:.3f}{verdict}"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--against",
        metavar="REVISION",
        nargs="?",
        const=RELEASED,
        help="compare the kernels with a revision's, by default the release's, and record nothing",
    )
    parser.add_argument("--rows", metavar="REGEX", help="compare only the rows that match")
    parser.add_argument("--rounds", type=int, help=f"of the comparison (default {ROUNDS})")


def run(options: argparse.Namespace, program: Path) -> None:
    rounds = ROUNDS if options.rounds is None else options.rounds
    if rounds < 3:
        sys.exit(f"--rounds must be at least 3, not {rounds}")
    try:
        re.compile(options.rows or ".")
    except re.error as error:
        sys.exit(f"--rows {options.rows!r} is not a regular expression: {error}")
    commit = revisions.commit_of(options.against)
    with (
        cpu_rows.program_rows(revisions.program_of(commit)) as old,
        cpu_rows.program_rows(program) as new,
    ):
        chosen = cpu_rows.matching(cpu_rows.matching(new, OURS), options.rows or ".")
        if not chosen:
            sys.exit(f"--rows {options.rows!r} matches no row")
        pairs = compare(old, chosen, rounds)
    print(f"{'elements a nanosecond':34} {commit[:7]} {'this':>7} {'ratio':>7}  quartiles")
    print(*(line(name, pair) for name, pair in pairs.items()), "", sep="\n")
    if commit.startswith(FIRST_RELEASE):
        ratios = {name: pair.quartiles()[1] for name, pair in pairs.items() if pair.old}
        suffix = "/avx2" if "avx2" in cpu_rows.lower_instruction_sets() else ""
        print(targets.summary(targets.over_the_release(ratios, suffix)))
    if slower := [name for name, pair in pairs.items() if pair.is_slower()]:
        sys.exit(f"Slower beyond noise: {', '.join(slower)}")
    print("No row is slower beyond noise.")


if __name__ == "__main__":
    # By itself, this serves any build folder and needs no Python extension.
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    default = revisions.ROOT / "build/release/bench/cpu_bench"
    parser.add_argument("--program", type=Path, default=default, help="this build's cpu_bench")
    parser.set_defaults(against=RELEASED)
    arguments = parser.parse_args()
    run(arguments, arguments.program)

"""The census: python -m zoo.census [--jobs N] [--new-lines] [LIBRARY | LIBRARY:MODEL ...]

Writes each verdict to build/zoo.jsonl. Fails if any model is wrong under default settings,
crashes or has lost its released bits, or if fewer than 99% are right through `deferred`.
"""

import argparse
import json
import logging
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch
from tqdm import tqdm

from processes import ROOT
from zoo import catalog, pinned, verdict
from zoo.verdict import FAILURES

VERDICTS = (
    verdict.RIGHT,
    verdict.RIGHT_WARNED,
    verdict.REFUSED,
    verdict.NOT_ON_META,
    verdict.WRONG,
    verdict.CRASHED,
)


def quieten():
    os.environ["HF_HUB_OFFLINE"] = "1"  # A model that wants a download is left out.
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def judge(model):
    return {"model": model, **verdict.judge(model)}


def print_table(title, rows, columns, column_of):
    """How many of each library's models fall in each column."""
    print(f"\n{title:14}", *(f"{each:>7}" for each in ("models", *columns)), sep="  ")
    for library in [*catalog.LIBRARIES, ""]:
        counts = Counter(column_of(row) for row in rows if row["model"].startswith(library))
        cells = (f"{counts[each]:>{max(7, len(each))}}" for each in columns)
        print(f"{library or 'all':14}", f"{counts.total():>7}", *cells, sep="  ")


def report_verdicts(judged):
    """Returns whether they pass."""
    for route in FAILURES:
        print_table(route, judged, VERDICTS, lambda row, route=route: row[route][0])
    print_table("gradients", judged, [verdict.COMPARED], lambda row: row["gradients"])
    print()
    failures = 0
    for row in judged:
        for route, failing in FAILURES.items():
            kind, reason = row[route]
            failures += kind in failing
            if kind in failing or (route == "deferred" and kind != verdict.RIGHT):
                print(f"{row['model']}, {route}, {kind}: {reason}")
    right = sum(row["deferred"][0] == verdict.RIGHT for row in judged)
    print(f"{failures} wrong or crashed; {right / len(judged):.1%} right through deferred")
    return not failures and right >= 0.99 * len(judged)


def report_bits(rows):
    """Returns whether every pinned model has its digests."""
    counts = Counter()
    for row in rows:
        if "left out" not in row:
            kind, reason = row["bits"]
        elif row["model"] in pinned.read()[1]:
            kind, reason = pinned.CHANGED, f"it is left out now: {row['left out']}"
        else:
            continue
        counts[kind] += 1
        if kind == pinned.CHANGED:
            print(f"{row['model']} has lost its released bits: {reason}")
    kinds = (pinned.SAME, pinned.CHANGED, pinned.NOT_PINNED)
    print("Released bits:", ", ".join(f"{counts[kind]} {kind}" for kind in kinds))
    return counts[pinned.CHANGED] == 0


def summarize(rows):
    """Prints the results, and returns whether the census passes."""
    judged = [row for row in rows if "left out" not in row]
    print(f"{len(judged)} models judged, and {len(rows) - len(judged)} left out")
    verdicts_pass = bool(judged) and report_verdicts(judged)
    bits_pass = report_bits(rows)
    return verdicts_pass and bits_pass


def print_new_line(model):
    """Or, on standard error, why the model should not be pinned."""
    library, name = model.split(":")
    reasons = list(pinned.other_versions(library))
    if not reasons:
        row = verdict.judge(model)
        if "left out" in row:
            reasons = [row["left out"]]
        else:
            reasons = [": ".join(row[r]) for r in FAILURES if row[r][0] in FAILURES[r]]
    if reasons:
        print(f"No line for {model}: {reasons[0]}", file=sys.stderr)
        return
    (build, _), _ = verdict.fitting(catalog.models_of(library)[name])
    kinds = {"deferred": row["deferred"][0], "unrecorded": row["reset"][0]}
    routes = [r for r, kind in kinds.items() if kind not in (verdict.REFUSED, verdict.NOT_ON_META)]
    print(pinned.new_line(model, build, routes), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=min(4, len(os.sched_getaffinity(0))))
    parser.add_argument("--output", default=ROOT / "build/zoo.jsonl")
    parser.add_argument(
        "--new-lines",
        action="store_true",
        help="only print lines for the models that tests/golden_census.txt lacks",
    )
    parser.add_argument("models", nargs="*", default=list(catalog.LIBRARIES))
    options = parser.parse_args()
    quieten()
    models = [
        model
        for asked in options.models
        for model in (
            [asked] if ":" in asked else [f"{asked}:{n}" for n in catalog.models_of(asked)]
        )
    ]
    if options.new_lines:
        for model in models:
            if model not in pinned.read()[1]:
                print_new_line(model)
        return
    rows = []
    context = multiprocessing.get_context("spawn")
    with (
        ProcessPoolExecutor(options.jobs, context, quieten) as pool,
        open(options.output, "w", buffering=1) as output,
    ):
        for row in tqdm(pool.map(judge, models), total=len(models), disable=None):
            rows.append(row)
            print(json.dumps(row), file=output)
    sys.exit(0 if summarize(rows) else 1)


if __name__ == "__main__":
    main()

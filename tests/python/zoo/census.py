"""The census: python -m zoo.census [--jobs N] [LIBRARY | LIBRARY:MODEL ...]

Writes each verdict to build/zoo.jsonl, and fails if any model is silently wrong, or if fewer than
99% are right through `deferred` with no warning.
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
from zoo import catalog, verdict

ROUTES = ("deferred", "unrecorded")
VERDICTS = (verdict.RIGHT, verdict.WARNED, verdict.REFUSED, verdict.WRONG)


def quieten():
    os.environ["HF_HUB_OFFLINE"] = "1"  # A model that wants a download is left out.
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def judge(model):
    library, name = model.split(":")
    return {"model": model, **verdict.judge(catalog.models_of(library)[name])}


def summarize(rows):
    judged = [row for row in rows if "left out" not in row]
    print(
        f"{'':14}{'models':>7}{'left out':>9}", *(f"| {r}: {', '.join(VERDICTS)}" for r in ROUTES)
    )
    for library in [*catalog.LIBRARIES, ""]:
        inside = [row for row in judged if row["model"].startswith(library)]
        out = sum(row["model"].startswith(library) for row in rows) - len(inside)
        counts = [Counter(row[route][0] for row in inside) for route in ROUTES]
        cells = ("| " + " ".join(f"{count[each]:>9}" for each in VERDICTS) for count in counts)
        print(f"{library or 'all':14}{len(inside):>7}{out:>9}", *cells)
    for row in judged:
        for route in ROUTES:
            kind, reason = row[route]
            if kind == verdict.WRONG or (route == "deferred" and kind != verdict.RIGHT):
                print(f"{row['model']}, {route}, {kind}: {reason}")
    wrong = sum(row[route][0] == verdict.WRONG for row in judged for route in ROUTES)
    right = sum(row["deferred"][0] == verdict.RIGHT for row in judged)
    print(f"{wrong} silently wrong; {right / len(judged):.1%} right through deferred")
    return wrong == 0 and right >= 0.99 * len(judged)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=min(4, len(os.sched_getaffinity(0))))
    parser.add_argument("--output", default=ROOT / "build/zoo.jsonl")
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

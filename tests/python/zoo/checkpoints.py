"""The census of checkpoints: python -m zoo.checkpoints [--jobs N] [--every N] [LIBRARY[:MODEL] ...]

Compares `save_checkpoint` with `materialize` and `save_pretrained`, and loads its folder. Where a
family's makers lay their files out otherwise, it compares the models that the two folders load as.
Fails if any model is wrong or crashes, or if fewer than 98% are right.
"""

import argparse
import copy
import json
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import shardinit.torch as st
from checkpoint_models import read_tensors
from shardinit.torch._checkpoint import _families
from torch_oracle import same_bits
from zoo import catalog, verdict
from zoo.census import quieten
from zoo.pinned import KEY
from zoo.seeding import seeded

RIGHT, REFUSED, WRONG, CRASHED, LEFT_OUT = "right", "refused", "wrong", "crashed", "left out"
LIBRARY_FAILS = "equal, but the library cannot load its own"
LIBRARIES = ("diffusers", "transformers")


def read_configs(folder):
    files = [each for each in Path(folder).glob("*.json") if ".index." not in each.name]
    return {each.name: each.read_text() for each in files}


def config_difference(ours, theirs):
    """`save_pretrained` declares prediction layers that it does not write, and we declare none."""

    def without_predictions(folder):
        field = r'("(?:num_nextn_predict_layers|\w*mtp\w*)": )(?:\d+|true|false)'
        return {name: re.sub(field, r"\1", text) for name, text in read_configs(folder).items()}

    return (
        "the configs differ" if without_predictions(ours) != without_predictions(theirs) else None
    )


def difference(ours, theirs):
    """Between two folders, or None."""
    return config_difference(ours, theirs) or tensor_difference(ours, theirs)


def loaded_difference(kind, ours, theirs):
    """Between the models that two folders load as, or None."""
    got, wanted = (kind.from_pretrained(folder).state_dict() for folder in (ours, theirs))
    differing = [name for name in wanted if not same_bits(got[name], wanted[name])]
    return f"{differing[:3]} load differently" if differing else None


def tensor_difference(ours, theirs):
    got, wanted = read_tensors(ours), read_tensors(theirs)
    if odd := got.keys() ^ wanted.keys():
        return f"only one folder has {sorted(odd)[:3]}"
    differing = [name for name in wanted if not same_bits(got[name], wanted[name])]
    return f"{differing[:3]} differ" if differing else None


def loading_fault(kind, folder):
    try:
        _, report = kind.from_pretrained(folder, output_loading_info=True)
    except Exception as error:
        return f"{type(error).__name__}: {str(error).replace(str(folder), 'FOLDER'):.150}"
    faults = {name: sorted(keys)[:2] for name, keys in report.items() if keys}
    return str(faults) if faults else None


def compare(build, folder):
    ours, theirs = folder / "ours", folder / "theirs"
    model = st.deferred(build)
    try:
        st.save_checkpoint(model, KEY, ours, max_shard_size="8MB")
    except (ValueError, TypeError) as error:
        is_ours = "shardinit" in Path(traceback.extract_tb(error.__traceback__)[-1].filename).parts
        return REFUSED if is_ours else CRASHED, f"{error!r:.300}"
    st.materialize(model, KEY).save_pretrained(theirs)
    family = _families.of(model.config)
    if family.renames or family.stacks_experts or family.transposes_experts:
        fault = config_difference(ours, theirs) or loaded_difference(type(model), ours, theirs)
    else:
        fault = difference(ours, theirs)
    if fault:
        return WRONG, fault
    if (fault := loading_fault(type(model), ours)) is None:
        return RIGHT, ""
    return LIBRARY_FAILS if loading_fault(type(model), theirs) == fault else WRONG, fault


def shrink(root, fields, narrow, is_valid):
    """Makes each of the catalog's changes to some fields within `root`, if it leaves that valid."""
    for name in ("out_features", "out_indices", "stage_names"):  # These follow from the depth.
        fields.pop(name, None)
    pending = catalog.shrunk({k: v for k, v in fields.items() if isinstance(k, str)}, narrow)
    for names in (list(pending), *([name] for name in 2 * list(pending))):
        before = dict(fields)
        for name in names:
            for other, value in before.items():
                if re.search("layer|block|depth", name) and isinstance(value, list):
                    fields[other] = fields[other][
                        : pending[name] if len(value) == before[name] else None
                    ]
            fields[name] = pending[name]
        if fields != before and not is_valid(root):
            fields.update(before)
    for value in fields.values():
        if isinstance(value, dict):
            shrink(root, value, narrow, is_valid)


def loadable_builders(kind):
    """The catalog shrinks a config behind its back, and transformers may then refuse to save or
    load it. These are of the same class, with only changes that the config accepts."""

    def is_valid(fields):
        try:
            config = kind.config_class.from_dict(copy.deepcopy(fields))
            kind.config_class.from_dict(json.loads(config.to_json_string())).validate()
        except Exception:
            return False
        return True

    for narrow in (True, False):
        fields = kind.config_class().to_dict()
        shrink(fields, fields, narrow, is_valid)
        yield lambda fields=fields: kind(kind.config_class.from_dict(copy.deepcopy(fields)))


def judge(model):
    library, name = model.split(":")
    found, reason = verdict.fitting(catalog.models_of(library)[name])
    if found is None:
        return model, LEFT_OUT, reason
    try:
        if library == "transformers":
            kind = type(st.deferred(found[0]))
            found = verdict.fitting(lambda: loadable_builders(kind))[0] or found
        with tempfile.TemporaryDirectory() as folder, seeded(0), torch.no_grad():
            return model, *compare(found[0], Path(folder))
    except Exception:
        return model, CRASHED, traceback.format_exc(-3)


def start_worker():
    os.environ["TQDM_DISABLE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    quieten()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=min(4, len(os.sched_getaffinity(0))))
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take each N-th model")
    parser.add_argument("models", nargs="*", default=LIBRARIES)
    options = parser.parse_args()
    start_worker()
    models = []
    for asked in options.models:
        models += [asked] if ":" in asked else [f"{asked}:{n}" for n in catalog.models_of(asked)]

    counts = {library: Counter() for library in LIBRARIES}
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, start_worker) as pool:
        for model, outcome, reason in pool.map(judge, models[:: options.every]):
            counts[model.split(":")[0]][outcome] += 1
            if outcome not in (RIGHT, LEFT_OUT):
                print(f"{model}, {outcome}: {reason}", flush=True)
    print(json.dumps(counts, indent=2))
    total = sum(counts.values(), Counter())
    judged = total.total() - total[LEFT_OUT]
    print(f"{total[RIGHT]} of {judged} right")
    sys.exit(1 if total[WRONG] or total[CRASHED] or total[RIGHT] < 0.98 * judged else 0)


if __name__ == "__main__":
    main()

"""The released bits of the census's models, as tests/golden_census.txt pins them."""

import contextlib
import functools
import hashlib
import importlib.metadata
import re
from typing import NamedTuple
from unittest import mock

import torch

import shardinit.torch as st
from processes import ROOT
from shardinit.torch._model import _checks
from shardinit.torch._tape import _blocks
from torch_oracle import tensors
from zoo.seeding import seeded

FILE = ROOT / "tests/golden_census.txt"
KEY = 7
ROUTES = ("deferred", "unrecorded")
RESET = {"reset_parameters": True, "only_missing": False}
"""The options under which an unrecorded model has its pinned bits."""
NO_DIGEST = "-"
SAME, CHANGED, NOT_PINNED = "same", "changed", "not pinned"

# The packages that build a library's models, where that is not just the library itself.
PACKAGES = {"torch.nn": ["torch"], "peft": ["peft", "transformers"]}


class Line(NamedTuple):
    digests: dict[str, str]  # by route
    left_out: list[str]  # endings of the names of the tensors that are not frozen


@functools.cache
def read():
    """The header's versions by package, and the lines by model."""
    versions, lines = {}, {}
    for text in FILE.read_text().splitlines():
        if text.startswith("# Versions:"):
            versions = dict(each.split("==") for each in text.split()[2:])
        elif not text.startswith("#"):
            model, deferred, unrecorded, *left_out = text.split()
            lines[model] = Line({"deferred": deferred, "unrecorded": unrecorded}, left_out)
    return versions, lines


def tensor_digests(model):
    found = {}
    for name, tensor in tensors(model).items():
        if not tensor.is_meta:
            dense = tensor.detach().resolve_conj().contiguous()
            data = dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy()
            found[name] = hashlib.sha256(data).hexdigest()[:12]
    return found


def endings(name):
    """From the shortest up: whole parts of the name, with * for a part that is a number."""
    parts = [re.sub(r"^\d+$|\s", "*", part) for part in name.split(".")]
    found = [".".join(parts[start:]) for start in reversed(range(len(parts)))]
    return [*found, f"^{name}"]


def digest(by_name, left_out):
    """Of a model, from its `tensor_digests`, or None where the route gave no model."""
    if by_name is None:
        return NO_DIGEST
    left_out = set(left_out)
    covered = sorted(name for name in by_name if left_out.isdisjoint(endings(name)))
    text = "".join(f"{name} {by_name[name]}\n" for name in covered)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def other_versions(library):
    versions, _ = read()
    for package in PACKAGES.get(library, [library]):
        installed = importlib.metadata.version(package).partition("+")[0]
        if installed != versions[package]:
            yield f"{package} is {installed}, and the digests are of {versions[package]}"


def despite_refusals(model, build, by_route):
    """A pinned model that is refused must still have its bits behind that refusal."""
    line, cures = (
        read()[1].get(model),
        {"deferred": _accepting_unkeyed, "unrecorded": _leaving_attributes_on_meta},
    )
    for route, cure in cures.items() if line else ():
        if by_route[route] is None and line.digests[route] != NO_DIGEST:
            with seeded(0), contextlib.suppress(ValueError):
                by_route = by_route | {route: cure(build)}
    return by_route


def _accepting_unkeyed(build):
    return tensor_digests(st.materialize(st.deferred(build), KEY, unkeyed="*"))


def _leaving_attributes_on_meta(build):
    """The digests are of models whose other tensors were written, though nothing initializes some
    attributes. Those are refused now, so this passes over that one check."""
    is_blank = _checks._is_blank
    with torch.device("meta"):
        model = build()
    with mock.patch.object(
        _checks, "_is_blank", lambda e: e.kind.name != "ATTRIBUTE" and is_blank(e)
    ):
        return tensor_digests(st.materialize(model, KEY, **RESET))


def compare(model, by_route):
    """Whether a model has its released bits, and the reason. Takes `tensor_digests` by route."""
    line = read()[1].get(model)
    if line is None:
        return NOT_PINNED, "no line yet, which --new-lines prints"
    changes = []
    for route, released in line.digests.items():
        found = digest(by_route[route], line.left_out)
        # A route that the release refused has no bits to keep.
        if released not in (found, NO_DIGEST):
            changes.append(f"{route} gives {found}, not {released}")
    reasons = [*changes, *other_versions(model.partition(":")[0])]
    return (CHANGED, "; ".join(reasons)) if changes else (SAME, "")


def is_table(tensor):
    """Whether its values may come from a function such as NumPy's sine, which is not exact."""
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    if not is_inexact or not tensor.numel():
        return False
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).detach().double()
    return bool(values.min() != values.max() and (values != values.round()).any())


def survey(make, options):
    """The `tensor_digests` of the model that `make` gives on meta, and the names not frozen."""

    def materialized(key, seed):
        with seeded(seed):
            model = make()
            # Steps on fixed blocks have PyTorch's bits too. Without blocks, the plan shows them.
            with mock.patch.object(_blocks, "all_rows", lambda step: None):
                whole = {each.name for each in st.plan(model, **options) if each.peak_bytes}
            return st.materialize(model, key, **options), whole

    model, whole = materialized(KEY, seed=0)
    named, found = tensors(model), tensor_digests(model)
    other_key = tensor_digests(materialized(KEY + 1, seed=0)[0])
    other_seed = tensor_digests(materialized(KEY, seed=1)[0])
    whole_ids = {id(named[name]) for name in whole}  # The plan has one name of a tied tensor.
    return found, {
        name
        for name in found
        if id(named[name]) in whole_ids
        or found[name] != other_seed[name]
        or (found[name] == other_key[name] and is_table(named[name]))
    }


def format_line(model, by_route, not_frozen):
    """The line names what it leaves out, so it holds when `plan` finds other tensors local."""
    frozen = {name for by_name in by_route.values() for name in by_name or ()} - not_frozen
    taken = {ending for name in frozen for ending in endings(name)}
    left_out = {next(each for each in endings(name) if each not in taken) for name in not_frozen}
    digests = [digest(by_route[route], left_out) for route in ROUTES]
    return " ".join([model, *digests, *sorted(left_out)])


def new_line(model, build, routes):
    """A line for today's bits, with a digest for each of these routes."""

    def on_meta():
        with torch.device("meta"):
            return build()

    makers = {"deferred": lambda: st.deferred(build), "unrecorded": on_meta}
    by_route, not_frozen = dict.fromkeys(ROUTES), set()
    for route in routes:
        by_route[route], names = survey(makers[route], RESET if route == "unrecorded" else {})
        not_frozen |= names
    return format_line(model, by_route, not_frozen)

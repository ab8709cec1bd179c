"""Builds one model eagerly and through shardinit, by both routes, and compares."""

import contextlib
import math
import random
import warnings
from collections import defaultdict

import numpy as np
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import shardinit.torch as st
import torch_oracle
from fake_ranks import fake_mesh
from torch_oracle import same_bits, tensors

MOST_PARAMETERS = 30_000_000
KEY = 7
SAMPLE = 20_000
RIGHT, WARNED, REFUSED, WRONG = "right", "warned", "refused", "wrong"


def reseed(seed):
    """Only PyTorch's generator varies. What the others decide counts as fixed."""
    torch.manual_seed(seed), np.random.seed(0), random.seed(0)


@contextlib.contextmanager
def seeded(seed):
    reseed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught


def eager(build, seed):
    """With NaN wherever the constructor writes nothing, and on one thread, as replay is."""
    threads = torch.get_num_threads()
    torch.use_deterministic_algorithms(True, warn_only=True), torch.set_num_threads(1)
    try:
        with seeded(seed) as caught:
            return tensors(build()), {str(each.message) for each in caught}
    finally:
        torch.use_deterministic_algorithms(False), torch.set_num_threads(threads)


def fitting(builders):
    """The first way to build the model that works and is small enough, or why there is none."""
    reason = "no way to build it"
    try:
        for build in builders():
            try:
                with seeded(0):
                    if (count := parameter_count(build)) <= MOST_PARAMETERS:
                        return (build, eager(build, 0)), None
                reason = f"too large: {count:,} parameters"
            except Exception as error:
                reason = f"does not build: {error!r:.120}"
    except Exception as error:
        reason = f"does not build: {error!r:.120}"
    return None, reason


def parameter_count(build):
    """A model that fails on plain meta must not drop out for that."""
    try:
        with torch.device("meta"):
            model = build()
    except Exception:
        model = st.deferred(build)
    return sum(each.numel() for each in model.parameters())


def distance(first, second):
    """Kolmogorov and Smirnov's, for two samples of one size."""
    first, second = np.sort(first), np.sort(second)
    points = np.concatenate([first, second])
    gaps = np.searchsorted(first, points, "right") - np.searchsorted(second, points, "right")
    return np.abs(gaps).max() / len(first)


def numbers(tensor):
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return (tensor.float() if tensor.itemsize < 4 else tensor).detach().flatten().numpy()


def disagreement(ours, first, second):
    """Why a tensor is not another sample of what two eager builds gave."""
    if ours.is_meta:
        return "is still on meta"
    if (ours.dtype, ours.shape) != (first.dtype, first.shape):
        return f"is {ours.dtype}{list(ours.shape)}, not {first.dtype}{list(first.shape)}"
    if same_bits(first, second) and same_bits(ours, first):
        return None
    ours, first, second = map(numbers, (ours, first, second))
    is_fixed, is_written = first == second, first == first
    is_random = is_written & ~is_fixed
    count = np.count_nonzero(is_random)
    # Two draws agree now and then by chance, and often if they have few values to choose from.
    some = first[: 4 * SAMPLE][is_random[: 4 * SAMPLE]]
    if len(some) and (len(np.unique(some)) < len(some) / 2 or (some == some.round()).all()):
        is_random, count = is_written, np.count_nonzero(is_written)
    elif (differing := np.count_nonzero(is_fixed & (ours != first))) > (
        2 + count * 1e-5 if count > 1000 else 0
    ):
        return f"differs in {differing} elements that do not depend on the seed"
    if count == 0:
        return None

    chosen = np.flatnonzero(is_random)[:: -(-count // SAMPLE) | 1]
    ours, first, second = (each[chosen].astype(float) for each in (ours, first, second))
    if not np.isfinite(ours).all() and np.isfinite(first).all():
        return "is not finite"
    # Chance exceeds the first bound once in 10^8 times. Dependent elements need the second.
    most_apart = max(3.1 * math.sqrt(2 / len(chosen)), 3 * distance(first, second))
    sizes = [math.sqrt(np.square(each).mean()) or 1e-300 for each in (ours, first, second)]
    most_off = max(8 / math.sqrt(len(chosen)), 3 * abs(math.log(sizes[2] / sizes[1])))
    is_off = count >= 16 and abs(math.log(sizes[0] / sizes[1])) > most_off
    if is_off or distance(ours, first) > most_apart:
        return f"has another distribution: RMS {sizes[0]:.3g}, not {sizes[1]:.3g}"
    return None


def groups(named, key):
    found = defaultdict(list)
    for name, tensor in named.items():
        found[key(tensor)].append(name)
    return {tuple(sorted(names)) for names in found.values() if len(names) > 1}


def fingerprint(tensor):
    return numbers(tensor)[:: max(1, tensor.numel() // 1024) | 1].tobytes()


def faults(model, first, second, keeps_copies):
    ours = tensors(model)
    if missing := first.keys() - ours.keys():
        yield f"lacks {sorted(missing)[:3]}"
        return
    ours = {name: ours[name] for name in first}
    for name, tensor in ours.items():
        if reason := disagreement(tensor, first[name], second[name]):
            yield f"{name} {reason}"
        if tensor.requires_grad != first[name].requires_grad:
            yield f"{name} has another requires_grad"
    if groups(ours, id) != groups(first, id):
        yield "has other ties"
    drawn = [n for n, each in first.items() if each.numel() > 8 and not same_bits(each, second[n])]
    equal_here, equal_there = (
        groups({name: named[name] for name in drawn}, fingerprint) for named in (ours, first)
    )
    # Without a recording, layers that a constructor cloned are drawn independently.
    if keeps_copies and equal_there - equal_here:
        yield f"has no copies in {min(equal_there - equal_here)[:3]}"
    if extra := [each for each in equal_here if not any({*each} <= {*o} for o in equal_there)]:
        yield f"has equal draws in {extra[0][:3]}"


def shard_faults(build, whole):
    """Rank 1 of 4 under FSDP2, by columns where they divide and by rows elsewhere."""

    def placement(weight):
        return Shard(weight.dim() - 1 if weight.shape[-1] % 4 == 0 else 0)

    reseed(0)
    with fake_mesh(1, 4) as mesh:
        model = st.deferred(build)
        unsplittable = {p for p in model.parameters() if not p.dim() or not p.is_contiguous()}
        unsplittable |= {p for p in model.parameters() if not p.is_floating_point()}
        holder = torch.nn.Module()
        holder.model = model
        fully_shard(holder, mesh=mesh, shard_placement_fn=placement, ignored_params=unsplittable)
        for name, tensor in tensors(st.materialize(model, KEY)).items():
            expected = whole[name]
            if isinstance(tensor, DTensor):
                parts = expected.chunk(4, tensor.placements[0].dim)
                tensor = tensor.to_local()
                expected = parts[1] if len(parts) > 1 else torch.empty_like(tensor)
            if whole[name].numel() and not same_bits(tensor, expected):
                yield f"the shard of {name} is not its slice of the whole"


def recorded_faults(build, first, second):
    model, as_pytorch = torch_oracle.record(build)
    if any(not each.is_meta for each in model.parameters()):
        yield "deferred returned real parameters"
    st.materialize(model, KEY)
    yield from faults(model, first, second, keeps_copies=True)

    threads = torch.get_num_threads()
    torch.manual_seed(0), torch.set_num_threads(1)
    replayed = as_pytorch()
    torch.set_num_threads(threads)
    for name, tensor in replayed.items():
        expected = first[name].detach()
        is_blank = expected.isnan() if expected.is_floating_point() else torch.tensor(False)
        if not same_bits(tensor.masked_fill(is_blank, 0), expected.masked_fill(is_blank, 0)):
            yield f"{name}, replayed with PyTorch's generator, is not the eager one"
    yield from shard_faults(build, tensors(model))


def guessed_faults(build, first, second):
    with torch.device("meta"):
        model = build()
    yield from faults(st.materialize(model, KEY), first, second, keeps_copies=False)


def outcome(find_faults, own_warnings):
    """One route's verdict and the reason for it."""
    with seeded(0) as caught:
        try:
            found = list(find_faults)
        except Exception as error:
            return REFUSED, f"{type(error).__name__}: {error}"[:400]
    ours = [
        str(each.message)
        for each in caught
        if each.category is UserWarning and str(each.message) not in own_warnings
    ]
    if ours:
        return WARNED, f"{ours[0][:400]} [{found[0] if found else 'the values are right'}]"
    return (WRONG, "; ".join(found[:3])) if found else (RIGHT, "")


def judge(builders):
    """The verdicts by route, or why the model is left out."""
    found, reason = fitting(builders)
    if found is None:
        return {"left out": reason}
    build, (first, own_warnings) = found
    second, _ = eager(build, 1)
    return {
        "deferred": outcome(recorded_faults(build, first, second), own_warnings),
        "unrecorded": outcome(guessed_faults(build, first, second), own_warnings),
    }

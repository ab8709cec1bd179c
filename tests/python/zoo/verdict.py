"""Builds one model eagerly and through shardinit, by each route, and compares."""

import dis
import math
import traceback
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import shardinit
import shardinit.torch as st
import torch_oracle
from fake_ranks import fake_mesh
from torch_oracle import same_bits, tensors
from zoo import catalog, gradients, inputs, pinned
from zoo.pinned import KEY
from zoo.seeding import one_thread, reseed, seeded

MOST_PARAMETERS = 30_000_000
SAMPLE = 20_000

RIGHT = "right"
RIGHT_WARNED = "right, warned"
REFUSED = "refused"
WRONG = "wrong"
CRASHED = "crashed"
NOT_ON_META = "not on meta"  # The constructor fails on plain meta, before shardinit is called.
FAILURES = {"deferred": (WRONG, CRASHED), "unrecorded": (WRONG, CRASHED), "reset": (CRASHED,)}
"""By route. The first two have default settings. The last asks for `reset_parameters=True`, which
leaves out whatever else a constructor does."""
COMPARED = "compared"


@dataclass
class Findings:
    """What a route has shown so far. An error in a later check does not erase it."""

    faults: list[str] = field(default_factory=list)
    digests: dict[str, str] | None = None
    gradients: str = "not reached"  # COMPARED, or why they were not


class NotOnMetaError(Exception):
    """The unrecorded route has no model to start from."""


def eager(build, seed):
    """With NaN wherever the constructor writes nothing, and on one thread, as replay is."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with seeded(seed) as caught, one_thread():
            return tensors(build()), {str(each.message) for each in caught}
    finally:
        torch.use_deterministic_algorithms(False)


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
    drawn = [name for name in drawn if not ours[name].is_meta]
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


def replay_faults(as_pytorch, first):
    torch.manual_seed(0)
    with one_thread():
        replayed = as_pytorch()
    for name, tensor in replayed.items():
        expected = first[name].detach()
        is_blank = expected.isnan() if expected.is_floating_point() else torch.tensor(False)
        if not same_bits(tensor.masked_fill(is_blank, 0), expected.masked_fill(is_blank, 0)):
            yield f"{name}, replayed with PyTorch's generator, is not the eager one"


def check_recorded(findings, build, first, second, inputs_of):
    model, as_pytorch = torch_oracle.record(build)
    if any(not each.is_meta for each in model.parameters()):
        findings.faults.append("deferred returned real parameters")
    st.materialize(model, KEY)
    findings.digests = pinned.tensor_digests(model)
    findings.faults += faults(model, first, second, keeps_copies=True)
    findings.faults += replay_faults(as_pytorch, first)
    findings.faults += shard_faults(build, tensors(model))
    if not findings.faults:  # Last, because a step changes buffers.
        comparison = gradients.compare(model, build, inputs_of)
        findings.faults += comparison.faults
        findings.gradients = comparison.why_not or COMPARED


def on_meta(build):
    try:
        with torch.device("meta"):
            return build()
    except Exception as error:
        raise NotOnMetaError(repr(error)) from error


def check_unrecorded(findings, model, first, second, **options):
    st.materialize(model, KEY, **options)
    findings.digests = pinned.tensor_digests(model)
    findings.faults += faults(model, first, second, keeps_copies=False)


def is_refusal(error):
    """Whether a `raise` statement of shardinit's own began it, with a type that it promises."""
    innermost = error.__traceback__
    while innermost.tb_next is not None:
        innermost = innermost.tb_next
    code = innermost.tb_frame.f_code
    return (
        isinstance(error, ValueError | TypeError | NotImplementedError)
        and Path(code.co_filename).is_relative_to(Path(shardinit.__file__).parent)
        and dis.opname[code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS"
    )


def outcome(check, eager_warnings):
    """One route's verdict with the reason for it, and the `Findings` that `check` filled in."""
    findings, refusal = Findings(), None
    with seeded(0) as caught:
        try:
            check(findings)
        except NotOnMetaError as error:
            return (NOT_ON_META, str(error)[:400]), findings
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"[:400]
            if not is_refusal(error):
                frame = traceback.extract_tb(error.__traceback__)[-1]
                return (CRASHED, f"{reason} [{frame.filename}:{frame.lineno}]"), findings
            refusal = reason
    ours = [
        str(each.message)[:400]
        for each in caught
        if issubclass(each.category, UserWarning) and str(each.message) not in eager_warnings
    ]
    if wrong := "; ".join(findings.faults[:3]):
        result = WRONG, wrong
    elif refusal:
        result = REFUSED, refusal
    else:
        result = (RIGHT_WARNED, ours[0]) if ours else (RIGHT, "")
    return result, findings


def judge(model):
    """The verdicts on "library:name" by route, on gradients and on bits, or why it is left out."""
    library, name = model.split(":")
    found, reason = fitting(catalog.models_of(library)[name])
    if found is None:
        return {"left out": reason}
    build, (first, eager_warnings) = found
    second, _ = eager(build, 1)
    inputs_of = inputs.LIBRARIES[library]
    deferred, recorded = outcome(
        lambda findings: check_recorded(findings, build, first, second, inputs_of), eager_warnings
    )

    def unrecorded(**options):
        return outcome(
            lambda findings: check_unrecorded(findings, on_meta(build), first, second, **options),
            eager_warnings,
        )

    by_default, _ = unrecorded()
    reset, after_reset = unrecorded(**pinned.RESET)
    digests = {"deferred": recorded.digests, "unrecorded": after_reset.digests}
    return {
        "deferred": deferred,
        "unrecorded": by_default,
        "reset": reset,
        "gradients": recorded.gradients,
        "bits": pinned.compare(model, pinned.despite_refusals(model, build, digests)),
    }

"""Runs random programs eagerly, recorded and sharded: python -m edits.compare [COUNT [FIRST]]

Each program is split among `build`, plain code, a second `deferred` and `init_fn`. Some load parts,
use other threads, or read on one rank.
"""

import contextlib
import re
import sys
import warnings
from collections import Counter
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import shardinit as si
import shardinit.torch as st
from edits.programs import ROUTES, Draws, Program
from fake_ranks import fake_rank

RIGHT = "right"


class Outcome(NamedTuple):
    weights: dict[str, torch.Tensor] | None
    said: str  # The kinds of its warnings, or its error.


def weights_of(model):
    return dict(model.named_parameters(remove_duplicate=False))


def eager(program, draws, seed):
    torch.manual_seed(seed)
    model = program.construct(draws)
    for route in ROUTES:
        program.run(route, model, draws, shard=lambda model: None)
    return weights_of(model)


def recorded(program, draws, key, shard=lambda model: None, looks=False):
    def run(route, model):
        return program.run(route, model, draws, shard, looks)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model = run("plain", st.deferred(lambda: run("build", program.construct(draws))))
            if program.steps["second"]:
                model = st.deferred(run, "second", model)
            run("plain again", model)
            init_fn = (
                (lambda m: m is model and run("init_fn", m)) if program.steps["init_fn"] else None
            )
            weights = weights_of(st.materialize(model, key, init_fn=init_fn))
        except ValueError as error:
            return Outcome(None, f"refused: {error}")
    kinds = {each.category for each in caught if issubclass(each.category, si.ShardinitWarning)}
    return Outcome(weights, ", ".join(sorted(kind.__name__ for kind in kinds)))


def distribute(model, mesh, placement, source):
    made = {}
    for layer in model.children():
        for name, weight in layer.named_parameters(remove_duplicate=False):
            if weight not in made:
                chosen = Shard(0) if weight.dim() == 1 and placement == Shard(1) else placement
                sender = source if weight.is_meta else None  # A fake group sends nothing.
                shard = distribute_tensor(weight.data, mesh, [chosen], src_data_rank=sender)
                made[weight] = nn.Parameter(shard)
            setattr(layer, name, made[weight])


@contextlib.contextmanager
def some_sharding(rng):
    """A function that shards a model, for one rank of one mesh."""
    kind = rng.choice(["fsdp", "fsdp", "tensor", "both"])
    shape = (2, 2) if kind == "both" else (rng.randint(1, 4),)
    size = shape[0] * shape[-1] if kind == "both" else shape[0]
    rank = rng.randrange(size)
    placement, source = rng.choice([Shard(0), Shard(1), Replicate()]), rng.choice([0, None])
    names = [f"{name} of rank {rank}" for name in ("data", "model")[: len(shape)]]
    with fake_rank(rank, size):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=tuple(names))

        def shard(model):
            if kind != "fsdp":
                distribute(model, mesh[names[-1]], placement, source)
            if kind != "tensor":
                fully_shard(model, mesh=mesh[names[0]])

        yield shard, f"{kind} {placement} from {source}, rank {rank} of {shape}"


def own_part(whole, dtensor):
    """Tensor parallelism cuts first, and it has the last dimension of the mesh."""
    mesh = dtensor.device_mesh
    for axis, placement in reversed(list(enumerate(dtensor.placements))):
        if not placement.is_replicate():
            step = -(-whole.shape[placement.dim] // mesh.size(axis))
            start = min(step * mesh.get_coordinate()[axis], whole.shape[placement.dim])
            whole = whole.narrow(
                placement.dim, start, min(step, whole.shape[placement.dim] - start)
            )
    return whole


def equal_pairs(weights):
    """Up to rounding, which in a sum that cancels is large beside the result."""
    values = torch.cat([each.detach().double().flatten() for each in weights.values()])
    return torch.isclose(values[:, None], values, rtol=2e-6, atol=1e-5)


def ties(weights):
    return [[other is each for other in weights.values()] for each in weights.values()]


def fault_of_values(program):
    """With constant draws, the weights must be the eager ones."""
    ours, theirs = recorded(program, Draws(0), 0), eager(program, Draws(0), 0)
    for name, expected in theirs.items() if ours.weights else ():
        weight = ours.weights[name]
        if type(weight) is not type(expected) or weight.dtype != expected.dtype:
            return f"{name} is a {weight.dtype} {type(weight).__name__}"
        if not torch.allclose(weight, expected, rtol=1e-5, atol=1e-5):
            return f"{name} has other values"
    return "other ties" if ours.weights and ties(ours.weights) != ties(theirs) else None


def fault_of_independence(program, weights):
    """Two elements must be equal just where they are eagerly. Chance does not repeat itself."""
    ours, theirs = equal_pairs(weights), equal_pairs(eager(program, Draws(1), 0))
    for seed in range(1, 12):
        if torch.equal(ours, theirs):
            return None
        ours &= equal_pairs(recorded(program, Draws(1), seed).weights)
        theirs &= equal_pairs(eager(program, Draws(1), seed))
    return None if torch.equal(ours, theirs) else "other elements are equal than eagerly"


def fault_of_sharding(program, whole):
    """A rank, which may make stray reads, has its part of the whole, or is refused as that is."""
    with some_sharding(program.rng) as (shard, how):
        looks = program.rng.random() < 0.5
        how += " with stray reads" if looks else ""
        part = recorded(program, Draws(1), 0, shard, looks)
        if part.said != whole.said:
            return f"{how} gives {part.said!r}, not {whole.said!r}"
        for name, weight in (part.weights or {}).items():
            expected = whole.weights[name].detach()
            if isinstance(weight, DTensor):
                weight, expected = weight.to_local(), own_part(expected, weight)
            if expected.numel() and not torch.equal(weight, expected):
                return f"{how} changes {name}"
    return None


def verdict(seed):
    """`RIGHT`, the warnings or the refusal of a program that is not wrong; else this raises."""
    program = Program(seed)
    whole = recorded(program, Draws(1), 0)
    fault = (
        fault_of_values(program)
        or (whole.weights and fault_of_independence(program, whole.weights))
        or fault_of_sharding(program, whole)
    )
    assert not fault, f"program {seed}: {fault}. {program}"
    return whole.said or RIGHT


def main(count=10_000, first=0):
    torch.set_num_threads(1)
    verdicts = Counter()
    for seed in range(first, first + count):
        try:
            verdicts[re.sub(r"'[^ ]*'", "X", verdict(seed))[:80]] += 1
        except Exception as error:
            verdicts["wrong, or crashed"] += 1
            print(f"{seed}: {error!r:.300}. {Program(seed)}")
    for said, times in verdicts.most_common():
        print(f"{times:6} {said}")
    return verdicts["wrong, or crashed"] == 0 and verdicts[RIGHT] >= 0.95 * count


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else 1)

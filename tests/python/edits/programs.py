"""Random programs that build a small model, edit it, and shard it somewhere along the way."""

import copy
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

LAYERS = "abc"
LOADED = "d"  # This layer may become real. A draw into it would then be PyTorch's own.
ROUTES = ("build", "plain", "second", "plain again", "init_fn")


class Layer(nn.Module):
    def __init__(self, weight, bias):
        super().__init__()
        self.weight, self.bias = weight, bias


class OtherLayer(Layer):
    pass


class Tagged(nn.Parameter):
    pass


class Draws:
    """With `spread` 0 each draw is a constant of its own, so that the eager model is known exactly.
    With 1, all have one distribution, so that any two which share their words are equal."""

    def __init__(self, spread):
        self.spread = spread

    def normal_(self, tensor, mean):
        return tensor.normal_(0, 1) if self.spread else tensor.normal_(mean, 0)

    def truncated_(self, tensor, mean):
        return (
            nn.init.trunc_normal_(tensor) if self.spread else nn.init.uniform_(tensor, mean, mean)
        )

    def like(self, tensor, mean):
        return torch.randn_like(tensor) if self.spread else self.normal_(tensor.clone(), mean)


class Statement(NamedTuple):
    name: str
    run: Callable[[nn.Module, Draws], object]
    works_on_shards: bool = False  # DTensor does it with no communication.
    works_in_init_fn: bool = True
    may_untie: bool = False  # Once a tie is sharded, it cannot be undone.


ALIASES = {
    "itself": lambda w: w,
    "data": lambda w: w.data,
    "detach": lambda w: w.detach(),
}
VIEWS = {
    "transposed": lambda w: w.T,
    "rows": lambda w: w.data[1::2],
    "a block": lambda w: w.detach().narrow(0, 1, 3)[:, 2:4],
    "a column": lambda w: w[:, 3],
    "the diagonal": lambda w: w.diagonal(),
    "a chunk": lambda w: w.chunk(2, dim=1)[1],
    "as_subclass": lambda w: w.as_subclass(torch.Tensor),
    "a shallow copy": lambda w: copy.copy(w),
    "unfolded": lambda w: w.unfold(1, 2, 2),
}

# Each takes a tensor, the same view of another, the draws, and a number.
POINTWISE_WRITES = {
    "normal_": lambda x, y, draws, c: draws.normal_(x, c),
    "trunc_normal_": lambda x, y, draws, c: draws.truncated_(x, c),
    "noise": lambda x, y, draws, c: x.add_(draws.like(x, c)),
    "fill_": lambda x, y, draws, c: x.fill_(c),
    "constant_": lambda x, y, draws, c: nn.init.constant_(x, c),
    "mul_": lambda x, y, draws, c: x.mul_(c),
    "+=": lambda x, y, draws, c: x.__iadd__(c),
    "an overload": lambda x, y, draws, c: torch.ops.aten.mul_.Scalar(x, c),
    "a keyword": lambda x, y, draws, c: torch.neg_(input=x),
    "inplace=True": lambda x, y, draws, c: nn.functional.relu(x.add_(9), inplace=True),
    "_foreach_mul_": lambda x, y, draws, c: torch._foreach_mul_([x], c),
    "copy_": lambda x, y, draws, c: x.copy_(y.clone()),
    "add_": lambda x, y, draws, c: x.add_(y * c),
}
OTHER_WRITES = {
    "out=": lambda x, y, draws, c: torch.mul(y.clone(), c, out=x.detach()),
    "an item": lambda x, y, draws, c: x.__setitem__(0, c),
    "listed items": lambda x, y, draws, c: x.__setitem__([0, -1], c),
    "a norm": lambda x, y, draws, c: x.div_(y.abs().max() + 1),
    "a statistic, then a draw": lambda x, y, draws, c: (s := x.max(), draws.normal_(x, c).add_(s)),
    "flip": lambda x, y, draws, c: x.copy_(y.flip(0)),
    "real values": lambda x, y, draws, c: x.add_(torch.arange(x.shape[-1], device="cpu") * c),
}


def _set(owner, name, value):
    setattr(owner, name, value)


def _swap_module(model, name):
    old = getattr(model, name)
    setattr(model, name, OtherLayer(old.weight, old.bias))


def _hand_on(model, name, how):
    old = getattr(model, name)
    made = (
        nn.Parameter(torch.empty(p.shape, dtype=p.dtype, device=p.device))
        for p in (old.weight, old.bias)
    )
    new = OtherLayer(*made)
    how(new.weight, old.weight), how(new.bias, old.bias)
    setattr(model, name, new)


def _swap_data(x, y):
    x.weight.data, y.weight.data = y.weight.data, x.weight.data


def some_edit(rng, first, second, c):
    """Each takes the model, two of its layers and the draws."""
    on_shards = {
        "rewrap": lambda m, x, y, d: _set(x, "weight", nn.Parameter(x.weight.data)),
        "scale": lambda m, x, y, d: _set(x, "weight", nn.Parameter(x.weight.data * c)),
        "zeros_like": lambda m, x, y, d: _set(x, "bias", nn.Parameter(torch.zeros_like(x.bias))),
        "add noise": lambda m, x, y, d: _set(
            x, "weight", nn.Parameter(x.weight + d.like(x.weight, c))
        ),
    }
    on_tensors = {
        "rewrap detached": lambda m, x, y, d: _set(x, "weight", nn.Parameter(x.weight.detach())),
        "a product": lambda m, x, y, d: _set(x, "weight", nn.Parameter(x.weight @ y.weight.T / 4)),
        "cat": lambda m, x, y, d: _set(
            x, "weight", nn.Parameter(torch.cat([x.weight[:2], y.weight[2:]]))
        ),
        "new data": lambda m, x, y, d: _set(x.weight, "data", y.weight.data * c),
        "fresh data": lambda m, x, y, d: _set(x.weight, "data", d.like(x.weight, c)),
        "row sums": lambda m, x, y, d: _set(x.bias, "data", y.weight.sum(1)),
    }
    on_modules = {
        "swap the module": lambda m, x, y, d: _swap_module(m, first),
        "hand on data": lambda m, x, y, d: _hand_on(m, first, lambda p, q: _set(p, "data", q.data)),
        "hand on a copy": lambda m, x, y, d: _hand_on(m, first, lambda p, q: p.data.copy_(q)),
        "a subclass": lambda m, x, y, d: _set(x, "weight", Tagged(x.weight.data)),
        "tie": lambda m, x, y, d: _set(x, "weight", y.weight),
        "share data": lambda m, x, y, d: _set(x.weight, "data", y.weight.data),
        "swap data": lambda m, x, y, d: _swap_data(x, y),
        "transpose data": lambda m, x, y, d: _set(x.weight, "data", x.weight.data.T),
        "t_": lambda m, x, y, d: x.weight.t_(),
        "deep copy": lambda m, x, y, d: _set(m, first, copy.deepcopy(y)),
        "cast": lambda m, x, y, d: m.double(),
        "cast and back": lambda m, x, y, d: m.double().float(),
    }
    group = rng.choice([on_shards, on_tensors, on_modules, on_modules])
    name, edit = rng.choice(list(group.items()))

    def run(model, draws):
        edit(model, getattr(model, first), getattr(model, second), draws)

    return Statement(
        f"{name} of {first}, {second}",
        run,
        group is on_shards,
        group is not on_modules,
        may_untie=True,
    )


def some_write(rng, first, second, c):
    is_whole, is_pointwise = rng.random() < 0.6, rng.random() < 0.8
    view_name, view = rng.choice(list((ALIASES if is_whole else VIEWS).items()))
    name, write = rng.choice(list((POINTWISE_WRITES if is_pointwise else OTHER_WRITES).items()))

    def run(model, draws):
        x, y = (view(getattr(model, each).weight) for each in (first, second))
        write(x, y, draws, c)

    return Statement(f"{name} on {view_name} of {first}, {second}", run, is_whole and is_pointwise)


def some_load(rng, first, second, c):
    """Real values, as from a checkpoint, are copied into a layer. Or they take the place of the
    loaded layer's, and are added to another."""
    assign = rng.random() < 0.5

    def run(model, draws):
        layer, state = getattr(model, LOADED if assign else first), {}
        for name, weight in layer.named_parameters():
            values = np.arange(weight.numel()).reshape(weight.shape) / 16 + 40 * len(name) + c
            state[name] = torch.from_numpy(values).to(weight.dtype)
        layer.load_state_dict(state, assign=assign)
        if assign:
            getattr(model, first).weight.add_(layer.weight)

    return Statement(f"load for {first}, assign={assign}", run, works_in_init_fn=False)


def in_another_thread(statement):
    def run(model, draws):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(torch.no_grad()(statement.run), model, draws).result()

    return statement._replace(name=f"{statement.name} in a thread", run=run)


# Each looks at a model and one of its layers, and its result reaches no weight.
STRAY_READS = {
    "a sum": lambda model, layer: layer.weight.sum(),
    "a clone": lambda model, layer: layer.weight.detach().clone().mul_(2),
    "a cast": lambda model, layer: layer.weight.half(),
    "a square": lambda model, layer: layer.weight * layer.weight,
    "a dropout": lambda model, layer: torch.rand_like(layer.weight) * layer.weight,
    "the state": lambda model, layer: [each.abs() for each in model.state_dict().values()],
    "a copy": lambda model, layer: hasattr(model, "unshard") or copy.deepcopy(model),
}


def some_statement(rng):
    chance = rng.random()
    kind = some_load if chance < 0.04 else some_edit if chance < 0.42 else some_write
    return kind(rng, rng.choice(LAYERS), rng.choice(LAYERS), rng.randint(2, 24) / 8)


class Program:
    """`steps` has each route's statements, and None where the model is sharded."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.size = rng.choice((5, 6, 8))
        statements = [some_statement(rng) for _ in range(rng.randint(1, 10))]
        routes = sorted(rng.choices(range(len(ROUTES)), k=len(statements)))
        for i in reversed(range(len(statements))):
            if not statements[i].works_in_init_fn:
                routes[: i + 1] = [min(route, 3) for route in routes[: i + 1]]
        self.steps = {name: [] for name in ROUTES}
        for route, statement in zip(routes, statements, strict=True):
            # Where another thread's write is refused, many would leave few programs to compare.
            chance = 0.005 if ROUTES[route] in ("build", "init_fn") else 0.05
            if rng.random() < chance and (ROUTES[route] != "init_fn" or statement.works_on_shards):
                statement = in_another_thread(statement)
            self.steps[ROUTES[route]].append(statement)

        # It is sharded in plain code, anywhere after the last step that a DTensor could not take.
        places = []
        for route in ("plain again", "second", "plain"):
            steps = self.steps[route]
            legal = next(
                (i + 1 for i in reversed(range(len(steps))) if not steps[i].works_on_shards), 0
            )
            if route != "second":
                places += [(route, i) for i in range(legal, len(steps) + 1)]
            if legal:
                break
        route, position = rng.choice(places)
        self.steps[route].insert(position, None)

        self.stray_reads = {
            (route, position): (rng.choice(list(STRAY_READS)), rng.choice(LAYERS))
            for route, steps in self.steps.items()
            for position in range(len(steps))
            if rng.random() < 0.3
        }
        """By the step that each comes before. Only one rank makes them."""

    def __str__(self):
        return (
            "; ".join(
                f"{route}: {[each.name if each else 'SHARD' for each in steps]}"
                for route, steps in self.steps.items()
            )
            + f"; stray reads: {self.stray_reads}"
        )

    def construct(self, draws):
        model, size = nn.Module(), self.size
        for i, name in enumerate(LAYERS + LOADED):
            weight = draws.normal_(torch.empty(size, size), i)
            if not draws.spread:  # Else a misplaced element would not show.
                weight += torch.arange(size * size).view(size, size) / 64
            bias = draws.normal_(torch.empty(size), -i)
            setattr(model, name, Layer(nn.Parameter(weight), nn.Parameter(bias)))
        return model

    @torch.no_grad()
    def run(self, route, model, draws, shard, looks=False):
        is_tied = len(list(model.parameters())) < 2 * len(LAYERS + LOADED)
        for position, statement in enumerate(self.steps[route]):
            if looks and (route, position) in self.stray_reads:
                read, layer = self.stray_reads[route, position]
                STRAY_READS[read](model, getattr(model, layer))
            if statement is None:
                give_own_memory(model)
                shard(model)
            elif not (route == "init_fn" and is_tied and statement.may_untie):
                statement.run(model, draws)
        return model


def give_own_memory(model):
    """Sharding parts parameters that share memory, so they are parted where it is left out too."""
    seen = set()
    for weight in model.parameters():
        if weight.untyped_storage() in seen or not weight.is_contiguous():
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
        seen.add(weight.untyped_storage())

"""Random initializers: replay is the eager model, and a shard is its slice of the whole."""

import os
import random

import pytest
import torch
from torch import nn

import shardinit.torch as st
import torch_oracle
from bitwise import assert_same_bits
from shardinit.torch._tape import _accelerators
from torch_models import Holder

SHAPE = (6, 8)
NAMES = "abc"
SEEDS = range(int(os.getenv("SHARDINIT_PROGRAMS", "150")))
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def some_slice(rng, size):
    start = rng.randrange(size)
    return slice(start, rng.randint(start + 1, size), rng.choice((1, 1, 2, 3)))


def some_view(rng):
    """A function that takes the same view of any tensor of SHAPE."""
    shape = rng.choice((SHAPE, SHAPE, (48,), (3, 2, 8), (4, 12), (6, 2, 4)))
    order = rng.sample(range(len(shape)), len(shape))
    index = tuple(rng.choice((slice(None), some_slice(rng, size))) for size in shape)
    row = rng.randrange(6)
    return rng.choice(
        [lambda t: t.view(shape)[index].permute(order)] * 4
        + [lambda t: t, lambda t: t.T, lambda t: t[row], lambda t: t.diagonal()]
    )


def some_statement(rng):
    """A function of a model, which writes a view of one tensor and may read another."""
    view, (first, second) = some_view(rng), rng.choices(NAMES, k=2)
    scale, shift, split = rng.uniform(0.5, 2), rng.uniform(-1, 1), rng.randint(1, 5)

    def fresh(like):
        return torch.randn(like.shape, dtype=like.dtype)

    def fused(t):
        return torch.cat([fresh(t[:split]), t[split:] * scale])

    on_views = [
        lambda x, y: x.normal_(shift, scale),
        lambda x, y: x.uniform_(shift, shift + scale),
        lambda x, y: nn.init.trunc_normal_(x, std=scale),
        lambda x, y: x.fill_(shift),
        lambda x, y: x.mul_(scale),
        lambda x, y: x.div_(scale).add_(shift).clamp_(-1.5, 1.5),
        lambda x, y: x.copy_(y.clone()),
        lambda x, y: x.add_(y * scale),
        lambda x, y: x.sub_(y.clone(), alpha=scale),
        lambda x, y: x.copy_(fresh(x) * scale + y),
        lambda x, y: x.copy_(torch.where(x > shift, x, fresh(x))),
        lambda x, y: x.masked_fill_(y > 0, shift),
        lambda x, y: x.copy_(y.to(torch.bfloat16).clone()),
        lambda x, y: x.mul_(y[:1].clone()),
        lambda x, y: x.copy_(y.flip(0).tanh()),
        lambda x, y: x.add_(y.mean()),
    ]
    on_wholes = [
        lambda x, y: x.copy_(fused(y)),
        lambda x, y: x.copy_(torch.stack([y[0], fresh(y[0])] * 3)),
        lambda x, y: x.copy_(y.T.reshape(SHAPE)),
        lambda x, y: setattr(x, "data", y * scale),
    ]
    if rng.random() < 0.2:
        write = rng.choice(on_wholes)
        return lambda model: write(getattr(model, first), getattr(model, second))
    write = rng.choice(on_views)
    return lambda model: write(view(getattr(model, first)), view(getattr(model, second)))


def program(seed):
    """A constructor that leaves its tensors empty, and the code that initializes them."""
    rng = random.Random(seed)
    dtype = rng.choice((torch.float32, torch.float32, torch.bfloat16, torch.float64))
    is_tied = rng.random() < 0.25
    statements = [some_statement(rng) for _ in range(rng.randint(1, 12))]

    def construct():
        model = Holder(**{name: torch.empty(SHAPE, dtype=dtype) for name in NAMES})
        model.c = model.a if is_tied else model.c
        return model

    @torch.no_grad()
    def initialize(model):
        for name in NAMES:
            getattr(model, name).normal_()
        for statement in statements:
            statement(model)
        return model

    return construct, initialize


def some_index(rng):
    if rng.random() < 0.3:
        offset = rng.randrange(48)
        count = rng.randint(1, 48 - offset)
        return offset, lambda t: t.flatten()[offset : offset + count]
    rows, columns = [slice(0, rng.randint(0, 3)), slice(rng.randint(3, 5), 6)], some_slice(rng, 8)
    return (rows, columns), lambda t: torch.cat([t[each, columns] for each in rows])


def sharded(model, index, select):
    shards = {
        id(weight): st.mark_shard(nn.Parameter(select(weight.detach()) * 1), SHAPE, index)
        for weight in model.parameters()
    }
    for name in NAMES:
        setattr(model, name, shards[id(getattr(model, name))])
    return model


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_initializer_is_replayed_as_written(seed, monkeypatch):
    monkeypatch.setattr(_accelerators, "_HOST_PIECE", (5, 2**19)[seed % 2])
    construct, initialize = program(seed)

    def build():
        return initialize(construct())

    model, as_pytorch = torch_oracle.record(build)
    torch.manual_seed(seed)
    replayed = as_pytorch()
    torch.manual_seed(seed)
    for name, weight in torch_oracle.tensors(build()).items():
        assert_same_bits(replayed[name], weight)

    # Replay on a shard, against the same steps run whole by PyTorch.
    whole = st.materialize(model, seed)
    with monkeypatch.context() as patch:
        patch.setattr("shardinit.torch._tape._whole.is_opaque", lambda view: True)
        by_pytorch = st.materialize(st.deferred(build), seed)
    with torch.device("meta"):
        unrecorded = [construct(), construct()]
    by_init_fn = st.materialize(unrecorded[0], seed, init_fn=initialize)

    index, select = some_index(random.Random(seed))
    shard = st.materialize(sharded(st.deferred(build), index, select), seed)
    by_init_fn_shard = st.materialize(
        sharded(unrecorded[1], index, select), seed, init_fn=initialize
    )
    for name in NAMES:
        assert_same_bits(getattr(whole, name), getattr(by_pytorch, name))
        for part, complete in ((shard, whole), (by_init_fn_shard, by_init_fn)):
            assert_same_bits(getattr(part, name), select(getattr(complete, name)).contiguous())


@pytest.mark.parametrize("seed", SEEDS)
def test_no_word_reaches_the_result_twice_unless_the_code_copies_it(seed):
    rng = random.Random(seed)
    steps = [(some_view(rng), rng.random(), *rng.choices(NAMES, k=2)) for _ in range(8)]

    @torch.no_grad()
    def build():
        model = Holder(**{name: torch.randn(SHAPE) for name in NAMES})
        for view, choice, first, second in steps:
            x, y = (view(getattr(model, name)) for name in (first, second))
            x.normal_() if choice < 0.5 else x.copy_(
                torch.randn(x.shape) if choice < 0.7 else y * 1
            )
        return model

    def equal_pairs(model):
        values = torch.stack([getattr(model, name) for name in NAMES]).flatten()
        return values[:, None] == values

    torch.manual_seed(seed)
    # Two eager builds, since 24-bit draws do meet by chance.
    assert torch.equal(
        equal_pairs(st.materialize(st.deferred(build), seed)),
        equal_pairs(build()) & equal_pairs(build()),
    )

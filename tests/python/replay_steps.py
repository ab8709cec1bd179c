"""Random chains of the steps that replay does on a shard, and the same run whole by PyTorch."""

import contextlib
import random
from unittest import mock

import torch

import shardinit.torch as st
from shardinit.torch._tape import _whole
from torch_models import Holder

SHAPE = (6, 64)
WIDE = (torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def some_draw(rng):
    dtype, std = rng.choice(WIDE), rng.choice((1, 0.02, rng.uniform(0.1, 3)))
    return rng.choice(
        [
            lambda: torch.empty(SHAPE, dtype=dtype).normal_(0, std),
            lambda: torch.empty(SHAPE, dtype=dtype).uniform_(-std, std),
            lambda: torch.nn.init.trunc_normal_(torch.empty(SHAPE, dtype=dtype), std=std),
            lambda: torch.randn(SHAPE[::-1], dtype=dtype).T,
            lambda: torch.cat([torch.randn(2, 64, dtype=dtype), torch.ones(4, 64, dtype=dtype)]),
        ]
    )


def some_constant(rng):
    """A function of the tensor that it will meet."""
    number = rng.choice((rng.uniform(-3, 3), rng.uniform(0.01, 1), rng.randint(1, 300), 0.5, -1))
    dtype = rng.choice(WIDE)
    return rng.choice(
        [lambda x: number] * 4
        + [
            lambda x: torch.tensor(number),
            lambda x: torch.tensor(number, dtype=dtype),
            lambda x: torch.tensor([number], dtype=x.dtype),
            lambda x: torch.sqrt(torch.tensor(abs(number) + 1.0)),
        ]
    )


def some_constant_step(rng):
    c, dtype = some_constant(rng), rng.choice(WIDE)
    zero, bound = rng.choice((0, 0.0, -0.0)), rng.uniform(0.01, 2)
    return rng.choice(
        [
            lambda x: x * c(x),
            lambda x: x.mul_(c(x)),
            lambda x: c(x) * x,
            lambda x: x / c(x),
            lambda x: x.div_(c(x)),
            lambda x: x + c(x),
            lambda x: x.add_(c(x)),
            lambda x: c(x) + x,
            lambda x: x.sub_(c(x)),
            lambda x: c(x) - x,
            lambda x: torch.rsub(x, c(x)),
            lambda x: -x,
            lambda x: x * zero,
            lambda x: x + zero,
            lambda x: x - zero,
            lambda x: x.clamp(-bound, bound),
            lambda x: x.clamp_(bound, -bound),
            lambda x: x.clamp_(max=bound),
            lambda x: x.clamp_min(-bound),
            lambda x: x.clamp(min=zero),
            lambda x: x.clamp(torch.tensor(-bound), torch.tensor(bound)),
            lambda x: x.to(dtype),
            lambda x: x.to(dtype),
            lambda x: x.clone(),
            lambda x: (x[1:3].mul_(c(x)), x)[1],
            lambda x: (x[:, 5:9].div_(c(x)), x)[1],
            lambda x: (x[4].fill_(bound), x)[1],
        ]
    )


def some_tensor_step(rng):
    c, dtype, alpha = some_constant(rng), rng.choice(WIDE), rng.uniform(-2, 2)
    rows, columns = rng.choices(range(-6, 6), k=3), rng.choices(range(64), k=3)
    chosen = [row % 6 for row in rows]
    mask = [row in chosen for row in range(6)]

    def fresh(x, *shape):
        return torch.randn(shape, dtype=x.dtype)

    def put(index, values):
        return lambda x: x.index_put_(index(x), values(x))

    def assign(index, values):
        return lambda x: (x.__setitem__(index, values(x)), x)[1]

    def number(x):
        return torch.tensor(alpha, dtype=x.dtype)

    return rng.choice(
        [
            lambda x: x + torch.randn_like(x),
            lambda x: x * x,
            lambda x: x.div_(torch.rand_like(x) + 1),
            lambda x: c(x) / (x.abs() + 1),
            lambda x: x.mul_(torch.randn(64, dtype=dtype)),
            lambda x: x - torch.randn(6, 1, dtype=dtype),
            lambda x: x * torch.randint(-300, 300, (6, 1), generator=torch.Generator()),
            lambda x: x.mul_(torch.linspace(1, 2, 64)),
            lambda x: x.add_(torch.randn_like(x), alpha=alpha),
            lambda x: x.sub(fresh(x, 64), alpha=alpha),
            lambda x: x.add_(fresh(x, 6, 1), alpha=alpha),
            lambda x: x.add_(fresh(x, 64, 6).T, alpha=alpha),
            lambda x: (x[:, 3:40].add_(fresh(x, 6, 37), alpha=alpha), x)[1],
            lambda x: x.add(c(x), alpha=alpha),
            lambda x: torch.rsub(x, c(x), alpha=alpha),
            lambda x: torch.where(x > c(x), x, alpha),
            lambda x: x.masked_fill_(x <= alpha, torch.tensor(0.3)),
            lambda x: x * (x != 0) + (x > 0) * alpha,
            lambda x: torch.maximum(x, torch.randn_like(x)),
            lambda x: x.round() + x.sign() - x.floor(),
            assign(rows, lambda x: alpha),
            assign(rows, lambda x: fresh(x, 3, 64)),
            assign(rows, lambda x: x[chosen[::-1]] * 2),
            assign((slice(None), columns), lambda x: fresh(x, 6, 1)),
            assign((rows, columns), lambda x: fresh(x, 3)),
            assign(mask, lambda x: alpha),
            put(lambda x: (torch.tensor(rows),), number),
            put(lambda x: (torch.tensor(rows)[:, None], torch.tensor(columns)), number),
            put(lambda x: (x > 0.5,), number),
            put(lambda x: (torch.tensor(mask),), lambda x: fresh(x, 64)),
            put(lambda x: (torch.tensor(mask),), lambda x: fresh(x, sum(mask), 64)),
            lambda x: x.index_put((torch.tensor(rows),), fresh(x, 3, 64)),
            lambda x: x.index_fill(1, torch.tensor(columns), alpha),
            lambda x: x.index_copy_(0, torch.tensor(chosen), fresh(x, 3, 64)),
            lambda x: x.index_select(0, torch.tensor(chosen * 2)),
            lambda x: x.reshape(6, 8, 8)[rows * 2, :, [1, 2, 3, 3, 0, 7]].repeat(1, 8),
            lambda x: (x[2].tanh_(), x)[1],
            lambda x: (x.tanh_()[3:].zero_(), x)[1],
            lambda x: x - x[:, :9].mean(),
            lambda x: x / (x.norm(dim=1, keepdim=True) + 1),
            lambda x: x + x.sort(dim=0).values,
            lambda x: x * torch.view_as_real(torch.randn(32, dtype=torch.cfloat)).view(64),
            lambda x: x.T.reshape(SHAPE),
            lambda x: x + x[:1].clone().expand(SHAPE),
        ]
    )


def some_chain(seed):
    """A function that computes a tensor, and the index of a shard. It may end with a cast."""
    rng = random.Random(seed)
    kinds = [some_constant_step] if seed % 3 == 0 else [some_constant_step, some_tensor_step]
    draw = some_draw(rng)
    steps = [rng.choice(kinds)(rng) for _ in range(rng.randint(1, 5))]
    last_dtype = rng.choice((None, None, None, torch.bfloat16, torch.float16, *FLOAT8))

    def compute(casts=True):
        x = draw()
        for step in steps:
            x = step(x)
        return x.to(last_dtype or x.dtype) if casts else x

    row, column = rng.randrange(6), rng.randrange(64)
    rows = rng.choice((slice(None), slice(row, 6), slice(row, row + 1)))
    columns = rng.choice((slice(None), slice(column, 64, 3), slice(column, column + 1)))
    return compute, (rows, columns)


def recorded(compute, index=None):
    def build():
        return Holder(w=torch.nn.Buffer(compute()))

    model = st.deferred(build)
    if index is not None:
        model.w = st.mark_shard(model.w[index].clone(), model.w.shape, index)
    return model


@contextlib.contextmanager
def as_written():
    """Every recipe runs whole on one thread, an operator at a time, with no short way."""
    with (
        mock.patch.object(_whole, "is_opaque", lambda view: True),
        mock.patch("shardinit.torch._tape._replay._write_directly", lambda *_: False),
    ):
        yield


def by_pytorch(compute, **options):
    with as_written():
        return st.materialize(recorded(compute), 0, **options).w


def overflows(values):
    return values.dtype in FLOAT8 and not values.float().isfinite().all()


def assert_same_numbers(actual, expected):
    """The same bits, but for those of a NaN, in which PyTorch's vector and scalar code differ."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = actual.double(), expected.double()
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(*(t.nan_to_num(7).view(torch.int64) for t in (actual, expected)))

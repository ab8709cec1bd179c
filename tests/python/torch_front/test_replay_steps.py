"""A step that is done on a shard, or by a draw's kernel, has the bits that PyTorch gives it."""

import os

import pytest
import torch

import shardinit.torch as st
from replay_steps import assert_same_numbers, by_pytorch, recorded, some_chain
from shardinit.torch._tape import _accelerators, _alpha, _parts

SEEDS = range(int(os.getenv("SHARDINIT_PROGRAMS", "600")))
pytestmark = pytest.mark.filterwarnings(
    "ignore::shardinit.CastOverflowWarning", "ignore::shardinit.RandomSourceWarning"
)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_shard_of_a_random_chain_is_its_slice_of_pytorchs_whole(seed, monkeypatch):
    compute, index = some_chain(seed)
    is_threefry = seed % 7 == 0
    options = {"algorithm": "threefry" if is_threefry else "philox"}
    try:
        expected = by_pytorch(compute, **options)
    except ValueError:
        assert is_threefry  # It has no float64.
        expected, options = by_pytorch(compute), {}
    if seed % 2:
        monkeypatch.setattr(_accelerators, "_HOST_PIECE", 50)
        monkeypatch.setattr(_parts, "_FEW_PARTS", seed // 2 % 3)
    assert_same_numbers(st.materialize(recorded(compute), 0, **options).w, expected)
    assert_same_numbers(st.materialize(recorded(compute, index), 0, **options).w, expected[index])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "rsub"])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_constant_is_rounded_as_pytorch_rounds_it(name, dtype, is_first):
    def compute():
        operands = torch.randn(64, 64, dtype=dtype), torch.tensor(0.1234567, dtype=torch.float64)
        return getattr(torch, name)(*operands[:: -1 if is_first else 1])

    assert_same_numbers(st.materialize(recorded(compute), 0).w, by_pytorch(compute))


@pytest.mark.parametrize(("columns", "is_whole"), [(64, False), (60, True)])
def test_alpha_stays_on_the_shard_only_where_vector_code_does_all(columns, is_whole, monkeypatch):
    """As in a build of PyTorch whose scalar code rounds twice, and ends each run."""
    monkeypatch.setattr(_alpha, "_agreement", lambda dtype: _alpha._Agreement(False, False))
    model = recorded(lambda: torch.randn(5, columns).add_(torch.randn(columns), alpha=0.3))
    assert bool(st.plan(model)[0].peak_bytes) == is_whole


@pytest.mark.parametrize("row", [6, -7])
def test_a_listed_row_that_is_not_there_is_an_error(row):
    model = recorded(lambda: torch.randn(6, 4).index_fill_(0, torch.tensor([row]), 0))
    with pytest.raises(IndexError, match=f"index {row} is out of bounds for dimension 0"):
        st.materialize(model, 0)


def test_a_step_that_overlaps_itself_keeps_pytorchs_order():
    def compute():
        x = torch.randn(4, 64)
        x[:, 2::2].add_(x[:, :-2:2], alpha=2)
        return x

    assert_same_numbers(st.materialize(recorded(compute), 0).w, by_pytorch(compute))

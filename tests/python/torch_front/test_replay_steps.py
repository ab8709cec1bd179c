"""A step that is done on a shard, or by a draw's kernel, has the bits that PyTorch gives it."""

import functools
import os

import pytest
import torch

import shardinit as si
import shardinit.torch as st
from replay_steps import assert_same_numbers, by_pytorch, overflows, recorded, some_chain
from shardinit.torch._tape import _accelerators, _block_cache, _blocks, _parts
from torch_models import drawn, refused

SEEDS = range(int(os.getenv("SHARDINIT_PROGRAMS", "600")))
pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_shard_of_a_random_chain_is_its_slice_of_pytorchs_whole(seed, monkeypatch):
    compute, index = some_chain(seed)
    if seed % 5 < 2:
        monkeypatch.setattr(_blocks, "BLOCK", (45, 150)[seed % 5])
        monkeypatch.setattr(_block_cache, "MOST_BYTES", (0, 2**22)[seed % 4 // 2])
    is_threefry = seed % 7 == 0
    options = {"algorithm": "threefry" if is_threefry else "philox"}
    uncast = functools.partial(compute, casts=False)
    try:
        wide = by_pytorch(uncast, **options)
    except ValueError:
        assert is_threefry  # It has no float64.
        wide, options = by_pytorch(uncast), {}
    if overflows(wide.to(compute().dtype)):
        model = recorded(compute)
        with refused(model, "cast of 'w' to float8.*keep it in a wider dtype"):
            st.materialize(model, 0, **options)
        compute = uncast
    expected = by_pytorch(compute, **options)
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


@pytest.mark.parametrize("columns", [64, 60])
def test_a_shard_of_a_sum_with_alpha_has_the_bits_of_pytorchs_whole(columns):
    """PyTorch's vector code and its scalar code, which ends each run, may round differently."""
    index = slice(1, 4), slice(7, None, 3)
    model = recorded(
        lambda: torch.randn(5, columns).add_(torch.linspace(1, 2, columns), alpha=0.3), index
    )
    whole = drawn("w", si.Normal(), (5, columns)).add_(torch.linspace(1, 2, columns), alpha=0.3)
    assert_same_numbers(st.materialize(model, 0).w, whole[index])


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

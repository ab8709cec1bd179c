"""Every route to a weight gives the CPU's bits on the device."""

import random

import pytest
import torch
import torch._lazy.ts_backend
from torch import nn

import shardinit as si
import shardinit.torch as st
from accelerator import CPU, FIRST, TYPE, assert_same_values
from bitwise import assert_same_bits
from dtypes import FLOATS
from edits import compare, programs
from edits.programs import Draws, Program, Statement
from shardinit._summary import reading
from torch_models import GPT, Eccentric

VIEWS = {
    "whole": lambda t: t,
    "transposed": lambda t: t.T,
    "stepped": lambda t: t[1::3, 2:-1],
    "one element": lambda t: t[2, 3],
    "empty": lambda t: t[:0],
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("view", VIEWS)
def test_a_single_fill_has_the_cpus_bits(view, dtype):
    def filled(device):
        tensor = torch.zeros(37, 21).to(getattr(torch, dtype)).to(device)
        st.fill_(VIEWS[view](tensor), 3, si.TruncatedNormal(std=0.5))
        return tensor

    assert_same_bits(filled(TYPE), filled(CPU))


def test_a_marked_shard_has_the_cpus_bits():
    def filled(device):
        index = ([slice(0, 6), slice(12, 18)], slice(1, 9, 2))
        shard = st.mark_shard(nn.Parameter(torch.empty(12, 4, device=device)), (24, 9), index)
        return st.xavier_uniform_(shard, key=1, algorithm="threefry")

    assert_same_bits(filled(TYPE), filled(CPU))


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "bool"])
def test_a_summary_reads_the_device_in_pieces_and_has_the_cpus_digest(dtype, monkeypatch):
    def summary_on(device):
        tensor = st.normal_(torch.empty(37, 21), std=9, key=0).to(getattr(torch, dtype)).to(device)
        return st.summary({name: view(tensor) for name, view in VIEWS.items()})

    expected = summary_on(CPU)
    monkeypatch.setattr(reading, "WINDOW_ELEMENTS", 100)
    assert summary_on(TYPE) == expected


def test_a_bad_fill_writes_nothing():
    tensor = torch.zeros(4, device=TYPE)
    with pytest.raises(ValueError, match="overlaps itself"):
        st.normal_(tensor.expand(2, 4), key=0)
    with pytest.raises(ValueError, match="Bits needs dtype uint32"):
        st.fill_(tensor, 0, si.Bits())
    assert not tensor.cpu().any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("build", [Eccentric, GPT])
def test_a_cast_model_has_the_cpus_bits(build, dtype):
    def rescale(module):
        for weight in module.parameters(recurse=False):
            if weight.itemsize > 1:
                weight.div_(3).add_(0.1).mul_(0.7)

    def made(device):
        model = st.deferred(build).to(getattr(torch, dtype))
        return st.materialize(model, 1, device=device, init_fn=rescale)

    assert_same_values(made(TYPE), made(CPU))


def moving(seed, device):
    """A random program of edits, which moves its model somewhere along the way."""

    def move(model, draws):
        programs.give_own_memory(model)  # A move parts what shares memory, unless it is none.
        model.to(device)

    program, rng = Program(seed), random.Random(-seed)
    steps = program.steps[rng.choice(programs.ROUTES[:-1])]
    steps.insert(rng.randint(0, len(steps)), Statement("move", move))
    return compare.recorded(program, Draws(1), 0)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_a_move_among_random_edits_changes_no_value(first):
    for seed in range(first, first + 50):
        moved, stayed = moving(seed, TYPE), moving(seed, CPU)
        assert moved.said == stayed.said, f"program {seed}"
        for name, weight in (moved.weights or {}).items():
            if not name.startswith(programs.LOADED):  # A load after the move puts it on the CPU.
                assert weight.device == FIRST, f"{name} of program {seed}"
            assert torch.equal(weight.cpu(), stayed.weights[name]), f"{name} of program {seed}"


@pytest.mark.parametrize("build", [Eccentric, GPT])
def test_a_device_without_strides_gets_the_cpus_bits(build, lazy_device):
    on_device, on_cpu = (
        st.materialize(st.deferred(build), 1, device=d) for d in (lazy_device, CPU)
    )
    assert_same_values(on_device, on_cpu)


@pytest.fixture(scope="module")
def lazy_device():
    """Like XLA's, it has no addresses, and runs nothing until a value is read."""
    torch._lazy.ts_backend.init()
    return "lazy"

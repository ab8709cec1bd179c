"""Every route to a weight gives the CPU's bits on the device."""

import random

import pytest
import torch
from torch import nn

import shardinit as si
import shardinit.torch as st
import torch_golden
import transformer
from accelerator import CPU, FIRST, TYPE, assert_same_values, devices_of
from bitwise import assert_same_bits
from dtypes import FLOATS
from edits import compare, programs
from edits.programs import Draws, Program, Statement
from torch_models import GPT, Eccentric
from zoo import catalog, verdict
from zoo.seeding import seeded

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


def test_a_bad_fill_writes_nothing():
    tensor = torch.zeros(4, device=TYPE)
    with pytest.raises(ValueError, match="overlaps itself"):
        st.normal_(tensor.expand(2, 4), key=0)
    with pytest.raises(ValueError, match="Bits needs dtype uint32"):
        st.fill_(tensor, 0, si.Bits())
    assert not tensor.cpu().any()


@pytest.mark.parametrize("case", torch_golden.CASES)
def test_a_frozen_model_has_the_cpus_bits(case):
    build, options = torch_golden.CASES[case]
    make = st.deferred if case.startswith("recorded/") else transformer.on_meta
    on_device, on_cpu = (st.materialize(make(build), 1, device=d, **options) for d in (TYPE, CPU))
    assert set(devices_of(on_device).values()) == {FIRST}
    assert_same_values(on_device, on_cpu)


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
            assert weight.device == FIRST, f"{name} of program {seed}"
            assert torch.equal(weight.cpu(), stayed.weights[name]), f"{name} of program {seed}"


MODELS = [
    "torch.nn:Transformer",
    "torch.nn:LSTM",
    "torch.nn:utils.spectral_norm",
    "peft:lora",
    "peft:vera",
    "torchvision:mobilenet_v3_small",
    "timm:test_nfnet",
    "timm:eva02_tiny_patch14_224",
    "diffusers:ControlNetModel",
    "transformers:modernbert",
    "transformers:mamba",
    "transformers:mixtral",
    "transformers:swin",
    "transformers:t5",
    "transformers:vit_mae",
]


@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_lands_on_the_device_with_the_cpus_bits(name):
    library, kind = name.split(":")
    (build, _), _ = verdict.fitting(catalog.models_of(library)[kind])

    def made(record, **options):
        with seeded(0):
            return st.materialize(record(), 7, **options)

    def in_a_context():
        with torch.device(TYPE):
            return build()

    expected = made(lambda: st.deferred(build))
    by_argument = made(lambda: st.deferred(build), device=TYPE)
    assert set(devices_of(by_argument).values()) == {FIRST}
    assert_same_values(by_argument, expected)
    for record in (lambda: st.deferred(in_a_context), lambda: st.deferred(build).to(TYPE)):
        model = made(record)
        assert {each.device for each in model.parameters()} == {FIRST}
        assert_same_values(model, expected)

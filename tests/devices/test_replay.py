"""What replay does on one of NVIDIA's GPUs: few launches, little from the host, the CPU's bits."""

import functools

import pytest
import torch
from torch import nn

import shardinit.torch as st
from accelerator import CPU, IS_REAL, TYPE, assert_same_values
from replay_steps import assert_same_numbers, overflows, recorded, some_chain
from torch_models import refused

SHAPE = (1024, 1536)  # three of the CPU's pieces

ONE_LAUNCH = {
    "linear, bfloat16": lambda: nn.Linear(*SHAPE, bias=False).weight.detach().bfloat16(),
    "linear, float8": lambda: nn.Linear(*SHAPE).weight.detach().to(torch.float8_e4m3fn),
    "truncated, bfloat16": lambda: nn.init.trunc_normal_(torch.empty(SHAPE), std=0.02).bfloat16(),
    "scaled in bfloat16": lambda: torch.empty(SHAPE, dtype=torch.bfloat16).normal_().mul_(0.02),
    "quotient": lambda: torch.randn(SHAPE) / 39.2,
    "product, bfloat16": lambda: (torch.randn(SHAPE) * 0.02).bfloat16(),
    "every step": lambda: (torch.randn(SHAPE) * 0.3 / 7 + 1).clamp(0.95, 1.05).half(),
}

NOTHING_LARGE_FROM_THE_HOST = {
    "a cast constant": lambda: torch.full(SHAPE, 0.1).bfloat16(),
    "two draws": lambda: torch.randn(SHAPE) * torch.rand(SHAPE) / 3,
    "a slice of rows": lambda: (x := torch.randn(SHAPE), x[:8:7].zero_())[0],
    "a mask": lambda: torch.randn(SHAPE).masked_fill_(torch.rand(SHAPE) < 0.5, 0),
    "a small whole factor": lambda: torch.randn(SHAPE) * torch.linspace(1, 2, SHAPE[1]),
    "a cast of a sum": lambda: (torch.randn(SHAPE) + torch.randn(SHAPE)).bfloat16(),
}


@pytest.fixture
def traffic(gpu):
    """The operators that the stand-in ran, and its copies from the host. A GPU does not tell."""
    if IS_REAL:
        return {}, []
    import remote_device

    remote_device.calls.clear()
    remote_device.uploads.clear()
    return remote_device.calls, remote_device.uploads


def made(compute, device):
    return st.materialize(recorded(compute), 0, device=device)


@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_a_draw_and_its_constant_steps_are_one_launch(name, gpu, traffic):
    model = made(ONE_LAUNCH[name], TYPE)
    calls, uploads = traffic
    assert gpu.on_device == 1 and not uploads
    # The spot check gathers three windows, and reads them back at once.
    assert set(calls) <= {"copy_"} and calls.get("copy_", 0) <= 3 + 1
    assert_same_values(model, made(ONE_LAUNCH[name], CPU))


@pytest.mark.parametrize("name", NOTHING_LARGE_FROM_THE_HOST)
def test_other_exact_steps_run_on_the_device(name, gpu, traffic):
    model = made(NOTHING_LARGE_FROM_THE_HOST[name], TYPE)
    _, uploads = traffic
    assert gpu.on_device <= 2 and sum(uploads) <= 4 * SHAPE[1]
    assert_same_values(model, made(NOTHING_LARGE_FROM_THE_HOST[name], CPU))


def test_listed_rows_are_computed_on_the_cpu_and_have_its_bits(gpu):
    def compute():
        return torch.randn(SHAPE).index_fill_(0, torch.tensor([0, 7]), 0)

    model = made(compute, TYPE)
    assert model.w.device.type == TYPE and not gpu.on_device
    assert_same_values(model, made(compute, CPU))


@pytest.mark.parametrize("first", range(0, 300, 100))
def test_a_shard_of_a_random_chain_has_the_cpus_bits(first, gpu):
    for seed in range(first, first + 100):
        compute, index = some_chain(seed)
        uncast = functools.partial(compute, casts=False)
        if overflows(made(uncast, CPU).w.to(compute().dtype)):
            model = recorded(compute)
            with refused(model, "cast of 'w' to float8.*keep it in a wider dtype"):
                st.materialize(model, 0, device=TYPE)
            compute = uncast
        shards = (st.materialize(recorded(compute, index), 0, device=d).w for d in (TYPE, CPU))
        assert_same_numbers(*(each.cpu() for each in shards))

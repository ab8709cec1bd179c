"""Weights whose steps run on fixed blocks. As a program, it prints a rank's memory for each."""

import ctypes
import json
import math

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardinit.torch as st
from fake_ranks import fake_mesh
from processes import peak_growth
from torch_models import Holder


def truncated_by_hand(x):
    return x.clamp_(-0.95, 0.95).erfinv_().mul_(math.sqrt(2) * 0.02).clip_(-0.04, 0.04)


def weight_norm(x):
    return torch._weight_norm(x, torch.norm_except_dim(x, 2, 0) * 0.5, 0)


def int4_in_groups(x):
    groups = x.view(len(x), -1, 4)
    scales = (groups.amax(-1, keepdim=True) - groups.amin(-1, keepdim=True)) / 15
    return (groups * scales.reciprocal()).round().clamp(-8, 7).view(x.shape)


STEPS = {
    "truncated by hand": truncated_by_hand,
    "sigmoid": lambda x: x.sigmoid(),
    "power of a transpose": lambda x: x.T.abs().pow(0.3).T,
    "alpha": lambda x: x.add(torch.linspace(1, 2, x.shape[1]), alpha=0.3),
    "some columns": lambda x: (x[:, 1::3].sigmoid_(), x)[1],
    "rows of norm 1": lambda x: nn.functional.normalize(x, dim=1),
    "standardized rows": lambda x: (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True),
    "softmax": lambda x: x.softmax(1),
    "running sums in place": lambda x: x.cumsum_(1),
    "weight_norm": weight_norm,
    "int4 in groups": int4_in_groups,
}
"""Each is a function of a normal draw."""

SAMPLERS = {
    "bernoulli_": lambda x: x.bernoulli_(0.3),
    "bernoulli": lambda x: torch.bernoulli(x.sigmoid()),
    "randint": lambda x: torch.randint(-5, 1000, x.shape).float(),
    "exponential_": lambda x: x.exponential_(2),
}


def memory_of_a_rank_of_64(build):
    """The growth of resident memory, and the bytes of the shards. `build` takes a shape."""
    with fake_mesh(5, 64) as mesh:
        st.materialize(fully_shard(st.deferred(build, (64, 64)), mesh=mesh), 0)  # for the imports
        model = fully_shard(st.deferred(build, (2**16, 2**12)), mesh=mesh)
        ctypes.CDLL(None).malloc_trim(0)  # Or it would reuse what an earlier weight has freed.
        peak = peak_growth(lambda: st.materialize(model, 0))
        return peak, sum(weight.to_local().nbytes for weight in model.parameters())


if __name__ == "__main__":
    torch.set_num_threads(16)
    builds = {
        name: lambda shape, step=step: Holder(w=step(torch.randn(shape)))
        for name, step in (STEPS | SAMPLERS).items()
    }
    print(json.dumps({name: memory_of_a_rank_of_64(build) for name, build in builds.items()}))

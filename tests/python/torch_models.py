"""Small models whose constructors initialize them in ways that a guess would miss."""

import contextlib
import copy
import math

import pytest
import torch
from torch import nn

import shardinit as si
import shardinit.torch as st
import transformer
from bitwise import as_numpy, assert_same_bits
from torch_oracle import tensors


class Holder(nn.Module):
    """Keeps what it is given: tensors of floats as parameters, and the rest as it is."""

    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            is_weight = type(member) is torch.Tensor and member.is_floating_point()
            is_weight = is_weight and not isinstance(member, nn.Buffer)
            setattr(self, name, nn.Parameter(member) if is_weight else member)


class GPT(transformer.Transformer):
    """Ends its constructor as nanoGPT does."""

    def __init__(self, layers=2, vocabulary=512, width=32):
        super().__init__(layers, vocabulary, width)
        self.embed.weight = self.head.weight
        self.apply(self.initialize)
        for name, weight in self.named_parameters():
            if name.endswith(("wo.weight", "down.weight")):
                nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers))

    def initialize(self, module):
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.02)


class Eccentric(transformer.Transformer):
    """Has a tensor for each way of replay."""

    def __init__(self):
        super().__init__()
        first, second = self.layers.values()
        first.up.weight = nn.Parameter(torch.cat([torch.randn(n, 32) * 0.1 for n in (70, 29, 29)]))
        nn.init.orthogonal_(first.wq.weight)
        nn.init.eye_(first.wk.weight)
        first.wv.weight.data.copy_(first.wo.weight.T)
        second.down = copy.deepcopy(first.down)
        second.up.weight.data.view(4, 2, 16, 32)[:, 1].zero_()
        second.norm.weight = nn.Parameter(torch.linspace(1, 6, 32).log() + 1)
        self.register_buffer("frequencies", 1e4 ** -(torch.arange(8) / 8), persistent=False)
        self.mask = torch.ones(5, 5).tril().bool()


def drawn(name, dist, shape, *repeats, dtype=None):
    """What key 0 gives a tensor of this name."""
    key = si.key(0).fold_in(name)
    for repeat in repeats:
        key = key.fold_in(repeat)
    return torch.from_numpy(si.generate(key, dist, shape, dtype))


def made(build, key=0, **options):
    return st.materialize(st.deferred(build), key, **options)


def _state_of(model):
    """Which object each name holds, and its bytes if it has any."""
    state = {}
    for name, tensor in tensors(model).items():
        local = getattr(tensor, "_local_tensor", tensor).detach()
        values = None if local.is_meta else as_numpy(local.cpu().contiguous()).tobytes()
        state[name] = id(tensor), type(tensor), tensor.shape, tensor.dtype, values
    return state


@contextlib.contextmanager
def refused(model, pattern, kind=ValueError):
    """The block must raise this error, and leave the model as it was."""
    before = _state_of(model)
    with pytest.raises(kind, match=pattern) as caught:
        yield caught
    assert _state_of(model) == before


def assert_same_model(actual, expected):
    actual, expected = tensors(actual), tensors(expected)
    assert actual.keys() == expected.keys()
    for name, tensor in actual.items():
        assert_same_bits(tensor.contiguous(), expected[name].contiguous())

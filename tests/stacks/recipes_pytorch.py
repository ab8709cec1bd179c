"""Checks of the recipes for PyTorch itself and torchao."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import LlamaForCausalLM

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from recipe_checks import (
    KEY,
    LLAMA,
    SIZES,
    TOKENS,
    as_one_process_and_trains,
    as_the_plain_llama,
    assert_same_weights,
    gathered,
    key_of,
    line,
    trains,
)


class GPT(nn.Module):
    """As in nanochat, the constructor gives only shapes, and the trainer calls `init_weights`."""

    def __init__(self, config):
        super().__init__()
        width = config.hidden_size
        self.embed = nn.Embedding(config.vocab_size, width)
        self.up = nn.ModuleList(nn.Linear(width, 4 * width, bias=False) for _ in range(4))
        self.down = nn.ModuleList(nn.Linear(4 * width, width, bias=False) for _ in range(4))
        self.gains = nn.Parameter(torch.empty(4))
        self.head = nn.Linear(width, config.vocab_size, bias=False)
        self.register_buffer("positions", self.cosines(), persistent=False)

    def cosines(self):
        device, width = self.embed.weight.device, self.embed.embedding_dim
        frequencies = 1e4 ** -(torch.arange(width, device=device) / width)
        return torch.outer(torch.arange(16.0, device=device), frequencies).cos()

    @torch.no_grad()
    def init_weights(self):
        nn.init.normal_(self.embed.weight, std=0.8)
        nn.init.normal_(self.head.weight, std=0.001)
        for up, down in zip(self.up, self.down, strict=True):
            nn.init.uniform_(up.weight, -0.3, 0.3)
            nn.init.zeros_(down.weight)
        self.gains.fill_(1)
        self.positions = self.cosines()

    def forward(self, tokens):
        hidden = self.embed(tokens) + self.positions
        for gain, up, down in zip(self.gains, self.up, self.down, strict=True):
            hidden = gain * hidden + down(up(hidden).relu().square())
        return nn.functional.cross_entropy(self.head(hidden)[:, :-1].mT, tokens[:, 1:])


def meta_build(run, folder):
    model = run(GPT=GPT, config=LLAMA, device=torch.device("cpu"), mesh=line())
    assert all(isinstance(weight, DTensor) for weight in model.parameters())
    expected = {"gains": torch.ones(4)}
    for name, std in (("embed.weight", 0.8), ("head.weight", 0.001)):
        expected[name] = st.normal_(torch.empty(101, 32), std=std, key=key_of(name))
    for layer in range(4):
        name = f"up.{layer}.weight"
        expected[name] = st.uniform_(torch.empty(128, 32), -0.3, 0.3, key=key_of(name))
        expected[f"down.{layer}.weight"] = torch.zeros(32, 128)
    weights = gathered(model)
    assert_same_weights(weights, expected)
    assert_same_bits(model.positions, GPT(LLAMA).positions)
    trains(model, lambda model: model(TOKENS))
    return weights


def resuming(run, folder):
    names = {"dcp": dcp, "get_state_dict": get_state_dict, "set_state_dict": set_state_dict}
    names |= {"config": LLAMA, "mesh": line(), "checkpoint": folder / "checkpoint"}
    model, optimizer = run("model", "optimizer", **names)
    weights = as_one_process_and_trains(model, optimizer=optimizer)
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(saved, checkpoint_id=names["checkpoint"])

    resumed, its_optimizer = run("model", "optimizer", **names)
    assert trains(resumed, optimizer=its_optimizer) == trains(model, optimizer=optimizer)
    assert_same_weights(gathered(resumed), gathered(model))
    return weights


def averaged(run, folder):
    names = {"AveragedModel": AveragedModel, "get_ema_multi_avg_fn": get_ema_multi_avg_fn}
    model, average = run("model", "average", config=LLAMA, mesh=line(), **names)
    as_the_plain_llama(gathered(average.module))
    average.update_parameters(model)
    weights = as_one_process_and_trains(model)
    average.update_parameters(model)
    trained = gathered(model)
    for name, weight in gathered(average.module).items():
        assert not torch.equal(weight, trained[name])
        torch.testing.assert_close(weight, weights[name].lerp(trained[name], 0.001))
    return weights


def stage(run, folder):
    rules = {
        "model.layers.0.mlp.*": si.Normal(std=0.5),
        "model.layers.3.self_attn.o_proj.weight": si.Constant(0),
        "model.norm.weight": si.Constant(2),
        "model.embed_tokens.weight": si.Normal(std=1),
    }
    names = {"config": LLAMA, "stage": dist.get_rank(), "stages": dist.get_world_size()}
    model = run(rules=rules, **names)
    assert sum(layer is not None for layer in model.model.layers) == 4 // dist.get_world_size()
    weights = gathered(model)
    whole = gathered(st.materialize(st.deferred(LlamaForCausalLM, LLAMA), KEY, rules))
    assert_same_weights(weights, {name: whole[name] for name in weights})
    as_the_plain_llama(gathered(run(rules=None, **names)))
    with pytest.raises(ValueError, match=r"model\.layers\.3\.mpl"):
        run(rules=rules | {"model.layers.3.mpl.*": si.Constant(0)}, **names)
    return weights


def fsdp1(run, folder):
    names = {"FullyShardedDataParallel": FullyShardedDataParallel}
    names |= {"ModuleWrapPolicy": ModuleWrapPolicy}
    names["LlamaDecoderLayer"] = transformers.models.llama.modeling_llama.LlamaDecoderLayer
    model = run(config=LLAMA, device=torch.device("cpu"), **names)
    weights = as_the_plain_llama({name: each.clone() for name, each in model.state_dict().items()})
    trains(model)
    return weights


def float8(run, folder):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    names = {"Float8LinearConfig": Float8LinearConfig, "options": {"emulate": True}}
    names["convert_to_float8_training"] = convert_to_float8_training
    config = transformers.LlamaConfig(**SIZES | {"vocab_size": 128}, num_hidden_layers=2)
    model = run(config=config, mesh=line(), **names)
    assert type(model.lm_head.weight.to_local()).__name__ == "WeightWithDynamicFloat8CastTensor"
    return as_one_process_and_trains(model, config, tolerance=0.01)


def quantization_aware(run, folder):
    from torchao.quantization import qat, quantize_

    int8 = qat.IntxFakeQuantizeConfig(torch.int8, group_size=16)
    qat_config = qat.QATConfig(weight_config=int8, step="prepare")
    model = run(config=LLAMA, mesh=line(), quantize_=quantize_, qat_config=qat_config)
    assert isinstance(model.model.layers[0].mlp.up_proj, qat.FakeQuantizedLinear)
    return as_one_process_and_trains(model, tolerance=0.01)

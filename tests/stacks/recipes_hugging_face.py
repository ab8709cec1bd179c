"""Checks of the recipes for transformers, accelerate and PEFT."""

import copy
import re
from collections import OrderedDict

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import AutoModel, AutoModelForSequenceClassification, LlamaForCausalLM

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
    saved,
    trains,
)


def take_the_cpu_for_a_gpu():
    """accelerate chooses FSDP only for accelerators."""
    from accelerate import DistributedType, PartialState

    original = PartialState.__init__

    def initialize(state, cpu=False, **options):
        original(state, cpu=True, **options)
        if state.distributed_type != DistributedType.FSDP:  # All states share this attribute.
            state.distributed_type = DistributedType.MULTI_GPU

    PartialState.__init__ = initialize


def trainer(run, folder):
    take_the_cpu_for_a_gpu()
    arguments = transformers.TrainingArguments(
        folder, fsdp=True, fsdp_config={"version": 2}, max_steps=2, save_steps=1,
        learning_rate=1e-2, use_cpu=True, report_to=[],
    )  # fmt: skip
    dataset = [{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 32
    names = {"Trainer": transformers.Trainer, "arguments": arguments, "dataset": dataset}
    model, fresh = run("model", "trainer", config=LLAMA, **names)
    assert all(isinstance(each, DTensor) for each in model.parameters())
    weights = as_the_plain_llama(gathered(model))
    fresh.train()
    trained = gathered(model)
    assert not any(torch.equal(trained[name], weights[name]) for name in weights)

    model, resumed = run("model", "trainer", config=LLAMA, **names)
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-1"))
    assert_same_weights(gathered(model), trained)
    return weights


def accelerate(run, folder):
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    take_the_cpu_for_a_gpu()
    names = {
        "Accelerator": Accelerator,
        "fsdp_options": {"auto_wrap_policy": "transformer_based_wrap"},
    }
    names["FullyShardedDataParallelPlugin"] = FullyShardedDataParallelPlugin
    model, optimizer = run("model", "optimizer", config=LLAMA, **names)
    assert all(isinstance(each, DTensor) for each in model.parameters())
    return as_one_process_and_trains(model, optimizer=optimizer)


def tensor_and_expert_parallelism(run, folder):
    from transformers.distributed import DistributedConfig
    from transformers.initialization import no_tie_weights

    torch._C._get_accelerator = lambda: torch.device("cpu")  # It names CUDA, even without a GPU.
    split = min(dist.get_world_size(), 2)
    rest = dist.get_world_size() // split
    common = SIZES | {"vocab_size": 128, "num_hidden_layers": 2, "num_key_value_heads": 2}
    experts = transformers.MixtralConfig(**common, num_local_experts=4)
    cases = {
        "tied": (transformers.LlamaConfig(**common, tie_word_embeddings=True), 1),
        "split experts": (experts, 1),
        "whole experts": (experts, split),
    }
    weights = {}
    for case, (config, ep_size) in cases.items():
        sizes = {"tp_size": split, "fsdp_size": rest, "ep_size": ep_size}
        names = {"DistributedConfig": DistributedConfig, "no_tie_weights": no_tie_weights}
        model = run(config=copy.deepcopy(config), sizes=sizes, **names)
        assert split == 1 or all(isinstance(each, DTensor) for each in model.parameters())
        for name, weight in as_one_process_and_trains(model, config).items():
            weights[f"{case}: {name}"] = weight
    return weights


def vocabulary(run, folder):
    model = run(config=copy.deepcopy(LLAMA), mesh=line())
    weights = gathered(model)
    table = weights["lm_head.weight"]
    assert model.lm_head.weight is model.model.embed_tokens.weight and len(table) == 128
    as_the_plain_llama({name: each[:101] for name, each in weights.items()})
    assert abs(table[101:].std() / 0.02 - 1) < 0.1
    with pytest.raises(RuntimeError, match="mean_resizing=False"):
        st.deferred(LlamaForCausalLM, copy.deepcopy(LLAMA)).resize_token_embeddings(128)
    trains(model)
    return weights


def new_head(run, folder):
    config = transformers.BertConfig(**SIZES, num_hidden_layers=2)
    loaded, checkpoint = saved(lambda: transformers.BertModel(config), folder)
    names = {"AutoModel": AutoModel, "OrderedDict": OrderedDict, "nn": nn}
    model = run(checkpoint=checkpoint, mesh=line(), **names)
    weights = gathered(model)
    for name, weight in loaded.items():
        assert_same_bits(weights[f"backbone.{name}"], weight)
    head = st.kaiming_uniform_(torch.empty(3, 32), a=5**0.5, key=key_of("head.weight"))
    assert_same_bits(weights["head.weight"], head)
    model.backbone.register_forward_hook(lambda module, inputs, output: output.pooler_output)
    trains(model.eval(), lambda model: model(TOKENS).square().mean())
    return weights


def assert_adapts(weights, loaded):
    for name, weight in weights.items():
        if "lora_A" in name:
            assert 0.16 < weight.abs().max() <= 32**-0.5
        elif "lora_B" in name:
            assert not weight.any()
        else:
            assert_same_bits(weight, loaded[re.sub(r"base_model.model.|base_layer.", "", name)])


def lora(run, folder):
    from peft import LoraConfig, get_peft_model

    loaded, checkpoint = saved(lambda: LlamaForCausalLM(LLAMA), folder)
    names = {"LoraConfig": LoraConfig, "get_peft_model": get_peft_model}
    model = run(checkpoint=checkpoint, mesh=line(), **names)
    weights = gathered(model)
    for name in weights:
        assert model.get_parameter(name).requires_grad == ("lora" in name)
    assert_adapts(weights, loaded)
    trains(model)
    return weights


def lora_with_a_new_head(run, folder):
    from peft import LoraConfig, get_peft_model

    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=2, pad_token_id=100)
    loaded, checkpoint = saved(lambda: LlamaForCausalLM(config), folder)
    names = {"LoraConfig": LoraConfig, "get_peft_model": get_peft_model}
    names["AutoModelForSequenceClassification"] = AutoModelForSequenceClassification
    model = run(checkpoint=checkpoint, mesh=line(), **names)
    weights = gathered(model)
    heads = {name: weight for name, weight in weights.items() if ".score." in name}
    original, trained = heads.values()  # PEFT trains a copy of the head.
    assert_same_bits(trained, original)
    assert trained.shape == (3, 32) and abs(trained.std() / 0.02 - 1) < 0.25
    for name in weights:
        is_trained = "lora" in name or "modules_to_save" in name
        assert model.get_parameter(name).requires_grad == is_trained
    assert_adapts({name: weights[name] for name in weights if name not in heads}, loaded)
    trains(model, lambda model: model(input_ids=TOKENS, labels=torch.tensor([0, 2])).loss)

    other = gathered(run(checkpoint=checkpoint, mesh=line(), key=KEY + 1, **names))
    assert not any(torch.equal(other[name], head) for name, head in heads.items())
    return weights

"""One rank of one recipe: recipe_rank.py RANK WORLD_SIZE PORT TITLE FOLDER.

A recipe here prepares the names that the manual's code uses, runs it, checks what is particular to
it, and returns this rank's weights, gathered.
"""

import copy
import operator
import os
import re
import sys
import warnings
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import AutoModel, AutoModelForCausalLM, LlamaForCausalLM

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from processes import ROOT

KEY = 11
SIZES = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
LLAMA = transformers.LlamaConfig(**SIZES, num_hidden_layers=4, tie_word_embeddings=True)
TOKENS = torch.arange(32).view(2, 16)


def code_by_title():
    page = (ROOT / "docs/recipes.md").read_text()
    return dict(re.findall(r"^## ([^\n]*)\n.*?```python\n(.*?)```", page, re.MULTILINE | re.DOTALL))


def gathered(model):
    return {
        name: (each.full_tensor() if isinstance(each, DTensor) else each).detach().clone()
        for name, each in model.named_parameters(remove_duplicate=False)
    }


def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def saved(build, folder):
    torch.manual_seed(0)
    model = build()
    model.save_pretrained(folder / str(dist.get_rank()), is_main_process=True)
    return gathered(model), folder / "0"


def as_the_plain_llama(weights):
    expected = gathered(st.materialize(st.deferred(LlamaForCausalLM, LLAMA), KEY))
    for name, weight in weights.items():
        assert_same_bits(weight, expected[name])
    return weights


def language_loss(model):
    return model(input_ids=TOKENS, labels=TOKENS).loss


def trains(model, loss_of=language_loss, optimizer=None):
    """Takes a step, which must lower the loss. Returns the loss before it."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), foreach=False)
    before = loss_of(model)
    before.backward()
    optimizer.step()
    optimizer.zero_grad()
    after = loss_of(model)
    after.backward()  # FSDP2 shards the outermost module again only now.
    optimizer.zero_grad()
    assert after < before, (before, after)
    return before.item()


def as_one_process_and_trains(model, config=LLAMA, tolerance=1e-5, **options):
    plain = st.materialize(st.deferred(AutoModelForCausalLM.from_config, config), KEY)
    weights, expected = gathered(model), gathered(plain)
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        assert_same_bits(weight, expected[name])
    assert abs(trains(model, **options) - language_loss(plain).item()) < tolerance
    return weights


def new_head(run, folder):
    config = transformers.BertConfig(**SIZES, num_hidden_layers=2)
    loaded, checkpoint = saved(lambda: transformers.BertModel(config), folder)
    dist.barrier()
    names = {"AutoModel": AutoModel, "OrderedDict": OrderedDict, "nn": nn}
    model = run(checkpoint=checkpoint, mesh=line(), **names)
    weights = gathered(model)
    for name, weight in loaded.items():
        assert_same_bits(weights[f"backbone.{name}"], weight)
    assert 0.1 < weights["head.weight"].abs().max() < 32**-0.5
    model.backbone.register_forward_hook(lambda module, inputs, output: output.pooler_output)
    trains(model.eval(), lambda model: model(TOKENS).square().mean())
    return weights


def lora(run, folder):
    from peft import LoraConfig, get_peft_model

    loaded, checkpoint = saved(lambda: LlamaForCausalLM(LLAMA), folder)
    dist.barrier()
    names = {"LoraConfig": LoraConfig, "get_peft_model": get_peft_model}
    model = run(checkpoint=checkpoint, mesh=line(), **names)
    weights = gathered(model)
    for name, weight in weights.items():
        assert model.get_parameter(name).requires_grad == ("lora" in name)
        if "lora_A" in name:
            assert 0.16 < weight.abs().max() <= 32**-0.5
        elif "lora_B" in name:
            assert not weight.any()
        else:
            assert_same_bits(weight, loaded[re.sub(r"base_model.model.|base_layer.", "", name)])
    trains(model)
    return weights


def torchtitan(run, folder):
    from torchtitan.config import TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.distributed import parallelism_context
    from torchtitan.models.llama3 import build_model_config

    parallelism_context.device_type = "cpu"  # It takes a machine without a GPU for one with.
    size = dist.get_world_size()
    split = min(size, 2)
    parallelism = ParallelismConfig(
        tensor_parallel_degree=split, data_parallel_shard_degree=size // split
    )
    context = parallelism_context.ParallelismContext(
        dp_replicate=1, dp_shard=size // split, cp=1, tp=split, pp=1, ep=1, world_size=size,
        enable_sequence_parallel=parallelism.enable_sequence_parallel,
    )  # fmt: skip
    context.build_mesh()
    config = build_model_config("debugmodel", parallelism=parallelism, seq_len=64)
    options = {"training": TrainingConfig(), "parallelism": parallelism, "dump_folder": str(folder)}
    options |= {"activation_remat": None, "local_compile_regions": []}
    model = run(model_config=config, context=context, parallelize_options=options)
    weights = gathered(model)
    assert abs(weights["layers.3.attention.wo.weight"].std() / (0.02 / 8**0.5) - 1) < 0.02
    return weights | {name: torch.view_as_real(each) for name, each in model.named_buffers()}


def megatron(run, folder):
    import megatron_models as models
    from megatron_sweep import Checkpoint, Layout, pieces_of

    parallel_state = models.parallel_state
    split = min(dist.get_world_size(), 2)
    layout = Layout(tensor=split, pipeline=split, expert=split)
    parallel_state.initialize_model_parallel(**layout.sizes)
    sizes = models.SIZES | models.EXPERTS | {"moe_layer_freq": [0, 1, 0, 1]}
    config = models.TransformerConfig(**sizes, **layout.settings(on_cpu=True))
    model = run(
        GPTModel=models.GPTModel,
        config=config,
        layer_spec=models.specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False),
        model_options=models.stage_options(None) | {"share_embeddings_and_output_weights": True},
    )
    checkpoint, every_ranks = Checkpoint(), [None] * dist.get_world_size()
    dist.all_gather_object(every_ranks, pieces_of(model))
    for pieces in every_ranks:
        checkpoint.add(pieces)
    assert abs(checkpoint.tensors["embedding.word_embeddings.weight"].std() / 0.02 - 1) < 0.05

    # The same model, now real. A single fill knows a shard by its attributes alone.
    weight = model.decoder.layers[0].mlp.linear_fc1.weight
    whole = torch.from_numpy(si.generate(1, si.Uniform(), (96, 32))).view(2, split, -1, 32)
    own = whole[:, parallel_state.get_tensor_model_parallel_rank()].flatten(0, 1)
    assert_same_bits(st.uniform_(weight, key=1).detach(), own)
    with warnings.catch_warnings(record=True, action="always") as caught:
        st.normal_(weight.data, key=1)
    assert ["may be the .data" in str(each.message) for each in caught] == [True] * (split - 1)
    return checkpoint.tensors


def zero3(run, folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # It would compile its own collectives for minutes.
    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    model = run(deepspeed=deepspeed, zero_config=config, config=LLAMA)
    assert all(each.numel() == 0 for each in model.parameters())
    with warnings.catch_warnings(record=True, action="always") as caught:
        st.normal_(model.lm_head.weight.data, key=1)
    assert "the .data of a ZeRO-3 parameter" in str(caught[0].message)
    # The fill above wrote to an empty tensor, and has changed no weight.
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = as_the_plain_llama(gathered(model))
    optimizer = torch.optim.AdamW(model.parameters())
    config["zero_allow_untested_optimizer"] = True
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    before = language_loss(engine)
    engine.backward(before)
    engine.step()
    assert language_loss(engine) < before
    return weights


def fsdp1(run, folder):
    names = {"FullyShardedDataParallel": FullyShardedDataParallel}
    names |= {"ModuleWrapPolicy": ModuleWrapPolicy}
    names["LlamaDecoderLayer"] = transformers.models.llama.modeling_llama.LlamaDecoderLayer
    model = run(config=LLAMA, device=torch.device("cpu"), **names)
    weights = as_the_plain_llama({name: each.clone() for name, each in model.state_dict().items()})
    trains(model)
    return weights


def fabric(run, folder):
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import ModelParallelStrategy

    size = dist.get_world_size()
    model = run(
        config=LLAMA,
        Fabric=Fabric,
        ModelParallelStrategy=ModelParallelStrategy,
        strategy_options={"data_parallel_size": size, "tensor_parallel_size": 1},
        fabric_options={"accelerator": "cpu", "devices": size},
    )
    return as_one_process_and_trains(model.module)


def stage(run, folder):
    model = run(config=LLAMA, stage=dist.get_rank(), stages=dist.get_world_size())
    assert sum(layer is not None for layer in model.model.layers) == 4 // dist.get_world_size()
    return as_the_plain_llama(gathered(model))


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
    for name, weight in gathered(model).items():
        assert_same_bits(weight, trained[name])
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


def float8(run, folder):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    names = {"Float8LinearConfig": Float8LinearConfig, "options": {"emulate": True}}
    names["convert_to_float8_training"] = convert_to_float8_training
    config = transformers.LlamaConfig(**SIZES | {"vocab_size": 128}, num_hidden_layers=2)
    model = run(config=config, mesh=line(), **names)
    assert type(model.lm_head.weight.to_local()).__name__ == "WeightWithDynamicFloat8CastTensor"
    return as_one_process_and_trains(model, config, tolerance=0.01)


def resuming(run, folder):
    names = {"dcp": dcp, "get_state_dict": get_state_dict, "set_state_dict": set_state_dict}
    names |= {"config": LLAMA, "mesh": line(), "checkpoint": folder / "checkpoint"}
    model, optimizer = run("model", "optimizer", **names)
    weights = as_one_process_and_trains(model, optimizer=optimizer)
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(saved, checkpoint_id=names["checkpoint"])

    resumed, its_optimizer = run("model", "optimizer", **names)
    assert trains(resumed, optimizer=its_optimizer) == trains(model, optimizer=optimizer)
    expected = gathered(model)
    for name, weight in gathered(resumed).items():
        assert_same_bits(weight, expected[name])
    return weights


def vocabulary(run, folder):
    model = run(config=copy.deepcopy(LLAMA), mesh=line())
    weights = gathered(model)
    table = weights["lm_head.weight"]
    assert model.lm_head.weight is model.model.embed_tokens.weight and len(table) == 128
    as_the_plain_llama({name: each[:101] for name, each in weights.items()})
    assert abs(table[101:].std() / 0.02 - 1) < 0.1
    trains(model)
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


def olmo(run, folder):
    from olmo_core.nn.transformer import TransformerConfig
    from olmo_core.optim import AdamWConfig
    from olmo_core.train.train_module import transformer as train

    is_split = dist.get_world_size() > 1
    train_module_config = train.TransformerTrainModuleConfig(
        rank_microbatch_size=32, max_sequence_length=16, optim=AdamWConfig(foreach=False),
        dp_config=train.TransformerDataParallelConfig("fsdp"),
        tp_config=train.TransformerTensorParallelConfig(2) if is_split else None,
    )  # fmt: skip
    config = TransformerConfig.llama_like(d_model=64, vocab_size=128, n_layers=2, n_heads=4)
    module = run("train_module", model_config=config, train_module_config=train_module_config)
    weights = gathered(module.model)
    name = "blocks.1.attention.w_q.weight"
    assert_same_bits(
        weights[name],
        st.trunc_normal_(torch.empty(64, 64), 0, 0.02, -0.06, 0.06, key=si.key(KEY).fold_in(name)),
    )
    trains(module.model, lambda model: model(TOKENS, labels=TOKENS).loss, module.optim)
    return weights


def automodel(run, folder):
    from nemo_automodel.components.distributed.config import FSDP2Config
    from nemo_automodel.components.distributed.mesh import MeshContext, ParallelismSizes
    from nemo_automodel.components.distributed.model_parallelizer import parallelize_model
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    # Automodel wraps this method of FSDP2's, which PyTorch has since dropped.
    FSDPParam.to_accumulated_grad_if_needed = lambda self: None
    names = {"FSDP2Config": FSDP2Config, "ParallelismSizes": ParallelismSizes}
    names |= {"MeshContext": MeshContext, "parallelize_model": parallelize_model}
    config = transformers.LlamaConfig(**SIZES | {"vocab_size": 128}, num_hidden_layers=2)
    model = run(config=config, sizes={"tp_size": min(dist.get_world_size(), 2)}, **names)
    assert dist.get_world_size() == 1 or all(isinstance(p, DTensor) for p in model.parameters())

    def loss_of(model):
        logits = model(input_ids=TOKENS).logits
        logits = logits.full_tensor() if isinstance(logits, DTensor) else logits
        return nn.functional.cross_entropy(logits[:, :-1].float().mT, TOKENS[:, 1:])

    return as_one_process_and_trains(model, config, tolerance=0.01, loss_of=loss_of)


RECIPES = {
    "Hugging Face Trainer": trainer,
    "accelerate": accelerate,
    "transformers' tensor and expert parallelism": tensor_and_expert_parallelism,
    "torchao float8": float8,
    "Resuming, or starting fresh": resuming,
    "Growing a vocabulary": vocabulary,
    "An averaged copy": averaged,
    "OLMo-core": olmo,
    "NeMo Automodel": automodel,
    "A pretrained model with a new head": new_head,
    "PEFT LoRA": lora,
    "torchtitan": torchtitan,
    "Megatron-Core": megatron,
    "DeepSpeed ZeRO-3": zero3,
    "FSDP1": fsdp1,
    "Lightning Fabric": fabric,
    "One pipeline stage of a Hugging Face model": stage,
}


def main(rank, world_size, port, title, folder):
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world_size, LOCAL_SIZE=world_size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    dist.init_process_group("gloo")

    def run(*results, **names):
        """Returns the variables that `results` names, or else `model`."""
        names |= {"st": st, "key": KEY, "fully_shard": fully_shard, "torch": torch}
        names["AutoModelForCausalLM"] = AutoModelForCausalLM
        names |= {"LlamaForCausalLM": LlamaForCausalLM, "__name__": "recipe"}
        with warnings.catch_warnings():
            # Ours are issued at the line that calls us.
            warnings.filterwarnings("error", category=UserWarning, module="recipe")
            exec(code_by_title()[title], names)
        return operator.itemgetter(*results or ["model"])(names)

    torch.save(RECIPES[title](run, Path(folder)), Path(folder, f"{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

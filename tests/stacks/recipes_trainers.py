"""Checks of the recipes for libraries that shard a model in their own way."""

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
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
    language_loss,
    trains,
)


def lightning_trainer(run, folder):
    from pytorch_lightning import LightningModule, Trainer
    from pytorch_lightning.strategies import ModelParallelStrategy

    size = dist.get_world_size()
    names = {"LightningModule": LightningModule, "ModelParallelStrategy": ModelParallelStrategy}
    names["strategy_options"] = {"data_parallel_size": size, "tensor_parallel_size": 1}
    names["trainer_options"] = {
        "accelerator": "cpu", "devices": size, "max_steps": 1, "default_root_dir": folder,
        "logger": False, "enable_checkpointing": False, "enable_progress_bar": False,
    }  # fmt: skip
    names |= {"Trainer": Trainer, "config": LLAMA}
    base, trainer = run("LanguageModel", "trainer", **names)

    class Observed(base):
        def on_train_start(self):
            self.initial = gathered(self.model)

        def validation_step(self, batch):
            self.loss = self.training_step(batch)

    module = Observed()
    batches = DataLoader([{"input_ids": TOKENS, "labels": TOKENS}] * size, batch_size=None)
    trainer.validate(module, batches, verbose=False)
    before = module.loss
    trainer.fit(module, batches)
    assert all(isinstance(weight, DTensor) for weight in module.parameters())
    trained = gathered(module.model)
    trainer.save_checkpoint(folder / "checkpoint")

    # This calls `configure_model` once more, which must leave the trained weights alone.
    trainer.validate(module, batches, verbose=False)
    assert module.loss < before
    assert_same_weights(gathered(module.model), trained)

    resumed = Observed()
    run("trainer", **names).fit(resumed, batches, ckpt_path=folder / "checkpoint")
    assert_same_weights(gathered(resumed.model), trained)
    return as_the_plain_llama(module.initial)


def fabric(run, folder):
    from lightning_fabric import Fabric
    from lightning_fabric.strategies import ModelParallelStrategy

    size = dist.get_world_size()
    model, fabric = run(
        "model",
        "fabric",
        config=LLAMA,
        Fabric=Fabric,
        ModelParallelStrategy=ModelParallelStrategy,
        strategy_options={"data_parallel_size": size, "tensor_parallel_size": 1},
        fabric_options={"accelerator": "cpu", "devices": size},
    )
    with fabric.init_module(empty_init=True):
        empty = st.deferred(LlamaForCausalLM, LLAMA)
    as_one_process_and_trains(fabric.setup(empty).module)
    return as_one_process_and_trains(model.module)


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
        st.trunc_normal_(torch.empty(64, 64), 0, 0.02, -0.06, 0.06, key=key_of(name)),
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

    summary = st.summary(model)
    assert not summary.findings
    digests = {tensor.digest for tensor in summary.values()}
    for key in ("embedding.word_embeddings.weight", "decoder.layers.2.mlp.linear_fc1.weight"):
        assert st.summary({key: checkpoint.tensors[key]})[key].digest in digests, key

    # The same model, now real. A single fill knows a shard by its attributes alone.
    weight = model.decoder.layers[0].mlp.linear_fc1.weight
    whole = torch.from_numpy(si.generate(1, si.Uniform(), (96, 32))).view(2, split, -1, 32)
    own = whole[:, parallel_state.get_tensor_model_parallel_rank()].flatten(0, 1)
    assert_same_bits(st.uniform_(weight, key=1).detach(), own)
    if split > 1:
        with pytest.raises(
            ValueError, match=r"may be the \.data .* fill the parameter .*mark_shard"
        ):
            st.uniform_(weight.data, key=2)
        assert_same_bits(weight.detach(), own)
        first = 24 * parallel_state.get_tensor_model_parallel_rank()
        rows = [slice(start, start + 24) for start in (first, 48 + first)]
        marked = st.mark_shard(weight.data.zero_(), (96, 32), (rows, slice(None)))
        assert_same_bits(st.uniform_(marked, key=1), own)
    else:
        assert_same_bits(st.uniform_(weight.data.zero_(), key=1), own)
    return checkpoint.tensors


def zero3(run, folder):
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # It would compile its own collectives for minutes.
    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    model = run(deepspeed=deepspeed, zero_config=config, config=LLAMA)
    assert all(each.numel() == 0 for each in model.parameters())
    with pytest.raises(ValueError, match="only_missing=False"):
        st.materialize(model, KEY + 1)
    with pytest.raises(ValueError, match="reset_parameters=True"):
        st.materialize(model, KEY + 1, only_missing=False)
    with pytest.raises(ValueError, match=r"\.data of a ZeRO-3 parameter.* the parameter itself"):
        st.normal_(model.lm_head.weight.data, key=1)
    # None of these has changed a weight.
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights = as_the_plain_llama(gathered(model))
    assert st.summary(model) == st.summary(st.materialize(st.deferred(type(model), LLAMA), KEY))
    with pytest.raises(ValueError, match="pass the module"):
        st.summary(model.state_dict())
    st.normal_(model.lm_head.weight, std=0.02, key=1)
    with deepspeed.zero.GatheredParameters([model.lm_head.weight]):
        expected = st.normal_(nn.Parameter(torch.empty(101, 32)), std=0.02, key=1)
        assert_same_bits(model.lm_head.weight.detach(), expected.detach())
    optimizer = torch.optim.AdamW(model.parameters())
    config["zero_allow_untested_optimizer"] = True
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    before = language_loss(engine)
    engine.backward(before)
    engine.step()
    assert language_loss(engine) < before
    return weights

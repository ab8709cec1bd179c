"""A deferred model that is used before `materialize` says so."""

import io
import math
import types

import accelerate
import diffusers
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardinit as si
import shardinit.torch as st
from fake_ranks import fake_mesh
from torch_models import assert_same_model

CURE = r"shardinit\.torch\.materialize\(model, key\)"
INPUT = torch.ones(3, 4)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))


class Unpacking(nn.Sequential):
    def forward(self, batch):
        return super().forward(batch.x)


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"0": ColwiseParallel()})


USES = {
    "a forward pass": lambda model, mesh: model(INPUT),
    "forward itself": lambda model, mesh: model[0].forward(INPUT),
    "a batch in an object": lambda model, mesh: Unpacking(model)(types.SimpleNamespace(x=INPUT)),
    "under FSDP2": lambda model, mesh: fully_shard(model, mesh=mesh)(INPUT),
    "under tensor parallelism": lambda model, mesh: tensor_parallel(model, mesh)(INPUT),
    "DDP": lambda model, mesh: nn.parallel.DistributedDataParallel(model),
    "Adagrad": lambda model, mesh: torch.optim.Adagrad(model.parameters()),
    "Adagrad on shards": lambda m, mesh: torch.optim.Adagrad(
        fully_shard(m, mesh=mesh).parameters()
    ),
    "NumPy": lambda model, mesh: model[0].weight.detach().cpu().numpy(),
    "tolist": lambda model, mesh: model[0].weight.tolist(),
    "apply_": lambda model, mesh: model[0].weight.data.apply_(abs),
    "a formatted number": lambda model, mesh: f"{model[0].weight.std():.3f}",
    "safetensors in a recording": lambda m, mesh: st.deferred(
        lambda: safetensors.torch.save(m.state_dict())
    ),
    "safetensors": lambda model, mesh: safetensors.torch.save(model.state_dict()),
}


@pytest.mark.parametrize("use", USES)
def test_a_use_names_the_cure_which_then_works(use):
    with fake_mesh(0, 1) as mesh:
        model = st.deferred(layers)
        with pytest.raises(RuntimeError, match=CURE) as caught:
            USES[use](model, mesh)
        assert "to_empty" not in str(caught.value)
        expected = st.materialize(st.deferred(layers), 0)
        for got, wanted in zip(
            st.materialize(model, 0).parameters(), expected.parameters(), strict=True
        ):
            assert torch.equal(got.to_local() if hasattr(got, "to_local") else got, wanted)


def test_a_recurrent_layer_names_the_cure():
    with pytest.raises(RuntimeError, match=CURE):
        st.deferred(nn.LSTM, 4, 4)(INPUT)


def test_a_layer_that_takes_real_inputs_on_meta_warns():
    with pytest.warns(si.UninitializedWarning, match=f"run on real inputs.*{CURE}"):
        assert st.deferred(nn.Embedding, 4, 5)(torch.tensor([1])).shape == (1, 5)


@pytest.mark.filterwarnings("error")
def test_shapes_may_be_worked_out_and_an_optimizer_without_state_made():
    model = st.deferred(layers)
    assert model(INPUT.to("meta")).shape == (3, 4)
    optimizer = torch.optim.Adam(model.parameters())
    st.materialize(model, 0)
    assert_same_model(model, st.materialize(st.deferred(layers), 0))
    before = model[0].weight.clone()
    model(INPUT).square().sum().backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, before)


def test_pickling_warns():
    with pytest.warns(si.UninitializedWarning, match=f"being saved.*{CURE}"):
        torch.save(st.deferred(layers).state_dict(), io.BytesIO())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_checkpoint_writers_refuse(tmp_path):
    with pytest.raises(dcp.CheckpointException, match=CURE):
        dcp.save(st.deferred(layers).state_dict(), checkpoint_id=tmp_path)
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=16)
    with pytest.raises(RuntimeError, match=CURE):
        st.deferred(transformers.GPT2Model, config).save_pretrained(tmp_path)


@pytest.mark.parametrize("step", ["train", "evaluate"])
def test_a_trainer_names_the_cure_which_then_works(step, tmp_path):
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=16)
    model = st.deferred(transformers.GPT2LMHeadModel, config)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, use_cpu=True, save_strategy="no", report_to=[]
    )
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    with pytest.raises(RuntimeError, match=CURE):
        getattr(trainer, step)()
    st.materialize(model, 0)
    assert trainer.train().training_loss == pytest.approx(math.log(16), rel=0.2)


def test_an_average_that_was_left_on_meta_warns():
    model = st.deferred(layers)
    average = torch.optim.swa_utils.AveragedModel(model)
    st.materialize(model, 0)
    with pytest.warns(si.UninitializedWarning, match="weights that is still on meta"):
        average.update_parameters(model)


def test_so_do_shadow_weights():
    model = st.deferred(layers)
    shadows = diffusers.EMAModel(model.parameters())
    st.materialize(model, 0)
    with pytest.warns(si.UninitializedWarning, match="weights that is still on meta"):
        shadows.step(model.parameters())


def test_a_lazy_layer_is_refused_with_cures_that_work():
    def build(runs):
        model = nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(2))
        return (model(INPUT), model)[1] if runs else model

    model = st.deferred(build, runs=False)
    with pytest.raises(ValueError, match=r"'1\.weight' is lazy"):
        st.materialize(model, 0)
    model(INPUT.to("meta"))
    assert_same_model(st.materialize(model, 0), st.materialize(st.deferred(build, runs=True), 0))


def test_accelerate_can_load_a_checkpoint_into_it(tmp_path):
    saved, path = layers(), tmp_path / "model.safetensors"
    safetensors.torch.save_file(saved.state_dict(), path)
    model = accelerate.load_checkpoint_and_dispatch(
        st.deferred(layers), str(path), device_map={"": "cpu"}
    )
    assert_same_model(model, saved)
    assert type(model[0].weight) is nn.Parameter


def test_a_fill_of_a_meta_tensor_advises_materialize():
    with pytest.raises(ValueError, match=CURE) as caught:
        st.normal_(torch.empty(2, device="meta"), key=0)
    assert "to_empty" not in str(caught.value)

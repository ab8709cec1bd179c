"""A deferred model that is used before `materialize` says so."""

import io
import math
import pickle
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

import shardinit.torch as st
from fake_ranks import fake_mesh
from torch_models import assert_same_model, refused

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


def test_a_layer_that_would_take_real_inputs_on_meta_names_the_cure():
    table = st.deferred(nn.Embedding, 4, 5)
    with refused(table, f"real inputs.*{CURE}", RuntimeError):
        table(torch.tensor([1]))
    assert torch.equal(st.materialize(table, 0)(torch.tensor([1])), table.weight[1:2])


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


SAVES = {
    "torch.save of the state": lambda model: torch.save(model.state_dict(), io.BytesIO()),
    "torch.save of the model": lambda model: torch.save(model, io.BytesIO()),
    "pickle": pickle.dumps,
    "pickle of a weight's data": lambda model: pickle.dumps(model[0].weight.data),
}


@pytest.mark.parametrize("where", ["plain code", "a second deferred"])
@pytest.mark.parametrize("save", SAVES)
def test_saving_names_the_cure_which_then_works(save, where):
    model = st.deferred(layers)
    with refused(model, CURE, RuntimeError):
        if where == "plain code":
            SAVES[save](model)
        else:
            st.deferred(lambda: (SAVES[save](model), model)[1])
    SAVES[save](st.materialize(model, 0))
    assert_same_model(pickle.loads(pickle.dumps(model)), st.materialize(st.deferred(layers), 0))


def test_the_state_of_a_sharded_model_cannot_be_saved_either():
    with fake_mesh(0, 2) as mesh:
        model = fully_shard(st.deferred(layers), mesh=mesh)
        with refused(model, CURE, RuntimeError):
            torch.save(model.state_dict(), io.BytesIO())


@pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed")
@pytest.mark.parametrize("cure", ["load afterwards", "load_state_dict", "assign", "no checkpoint"])
def test_a_checkpoint_loaded_into_the_state_alone_is_refused_and_each_cure_works(cure, tmp_path):
    saved = layers()
    dcp.save(saved.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    with fake_mesh(0, 1):
        model = st.deferred(layers)
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
        for only_missing in (None, True):
            with refused(model, r"in the place of '0\.weight'.*after materialize.*load_state_dict"):
                st.materialize(model, 0, only_missing=only_missing)
        if cure == "load afterwards":
            model = st.materialize(st.deferred(layers), 0)
            dcp.load(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
        elif cure == "no checkpoint":
            st.materialize(model, 0, only_missing=False)
            saved = st.materialize(st.deferred(layers), 0)
        else:
            model.load_state_dict(state, assign=cure == "assign")
            st.materialize(model, 0, only_missing=True if cure == "assign" else None)
    assert_same_model(model, saved)


@pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed")
def test_a_checkpoint_loaded_into_a_sharded_models_state_dict_is_not_dropped(tmp_path):
    dcp.save(layers().state_dict(), checkpoint_id=tmp_path, no_dist=True)
    with fake_mesh(0, 1) as mesh:
        model = fully_shard(st.deferred(layers), mesh=mesh)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path, no_dist=True)
        with refused(model, r"in the place of '0\.weight'.*load after materialize"):
            st.materialize(model, 0)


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


def test_an_average_that_was_left_on_meta_is_refused_until_it_is_materialized_too():
    model = st.deferred(layers)
    average = torch.optim.swa_utils.AveragedModel(model)
    st.materialize(model, 0)
    with refused(average, r"copy of '0\.weight' .* on meta.*materialize it too", RuntimeError):
        average.update_parameters(model)
    st.materialize(average.module, 0)
    average.update_parameters(model)
    assert_same_model(average.module, model)


def test_shadow_weights_that_were_left_on_meta_are_refused_and_later_ones_work():
    model = st.deferred(layers)
    shadows = diffusers.EMAModel(model.parameters())
    st.materialize(model, 0)
    with refused(model, rf"copy of '0\.weight' .* on meta.*copy after {CURE}", RuntimeError):
        shadows.step(model.parameters())
    shadows = diffusers.EMAModel(model.parameters())
    shadows.step(model.parameters())
    assert torch.equal(shadows.shadow_params[0], model[0].weight)


def test_a_lazy_layer_is_refused_with_cures_that_work():
    def build(runs):
        model = nn.Sequential(nn.Linear(4, 4), nn.LazyLinear(2))
        return (model(INPUT), model)[1] if runs else model

    model = st.deferred(build, runs=False)
    with pytest.raises(ValueError, match=r"'1\.weight' is lazy.*run the model once inside"):
        st.materialize(model, 0)
    model(INPUT.to("meta"))
    st.materialize(model, 0, reset_parameters=True)
    assert_same_model(model, st.materialize(st.deferred(build, runs=True), 0))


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

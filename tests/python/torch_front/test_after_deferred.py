"""What may happen to a model between `deferred` and `materialize`."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_mesh
from torch_models import GPT, Eccentric, Holder, assert_same_model, drawn
from transformer import Layer, Transformer, on_meta
from zoo.catalog import small_llama

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def made(build, **options):
    return st.materialize(st.deferred(build), 0, **options)


def test_dropping_and_wrapping_layers_changes_no_value():
    whole, stage = made(Eccentric), st.deferred(Eccentric)
    del stage.embed, stage.layers["0"]
    stage.layers["1"] = checkpoint_wrapper(stage.layers["1"])
    st.materialize(stage, 0)
    assert_same_model(stage.layers["1"], whole.layers["1"])

    last = st.deferred(GPT)
    del last.embed
    assert_same_bits(st.materialize(last, 0).head.weight, made(GPT).embed.weight)


@pytest.mark.parametrize("prefix", ["", "layers.1"])
def test_a_part_of_a_recording_has_its_weights_of_the_whole(prefix):
    part = st.deferred(Eccentric).layers["1"]
    assert_same_model(st.materialize(part, 0, prefix=prefix), made(Eccentric).layers["1"])


def test_a_prefix_and_aliases_rename_a_recording():
    whole = made(Transformer)
    assert_same_model(made(lambda: Layer(32), prefix="layers.1"), whole.layers["1"])
    table = made(lambda: nn.Embedding(101, 32, 60), aliases={"weight": "embed.weight"})
    assert_same_bits(table.weight, whole.embed.weight)


def test_two_recordings_in_one_model_do_not_share_keys():
    pair = nn.Sequential(st.deferred(nn.Linear, 4, 4), st.deferred(nn.Linear, 4, 4))
    expected = made(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    assert_same_model(st.materialize(pair, 0), expected)


def test_rules_beat_init_fn_which_beats_the_recording(capsys):
    def init_fn(module):
        if isinstance(module, Layer):
            module.wq.weight.zero_(), module.wk.weight.zero_()
            module.wv.weight[3].uniform_()
            module.up.weight.add_(torch.randn_like(module.up.weight))

    model = made(GPT, rules={"*.wq.weight": si.Uniform()}, init_fn=init_fn, progress=True)
    assert "100%" in capsys.readouterr().err
    layer, recorded = model.layers["1"], made(GPT).layers["1"]
    assert_same_bits(layer.wq.weight, drawn("layers.1.wq.weight", si.Uniform(), (32, 32)))
    assert not layer.wk.weight.any()
    assert_same_bits(layer.wv.weight[3], drawn("layers.1.wv.weight", si.Uniform(), (32, 32))[3])
    assert_same_bits(layer.wv.weight[4:], recorded.wv.weight[4:])
    noise = drawn("layers.1.up.weight", si.Normal(), (128, 32), 1)
    assert_same_bits(layer.up.weight, recorded.up.weight + noise)
    assert_same_bits(layer.down.weight, recorded.down.weight)


def test_redrawing_one_of_two_copies_makes_them_independent():
    def build():
        weight = torch.randn(99)
        return Holder(a=weight, b=weight.clone())

    with pytest.warns(si.PartedCopyWarning, match="'b' was a copy of 'a'"):
        model = made(build, init_fn=lambda module: module.a.normal_())
    assert_same_bits(model.b, drawn("a", si.Normal(), 99))
    assert_same_bits(model.a, drawn("a", si.Normal(), 99, 1))


def test_a_deep_copy_has_the_recording_and_edits_of_its_own():
    model = st.deferred(Eccentric)
    twin, spoilt = copy.deepcopy(model), copy.deepcopy(model)
    nn.init.zeros_(spoilt.head.weight)
    assert_same_model(st.materialize(twin, 0), made(Eccentric))
    assert model.head.weight.is_meta
    assert_same_model(st.materialize(model, 0), twin)


def test_a_module_added_afterwards_gets_its_own_defaults_and_touches_no_other():
    model = st.deferred(GPT)
    model.extra = nn.Linear(16, 2, device="meta")
    with pytest.warns(si.GuessedInitializationWarning, match="were not recorded"):
        st.materialize(model, 0)
    assert_same_bits(model.extra.bias, drawn("extra.bias", si.Uniform(-0.25, 0.25), 2))
    assert_same_model(model.layers, made(GPT).layers)


def test_an_adapter_is_recorded_inside_the_same_call_or_in_a_second():
    def add_lora(base):
        return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj"]))

    def adapter(model):
        return model.base_model.model.model.layers[1].self_attn.q_proj

    def adapted(base):
        return adapter(st.materialize(st.deferred(add_lora, base), 0))

    together = adapter(made(lambda: add_lora(small_llama())))
    assert not together.lora_B.default.weight.any()
    assert 0.11 < together.lora_A.default.weight.abs().max() <= 0.125

    with pytest.warns(UserWarning, match="code that materialize cannot see"):
        over_a_guess = adapted(on_meta(small_llama))
    over_a_recording = adapted(st.deferred(small_llama))
    for apart in (over_a_recording, over_a_guess):
        assert_same_model(apart.lora_A, together.lora_A)
        assert not apart.lora_B.default.weight.any() and not apart.weight.requires_grad
    bare = made(small_llama).model.layers[1].self_attn.q_proj
    assert_same_bits(over_a_recording.weight, bare.weight)


def test_a_second_recording_can_read_and_write_the_first():
    def scale(model):
        model.weight.data.mul_(2)
        model.twin = copy.deepcopy(model.bias)
        return model

    model = st.materialize(st.deferred(scale, st.deferred(nn.Linear, 4, 4)), 0)
    plain = made(lambda: nn.Linear(4, 4))
    assert_same_bits(model.weight, plain.weight * 2)
    assert_same_bits(model.twin, plain.bias)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_tie_made_afterwards_has_the_values_of_its_source(is_sharded):
    model = st.deferred(Transformer)
    model.embed.weight = model.head.weight
    with fake_mesh(0, 1) as mesh:
        if is_sharded:
            fully_shard(model, mesh=mesh)
        weight = st.materialize(model, 0).embed.weight
        assert_same_bits(weight.to_local() if is_sharded else weight, made(Transformer).head.weight)


def test_routes_that_lose_the_recording_say_so():
    with pytest.warns(si.UninitializedWarning, match="being saved"):
        pickled = pickle.dumps(st.deferred(nn.Linear, 4, 4))
    with pytest.raises(ValueError, match="'weight' lost its recording when the model was pickled"):
        st.materialize(pickle.loads(pickled), 0)

    emptied = st.deferred(Transformer)
    emptied.head.to_empty(device="cpu")
    with pytest.warns(UserWarning, match="'head.weight' are not on meta any more"):
        st.plan(emptied)
    assert_same_model(st.materialize(emptied, 0, only_missing=False), made(Transformer))

    with pytest.warns(UserWarning, match="not on meta any more"):
        assert_same_model(st.materialize(emptied, 1), made(Transformer))
    loaded = pickle.loads(pickle.dumps(emptied))
    with pytest.warns(UserWarning, match="code that materialize cannot see"):
        st.materialize(loaded, 1, only_missing=False)


def test_real_tensors_that_were_passed_in_or_loaded_since_are_kept():
    backbone, head = nn.Linear(4, 4), nn.Linear(4, 4)
    before = copy.deepcopy(backbone)
    model = st.deferred(lambda: nn.Sequential(backbone, nn.Linear(4, 4), copy.deepcopy(backbone)))
    model[1].load_state_dict({"bias": head.bias}, strict=False, assign=True)
    st.materialize(model, 0)
    assert_same_model(model[0], before), assert_same_model(model[2], before)
    assert model[1].bias.data_ptr() == head.bias.data_ptr()
    assert_same_bits(model[1].weight, made(lambda: nn.Linear(4, 4), prefix="1").weight)

    with pytest.warns(UserWarning, match="so '0.weight' will be the same for every key"):
        st.deferred(lambda: nn.init.normal_(backbone.weight) is None or nn.Sequential(backbone))


def test_drawing_a_real_part_again_is_a_guess_and_says_so():
    model = st.deferred(nn.Sequential, GPT())
    with pytest.warns(UserWarning, match=r"may have initialized '0 \(GPT\)'"):
        st.materialize(model, 0, only_missing=False)


def test_one_hugging_face_block_built_alone_is_reported():
    def block():
        return transformers.models.llama.modeling_llama.LlamaDecoderLayer(config, 1)

    config = st.deferred(small_llama).config
    with pytest.warns(UserWarning, match="LlamaDecoderLayer was built alone"):
        made(block, prefix="model.layers.1")
    with pytest.warns(UserWarning, match=r"model.layers.1.mlp \(LlamaMLP\)"):
        st.materialize(on_meta(block).mlp, 0, prefix="model.layers.1.mlp")

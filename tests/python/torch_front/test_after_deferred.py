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
from torch_models import GPT, Eccentric, Holder, assert_same_model, drawn, refused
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


def test_one_of_two_copies_may_be_drawn_again_in_build_but_not_in_init_fn():
    def build():
        weight = torch.randn(99)
        return Holder(a=weight, b=weight.clone())

    def redraw(module):
        nn.init.normal_(module.a)
        return module

    model = st.deferred(build)
    with refused(model, "'b' is a copy of 'a'.*inside the function that deferred calls"):
        st.materialize(model, 0, init_fn=redraw)
    model = made(lambda: redraw(build()))
    assert_same_bits(model.a, drawn("a", si.Normal(), 99, 1))
    assert_same_bits(model.b, drawn("a", si.Normal(), 99))


def test_a_deep_copy_has_the_recording_and_edits_of_its_own():
    model = st.deferred(Eccentric)
    twin, spoilt = copy.deepcopy(model), copy.deepcopy(model)
    nn.init.zeros_(spoilt.head.weight)
    assert_same_model(st.materialize(twin, 0), made(Eccentric))
    assert model.head.weight.is_meta
    assert_same_model(st.materialize(model, 0), twin)


def test_a_module_added_afterwards_gets_its_defaults_on_request_and_touches_no_other():
    model = st.deferred(GPT)
    model.extra = nn.Linear(16, 2, device="meta")
    with refused(model, r"'extra\.weight'.*not recorded.*reset_parameters=True"):
        st.materialize(model, 0)
    st.materialize(model, 0, reset_parameters=True)
    assert_same_bits(model.extra.bias, drawn("extra.bias", si.Uniform(-0.25, 0.25), 2))
    assert_same_model(model.layers, made(GPT).layers)


def test_an_adapter_is_recorded_inside_the_same_call_or_in_a_second():
    def add_lora(base):
        return peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=["q_proj"]))

    def adapter(model):
        return model.base_model.model.model.layers[1].self_attn.q_proj

    def adapted(base, **options):
        return adapter(st.materialize(st.deferred(add_lora, base), 0, **options))

    together = adapter(made(lambda: add_lora(small_llama())))
    assert not together.lora_B.default.weight.any()
    assert 0.11 < together.lora_A.default.weight.abs().max() <= 0.125

    with pytest.raises(ValueError, match=r"embed_tokens\.weight'.*reset_parameters=True"):
        adapted(on_meta(small_llama))
    over_defaults = adapted(on_meta(small_llama), reset_parameters=True)
    over_a_recording = adapted(st.deferred(small_llama))
    for apart in (over_a_recording, over_defaults):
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


def test_an_emptied_layer_is_refused_until_the_call_says_what_to_do_with_it():
    emptied = st.deferred(Transformer)
    emptied.head.to_empty(device="cpu")
    with refused(emptied, r"'head\.weight' are not on meta.*only_missing=False"):
        st.materialize(emptied, 0)
    assert_same_model(st.materialize(emptied, 0, only_missing=False), made(Transformer))


def test_a_materialized_model_is_not_overwritten_unasked():
    model = made(Transformer)
    with refused(model, r"'embed\.weight'.* are not on meta.*only_missing=False.*or True"):
        st.materialize(model, 1)
    assert_same_model(st.materialize(model, 1, only_missing=True), made(Transformer))


def test_a_model_that_was_pickled_has_no_recording_to_draw_again_from():
    def build():
        return nn.Sequential(nn.Linear(4, 4))

    loaded = pickle.loads(pickle.dumps(made(build)))
    with refused(loaded, r"'0\.weight'.*not recorded.*reset_parameters=True"):
        st.materialize(loaded, 1, only_missing=False)
    st.materialize(loaded, 1, only_missing=False, reset_parameters=True)
    assert_same_model(loaded, st.materialize(st.deferred(build), 1))


def test_real_tensors_that_were_passed_in_or_loaded_since_are_kept():
    backbone, head = nn.Linear(4, 4), nn.Linear(4, 4)
    before = copy.deepcopy(backbone)
    model = st.deferred(lambda: nn.Sequential(backbone, nn.Linear(4, 4), copy.deepcopy(backbone)))
    model[1].load_state_dict({"bias": head.bias}, strict=False, assign=True)
    st.materialize(model, 0)
    assert_same_model(model[0], before), assert_same_model(model[2], before)
    assert model[1].bias.data_ptr() == head.bias.data_ptr()
    assert_same_bits(model[1].weight, made(lambda: nn.Linear(4, 4), prefix="1").weight)


def test_a_draw_into_a_real_tensor_is_refused_in_build_and_works_in_init_fn():
    def redraw(layer):
        nn.init.normal_(layer.weight)
        return layer

    layer = nn.Linear(4, 4, bias=False)
    with refused(layer, r"real tensor of shape \(4, 4\).*init_fn, with only_missing=False"):
        st.deferred(redraw, layer)
    st.materialize(layer, 0, init_fn=redraw, only_missing=False)
    assert_same_bits(layer.weight, drawn("weight", si.Normal(), (4, 4)))


def test_a_real_part_is_drawn_again_only_by_its_defaults_and_on_request():
    model = st.deferred(nn.Sequential, nn.Linear(4, 4))
    with refused(model, r"'0\.weight'.*not recorded.*reset_parameters=True"):
        st.materialize(model, 0, only_missing=False)
    st.materialize(model, 0, only_missing=False, reset_parameters=True)
    assert_same_model(model, made(lambda: nn.Sequential(nn.Linear(4, 4))))


def test_one_hugging_face_block_built_alone_is_refused_and_one_of_the_whole_is_right():
    def block():
        return transformers.models.llama.modeling_llama.LlamaDecoderLayer(whole.config, 1)

    whole = st.deferred(small_llama)
    alone = st.deferred(block)
    with refused(alone, "LlamaDecoderLayer was built alone.*build the whole model"):
        st.materialize(alone, 0, prefix="model.layers.1")
    unrecorded = on_meta(block).mlp
    with refused(unrecorded, r"'model\.layers\.1\.mlp\.gate_proj\.weight'.*not recorded"):
        st.materialize(unrecorded, 0, prefix="model.layers.1.mlp")
    kept = st.materialize(whole.model.layers[1], 0, prefix="model.layers.1")
    assert_same_model(kept, made(small_llama).model.layers[1])

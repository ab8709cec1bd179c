"""Models of which some tensors have values, and models that were not recorded."""

import copy

import pytest
import torch
import transformers
from torch import nn

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from torch_models import Holder, assert_same_model, drawn, refused
from transformer import on_meta
from zoo.catalog import small_llama

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))


def with_a_new_head():
    model = layers()
    model(torch.randn(4, 8))
    model[2] = nn.Linear(8, 2, device="meta")
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"reset_parameters": True},
        {"rules": {"*": si.Normal()}},
        {"init_fn": lambda m: [p.normal_() for p in m.parameters()]},
    ],
)
def test_only_missing_draws_the_head_of_a_full_draw_and_touches_nothing_else(options):
    model = with_a_new_head()
    loaded = model[:2].state_dict(keep_vars=True)
    before = {name: (each.clone(), each.data_ptr(), each._version) for name, each in loaded.items()}
    assert [each.name for each in st.plan(model, only_missing=True, **options)] == [
        "2.weight",
        "2.bias",
    ]
    st.materialize(model, 0, only_missing=True, **options)
    for name, (values, address, version) in before.items():
        now = model.state_dict(keep_vars=True)[name]
        assert torch.equal(now, values) and (now.data_ptr(), now._version) == (address, version)
    assert_same_model(model[2], st.materialize(st.deferred(layers), 0, **options)[2])


def test_code_reads_the_loaded_values():
    model = Holder(loaded=torch.arange(4.0), new=torch.empty(4, device="meta"))
    st.materialize(model, 0, only_missing=True, init_fn=lambda m: m.new.copy_(m.loaded * 2))
    assert model.new.tolist() == [0, 2, 4, 6]


def test_real_parameters_of_a_mixed_model_are_overwritten_only_if_the_call_says_so():
    model = with_a_new_head()
    before = copy.deepcopy(model[:2])
    with refused(model, r"'2\.weight', '2\.bias'.*not recorded.*reset_parameters=True"):
        st.materialize(model, 0)
    for options in ({"reset_parameters": True}, {"rules": {"*": si.Normal()}}):
        assert_same_model(st.materialize(copy.deepcopy(model), 0, **options)[:2], before)

    full = st.materialize(st.deferred(layers), 0)
    for model in (with_a_new_head(), layers()):
        assert_same_model(st.materialize(model, 0, only_missing=False, reset_parameters=True), full)


def test_a_reset_that_would_reach_a_real_parameter_is_refused_until_the_call_decides():
    def half_loaded():
        layer = nn.Linear(4, 4, device="meta")
        layer.weight = nn.Parameter(torch.eye(4))
        return layer

    layer, full = half_loaded(), st.materialize(st.deferred(nn.Linear, 4, 4), 0)
    with refused(layer, "overwrite 'weight', .*only_missing=True to keep them, or False"):
        st.materialize(layer, 0, reset_parameters=True)
    st.materialize(layer, 0, reset_parameters=True, only_missing=True)
    assert torch.equal(layer.weight, torch.eye(4)) and torch.equal(layer.bias, full.bias)
    layer = st.materialize(half_loaded(), 0, reset_parameters=True, only_missing=False)
    assert_same_model(layer, full)


def test_a_pretrained_model_is_drawn_again_only_on_request_and_gets_its_scheme(tmp_path):
    small_llama().save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with refused(loaded, r"embed_tokens\.weight'.* are not on meta.*only_missing=False"):
        st.materialize(loaded, 0)
    st.materialize(loaded, 0, only_missing=False, reset_parameters=True)
    assert_same_model(loaded, st.materialize(st.deferred(small_llama), 0))


def test_a_constructor_may_load_a_pretrained_model(tmp_path):
    (saved := small_llama()).save_pretrained(tmp_path)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = st.deferred(lambda: Holder(loaded=load(tmp_path), extra=torch.randn(4)))
    assert model.loaded.score.weight.is_meta and not model.loaded.model.norm.weight.is_meta
    st.materialize(model, 0)
    assert_same_model(model.loaded.model, saved.model)
    expected = drawn("loaded.score.weight", si.Normal(std=0.02), (2, 64))
    assert_same_bits(model.loaded.score.weight, expected)


@pytest.mark.parametrize("make", [st.deferred, on_meta, lambda build: build()])
def test_a_random_catch_all_spares_buffers_but_a_named_or_constant_rule_does_not(make):
    def frequencies(rules):
        options = {"only_missing": False, "reset_parameters": make is not st.deferred}
        return st.materialize(make(small_llama), 0, rules, **options).model.rotary_emb.inv_freq

    assert_same_bits(frequencies({"*": si.Normal()}), small_llama().model.rotary_emb.inv_freq)
    assert not frequencies({"*": si.Constant(0)}).any()
    expected = drawn("model.rotary_emb.inv_freq", si.Uniform(), 8)
    assert_same_bits(frequencies({"*.inv_freq": si.Uniform(), "*": si.Normal()}), expected)


def test_an_unrecorded_buffer_gets_a_random_rule_only_if_that_names_it():
    model = Holder(
        weight=torch.ones(2, device="meta"), table=nn.Buffer(torch.ones(5, device="meta"))
    )
    with refused(model, "nothing initializes all of 'table'.*a rule"):
        st.materialize(model, 0, {"*": si.Normal()})
    st.materialize(model, 0, {"table": si.Normal(), "*": si.Normal()})
    assert_same_bits(model.table, drawn("table", si.Normal(), 5))


@pytest.mark.parametrize("dtype", [torch.int8, torch.bool, torch.float16])
def test_a_constant_that_the_dtype_cannot_hold_is_refused_by_name(dtype):
    model = Holder(count=nn.Buffer(torch.zeros(2, dtype=dtype)))
    with pytest.raises(ValueError, match=r"'count'.*(cannot hold|float16)"):
        st.materialize(model, 0, {"*": si.Constant(1e5)}, only_missing=False)
    with pytest.raises(ValueError, match=r"cannot hold|float16"):
        st.fill_(model.count, 0, si.Constant(1e5))


def test_minus_zero_stays_minus_zero():
    model = Holder(a=torch.ones(2), b=torch.ones(2))
    st.materialize(model, 0, {"a": si.Constant(0.0), "b": si.Constant(-0.0)}, only_missing=False)
    assert model.b.signbit().all() and not model.a.signbit().any()


class Zeroed(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.weight.data.zero_()


class ByATie(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(4, 4), nn.Linear(4, 4)
        self.embed.weight = self.head.weight


class ByItsOwnReset(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.weight)


def test_reset_parameters_runs_only_on_request_even_if_the_constructor_ends_with_it():
    model = on_meta(ByItsOwnReset)
    with refused(model, "'weight'.*not recorded.*reset_parameters=True"):
        st.materialize(model, 0)
    assert st.materialize(model, 0, reset_parameters=True).weight.eq(1).all()


def test_an_unrecorded_model_is_refused_and_each_cure_works():
    model = on_meta(Zeroed)
    words = "'weight', 'bias'.*not recorded.*deferred.*reset_parameters=True.*init_fn or a rule"
    for init_fn in (None, lambda module: None):
        with refused(model, words):
            st.materialize(model, 0, init_fn=init_fn)
    assert not st.materialize(st.deferred(Zeroed), 0).weight.any()
    defaults = st.materialize(st.deferred(nn.Linear, 4, 4), 0)
    assert_same_model(st.materialize(model, 0, reset_parameters=True), defaults)
    by_init_fn = st.materialize(on_meta(Zeroed), 0, init_fn=nn.Linear.reset_parameters)
    assert_same_model(by_init_fn, defaults)
    by_rule = st.materialize(on_meta(Zeroed), 0, {"*": si.Normal()})
    assert_same_bits(by_rule.weight, drawn("weight", si.Normal(), (4, 4)))


def test_a_reset_that_cannot_run_on_meta_says_to_use_deferred():
    layer = on_meta(lambda: nn.utils.parametrizations.orthogonal(nn.Linear(4, 6)))
    with pytest.raises(ValueError, match=r"reset_parameters of ParametrizedLinear .*deferred"):
        st.materialize(layer, 0, reset_parameters=True)


def test_a_tied_tensor_that_init_fn_writes_twice_ends_with_the_last_write():
    def init_fn(module):
        if hasattr(module, "weight"):
            module.weight.normal_(std=2 if isinstance(module, nn.Linear) else 3)

    model = st.materialize(on_meta(ByATie), 0, init_fn=init_fn, reset_parameters=True)
    assert_same_bits(model.head.weight, drawn("embed.weight", si.Normal(std=2), (4, 4)))


@pytest.mark.parametrize("kind", ["modernbert", "longformer"])
def test_a_hugging_face_tie_ends_as_it_does_eagerly(kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=64, pad_token_id=1, **sizes)
    build = transformers.AutoModelForMaskedLM.from_config
    reset = st.materialize(on_meta(build, config), 0, reset_parameters=True)
    assert_same_model(reset, st.materialize(st.deferred(build, config), 0))

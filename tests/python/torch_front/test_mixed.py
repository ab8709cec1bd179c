"""Models of which some tensors have values, and models that were not recorded."""

import copy

import pytest
import timm.layers
import torch
import transformers
from torch import nn

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from torch_models import Holder, assert_same_model, drawn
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
        {},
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
    assert_same_model(model[2], st.materialize(on_meta(layers), 0, **options)[2])


def test_code_reads_the_loaded_values():
    model = Holder(loaded=torch.arange(4.0), new=torch.empty(4, device="meta"))
    st.materialize(model, 0, only_missing=True, init_fn=lambda m: m.new.copy_(m.loaded * 2))
    assert model.new.tolist() == [0, 2, 4, 6]


def test_overwriting_real_parameters_of_a_mixed_model_warns_first_unless_it_is_meant():
    model = with_a_new_head()
    before = copy.deepcopy(model[:2])
    with pytest.raises(UserWarning, match=r"'0.weight', .* overwritten: pass only_missing=True"):
        st.materialize(model, 0)
    assert_same_model(model[:2], before)

    full = st.materialize(on_meta(layers), 0)
    assert_same_model(st.materialize(model, 0, only_missing=False), full)
    with pytest.warns(UserWarning, match="will be overwritten"):
        assert_same_model(st.materialize(with_a_new_head(), 0), full)
    assert_same_model(st.materialize(layers(), 0), full)


def test_a_pretrained_model_that_is_drawn_again_gets_its_scheme(tmp_path):
    small_llama().save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_model(st.materialize(loaded, 0), st.materialize(st.deferred(small_llama), 0))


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
        return st.materialize(make(small_llama), 0, rules).model.rotary_emb.inv_freq

    assert_same_bits(frequencies({"*": si.Normal()}), small_llama().model.rotary_emb.inv_freq)
    assert not frequencies({"*": si.Constant(0)}).any()
    expected = drawn("model.rotary_emb.inv_freq", si.Uniform(), 8)
    assert_same_bits(frequencies({"*.inv_freq": si.Uniform(), "*": si.Normal()}), expected)


def test_a_buffer_with_no_initialization_in_sight_gets_the_catch_all_and_a_warning():
    model = Holder(table=nn.Buffer(torch.ones(5, device="meta")))
    with pytest.warns(UserWarning, match="only a catch-all rule initializes the buffer 'table'"):
        st.materialize(model, 0, {"*": si.Normal()})
    assert_same_bits(model.table, drawn("table", si.Normal(), 5))


@pytest.mark.parametrize("dtype", [torch.int8, torch.bool, torch.float16])
def test_a_constant_that_the_dtype_cannot_hold_is_refused_by_name(dtype):
    model = Holder(count=nn.Buffer(torch.zeros(2, dtype=dtype)))
    with pytest.raises(ValueError, match=r"'count'.*(cannot hold|float16)"):
        st.materialize(model, 0, {"*": si.Constant(1e5)})
    with pytest.raises(ValueError, match=r"cannot hold|float16"):
        st.fill_(model.count, 0, si.Constant(1e5))


def test_minus_zero_stays_minus_zero():
    model = Holder(a=torch.ones(2), b=torch.ones(2))
    st.materialize(model, 0, {"a": si.Constant(0.0), "b": si.Constant(-0.0)})
    assert model.b.signbit().all() and not model.a.signbit().any()


def zeroed(layer):
    layer.weight.data.zero_()
    return layer


class ThroughAFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = zeroed(nn.Linear(4, 4))


class ThroughAMethod(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.prepare()

    def prepare(self):
        nn.init.trunc_normal_(self.inner.weight)


class ByATie(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(4, 4), nn.Linear(4, 4)
        self.embed.weight = self.head.weight


class ThroughALibrary(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        timm.layers.trunc_normal_tf_(self.inner.weight)


class ThroughACallback(nn.Module):
    def __init__(self, layer_init=zeroed):
        super().__init__()
        self.inner = layer_init(nn.Linear(4, 4))


class ByNewValues(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.weight = nn.Parameter(torch.eye(4))


class ByItsOwnReset(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.ones_(self.weight)


def test_a_constructor_that_ends_with_reset_parameters_is_trusted():
    assert st.materialize(on_meta(ByItsOwnReset), 0).weight.eq(1).all()


@pytest.mark.parametrize(
    "kind",
    [ThroughAFunction, ThroughAMethod, ThroughALibrary, ThroughACallback, ByATie, ByNewValues],
)
def test_a_constructor_that_may_have_initialized_is_named_once(kind):
    def build():
        return nn.Sequential(nn.Linear(2, 2), kind(), kind())

    words = rf"'1 \({kind.__name__}\)', .*'2 \({kind.__name__}\)'.* otherwise.*deferred"
    with pytest.warns(UserWarning, match=words) as caught:
        st.materialize(on_meta(build), 0)
    assert [each.filename for each in caught] == [__file__]
    st.materialize(on_meta(build), 0, init_fn=lambda module: None)
    st.materialize(on_meta(build), 0, {"*": si.Normal()})


def test_a_reset_that_cannot_run_on_meta_says_to_use_deferred():
    layer = on_meta(lambda: nn.utils.parametrizations.orthogonal(nn.Linear(4, 6)))
    with pytest.raises(ValueError, match=r"reset_parameters of 'the model' .*deferred"):
        st.materialize(layer, 0)


def test_a_write_from_outside_any_constructor_is_noticed_and_a_plan_is_not_one():
    model = on_meta(layers)
    st.plan(model), st.plan(model)
    nn.init.zeros_(model[2].bias)
    with pytest.warns(UserWarning, match=r"initialized '2 \(Linear\)' otherwise"):
        st.materialize(model, 0)


def test_a_tied_tensor_that_init_fn_writes_twice_ends_with_the_last_write():
    def init_fn(module):
        if hasattr(module, "weight"):
            module.weight.normal_(std=2 if isinstance(module, nn.Linear) else 3)

    model = st.materialize(on_meta(ByATie), 0, init_fn=init_fn)
    assert_same_bits(model.head.weight, drawn("embed.weight", si.Normal(std=2), (4, 4)))


@pytest.mark.parametrize("kind", ["modernbert", "longformer"])
def test_a_hugging_face_tie_ends_as_it_does_eagerly(kind):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=64, pad_token_id=1, **sizes)
    build = transformers.AutoModelForMaskedLM.from_config
    guessed, recorded = (st.materialize(make(build, config), 0) for make in (on_meta, st.deferred))
    assert_same_model(guessed, recorded)

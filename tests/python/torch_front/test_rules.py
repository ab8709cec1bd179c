"""A rule or an alias that would have no effect, or would spoil the model, is an error."""

import copy

import pytest
import torch
from torch import nn

import shardinit as si
import shardinit.torch as st
import transformer
from bitwise import assert_same_bits
from torch_models import GPT, Holder, assert_same_model, drawn, made, refused
from transformer import Transformer, on_meta

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NORMAL, ONE = si.Normal(), si.Constant(1)


@pytest.mark.parametrize("make", [st.deferred, on_meta])
@pytest.mark.parametrize(
    ("rules", "unused"),
    [
        ({"head.weights": ONE, "*": NORMAL}, "head.weights"),
        ({"layer.*.weight": ONE, "*": NORMAL}, r"layer\.\*\.weight"),
        ({"layers.2.*": ONE, "*": NORMAL}, r"layers\.2\.\*"),
        ({"*": NORMAL, "head.weight": ONE}, "head.weight"),
        ({"*.weight": NORMAL, "*.norm.weight": ONE}, r"\*\.norm\.weight"),
    ],
    ids=["name", "pattern", "layer", "after a catch-all", "after a wider rule"],
)
def test_a_misspelt_or_shadowed_rule_is_refused(make, rules, unused):
    model = make(Transformer)
    words = f"unused rules: '{unused}'\\..*an earlier rule.*the names that plan prints"
    with refused(model, words):
        st.plan(model, rules)
    with refused(model, words):
        st.materialize(model, 0, rules)


def test_each_name_that_plan_prints_takes_a_rule_and_a_catch_all_may_be_left_over():
    model = st.deferred(GPT)
    st.materialize(model, 0, {row.name: ONE for row in st.plan(model)} | {"*": NORMAL})
    assert all(weight.eq(1).all() for weight in model.parameters())


def test_a_tied_weight_takes_a_rule_or_an_alias_only_by_its_first_name():
    model, cure = st.deferred(GPT), "a tied tensor has only its first name"
    with refused(model, f"unused rules: 'head.weight'.*{cure}"):
        st.materialize(model, 0, {"head.weight": NORMAL})
    with refused(model, f"unused aliases: 'head.weight'.*{cure}"):
        st.materialize(model, 0, aliases={"head.weight": "table"})
    st.materialize(model, 0, {"table": NORMAL}, aliases={"embed.weight": "table"})
    assert_same_bits(model.head.weight, drawn("table", NORMAL, (512, 32)))


def test_a_rule_for_a_kept_tensor_is_refused_unless_the_call_says_which_is_meant():
    def loaded():
        model = st.deferred(nn.Linear, 4, 3)
        model.load_state_dict({"bias": torch.zeros(3)}, strict=False, assign=True)
        return model

    model = loaded()
    with refused(model, "unused rules: 'bias'.*only_missing=False"):
        st.materialize(model, 0, {"bias": ONE})
    assert st.materialize(model, 0, {"bias": ONE}, only_missing=False).bias.tolist() == [1] * 3
    assert st.materialize(loaded(), 0, {"bias": ONE}, only_missing=True).bias.tolist() == [0] * 3


@pytest.mark.parametrize("make", [st.deferred, on_meta])
def test_a_misspelt_alias_is_refused(make):
    model = make(nn.Embedding, 5, 4)
    with refused(model, "unused aliases: 'wieght'.*the names that plan prints"):
        st.materialize(model, 0, aliases={"wieght": "embed.weight"}, reset_parameters=True)
    st.materialize(model, 0, aliases={"weight": "embed.weight"}, reset_parameters=True)
    assert_same_bits(model.weight, drawn("embed.weight", NORMAL, (5, 4)))


def pruned():
    model = st.deferred(Transformer)
    del model.embed, model.head, model.layers["0"]
    return model, model.layers["1"], {}


def taken_out():
    layer = st.deferred(Transformer).layers["1"]
    return layer, layer, {}


def built_alone(make):
    layer = make(transformer.Layer, 32)
    return layer, layer, {"prefix": "layers.1"}


STAGES = {
    "pruned": pruned,
    "taken out": taken_out,
    "recorded alone": lambda: built_alone(st.deferred),
    "alone on meta": lambda: built_alone(on_meta),
}


@pytest.mark.parametrize("kind", STAGES)
def test_a_pipeline_stage_takes_the_whole_models_rules_and_aliases(kind):
    stage, layer, options = STAGES[kind]()
    aliases = {"head.weight": "embed.weight"}
    st.materialize(stage, transformer.KEY, transformer.RULES, aliases=aliases, **options)
    whole = transformer.numpy_weights()
    for name, weight in layer.named_parameters(prefix="layers.1"):
        assert_same_bits(weight, whole[name])


@pytest.mark.parametrize("kind", STAGES)
def test_a_stage_still_refuses_a_misspelling_of_its_own_tensors(kind):
    stage, _, options = STAGES[kind]()
    for name in ("layers.1.up.wieght", "up.weight"):
        with refused(stage, f"unused rules: '{name}'"):
            st.materialize(stage, 0, {name: ONE} | transformer.RULES, **options)
        with refused(stage, f"unused aliases: '{name}'"):
            st.materialize(stage, 0, transformer.RULES, aliases={name: "other"}, **options)


@pytest.mark.parametrize("kind", ["pruned", "taken out"])
def test_a_part_of_a_recorded_model_refuses_a_misspelling_of_another_stages_tensors(kind):
    stage, _, _ = STAGES[kind]()
    with refused(stage, "unused rules: 'head.wieght'"):
        st.materialize(stage, 0, {"head.wieght": ONE} | transformer.RULES)


def with_buffers():
    return Holder(block=Holder(norm=nn.BatchNorm1d(4), mask=nn.Buffer(torch.ones(4, 4).tril())))


def assert_buffers_are_eager(model):
    buffers = (dict(each.named_buffers()) for each in (model, with_buffers()))
    torch.testing.assert_close(*buffers, rtol=0, atol=0)


def test_a_random_catch_all_spares_buffers_that_have_an_initialization():
    model = made(with_buffers, rules={"*": NORMAL})
    assert_same_bits(model.block.norm.bias, drawn("block.norm.bias", NORMAL, 4))
    assert_buffers_are_eager(model)


def test_a_random_catch_all_does_not_fill_unrecorded_buffers():
    model = on_meta(with_buffers)
    with refused(model, "nothing initializes all of 'block.mask', 'block.norm.running_mean'"):
        st.materialize(model, 0, {"*": NORMAL})


@pytest.mark.parametrize("make", [st.deferred, on_meta])
def test_a_random_rule_for_a_whole_module_is_refused_at_its_buffers(make):
    model = make(with_buffers)
    with refused(model, r"'block.norm.\*' would turn the buffer 'block.norm.running_mean' into"):
        st.materialize(model, 0, {"block.norm.*": NORMAL})


def test_a_rule_that_names_its_kind_of_tensor_fills_just_that():
    model = made(with_buffers, rules={"block.*.weight": NORMAL})
    assert_same_bits(model.block.norm.weight, drawn("block.norm.weight", NORMAL, 4))
    assert_buffers_are_eager(model)
    model = made(with_buffers, rules={"*.mask": NORMAL})
    assert_same_bits(model.block.mask, drawn("block.mask", NORMAL, (4, 4)))


def test_a_random_catch_all_fills_a_buffer_that_was_left_empty():
    model = made(lambda: Holder(features=nn.Buffer(torch.empty(5))), rules={"*": NORMAL})
    assert_same_bits(model.features, drawn("features", NORMAL, 5))


@pytest.mark.parametrize(
    ("build", "mode", "fan"),
    [
        (lambda: nn.Linear(512, 32), "fan_in", 512),
        (lambda: nn.Linear(512, 32), "fan_out", 32),
        (lambda: nn.Conv2d(64, 32, 3), "fan_in", 64 * 9),
        (lambda: nn.Conv2d(64, 32, 3), "fan_avg", 48 * 9),
    ],
)
def test_variance_scaling_needs_its_axes_where_the_frameworks_fans_differ(build, mode, fan):
    model = st.deferred(build)
    with refused(model, "'weight': VarianceScaling's default axes.*pass in_axis=1, out_axis=0"):
        st.materialize(model, 0, {"weight": si.VarianceScaling(1, mode, "normal")})
    rule = si.VarianceScaling(1, mode, "normal", in_axis=1, out_axis=0)
    weight = st.materialize(model, 0, {"weight": rule}).weight.detach()
    torch.testing.assert_close(weight, drawn("weight", si.Normal(std=fan**-0.5), weight.shape))


@pytest.mark.parametrize(
    ("shape", "mode", "axes"),
    [
        ((8, 8), "fan_in", {}),
        ((4, 8), "fan_avg", {}),
        ((4, 8), "fan_in", {"in_axis": -2, "out_axis": -1}),
    ],
    ids=["square", "average", "spelt out"],
)
def test_variance_scaling_keeps_jaxs_axes_where_they_agree_or_are_given(shape, mode, axes):
    rule = si.VarianceScaling(1, mode, "normal", **axes)
    model = made(lambda: Holder(w=torch.empty(shape)), rules={"w": rule})
    assert_same_bits(model.w, drawn("w", si.VarianceScaling(1, mode, "normal"), shape))


def draw_weights(module):
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight)


def with_average(before=None, after=None):
    online = nn.Linear(4, 4).apply(before or id)
    return Holder(online=online, average=copy.deepcopy(online)).apply(after or id)


@pytest.mark.parametrize(
    "options",
    [{"rules": {"*.weight": NORMAL}}, {"rules": {"online.weight": ONE}}, {"init_fn": draw_weights}],
    ids=["a rule for both", "a rule for one", "init_fn"],
)
def test_a_copy_is_not_parted_from_its_original(options):
    model = st.deferred(with_average)
    with refused(model, "'average.weight' is a copy of 'online.weight'.*before the copy.*after it"):
        st.materialize(model, 0, **options)


def test_initializing_before_or_after_the_copy_says_whether_they_are_equal():
    equal = made(lambda: with_average(before=draw_weights))
    assert_same_model(equal.average, equal.online)
    assert_same_bits(equal.average.weight, drawn("online.weight", NORMAL, (4, 4)))
    apart = made(lambda: with_average(after=draw_weights))
    assert_same_bits(apart.average.weight, drawn("average.weight", NORMAL, (4, 4)))


def test_what_leaves_a_copy_equal_to_its_original_is_allowed():
    def halve(module):
        for weight in module.parameters(recurse=False):
            weight.mul_(0.5)

    for options in ({"rules": {"*.bias": ONE}}, {"init_fn": halve}):
        model = made(with_average, **options)
        assert_same_model(model.average, model.online)

"""Values that exist are kept, and an unrecorded tensor gets only those that are asked for."""

import warnings

import pytest
import torch
import transformers
from torch import nn

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from checkpoint_models import LLAMA, read_tensors, recorded
from torch_models import assert_same_model, drawn, made, refused
from transformer import on_meta

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
NOT_ON_META = "are not on meta.*only_missing=False.*True to keep"
UNIFORM = si.Uniform(-0.25, 0.25)


def uniform(module):
    for weight in module.parameters(recurse=False):
        nn.init.uniform_(weight, -0.25, 0.25)


class Layer(nn.Linear):
    reset_parameters = uniform


def pair():
    return nn.Sequential(Layer(16, 16), Layer(16, 4))


def trained(model):
    for weight in model.parameters():
        weight.data.add_(1)
    return model


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_same_state(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def test_every_function_refuses_an_unrecorded_model_by_default(tmp_path):
    model = on_meta(pair)
    words = "'0.weight', '0.bias', '1.weight', '1.bias': .*deferred.*reset_parameters=True.*init_fn"
    for use in (
        lambda: st.plan(model),
        lambda: st.materialize(model, 0),
        lambda: st.initial_weights(model, 0),
        lambda: st.save_checkpoint(model, 0, tmp_path / "out"),
    ):
        with refused(model, words):
            use()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {"reset_parameters": True},
        {"rules": {"*": UNIFORM}},
        {"init_fn": uniform},
        {"rules": {"1.*": UNIFORM}, "reset_parameters": True},
        {"rules": {"*.bias": UNIFORM}, "init_fn": uniform},
    ],
    ids=" and ".join,
)
def test_an_unrecorded_model_gets_the_values_that_are_asked_for(options, tmp_path):
    model = on_meta(pair)
    expected = {name: drawn(name, UNIFORM, each.shape) for name, each in model.named_parameters()}
    assert [row.name for row in st.plan(model, **options)] == list(expected)
    weights = st.initial_weights(model, 0, **options)
    assert_same_state({name: weights.get_tensor(name) for name in expected}, expected)
    assert_same_state(read_tensors(st.save_checkpoint(model, 0, tmp_path, **options)), expected)
    assert_same_state(st.materialize(model, 0, **options).state_dict(), expected)


def test_init_fn_alone_does_not_bring_in_the_defaults_of_what_it_leaves_out():
    def weights_only(module):
        if isinstance(module, nn.Linear):
            nn.init.ones_(module.weight)

    model = on_meta(pair)
    with refused(model, "nothing initializes all of '0.bias', '1.bias':.*reset_parameters=True"):
        st.materialize(model, 0, init_fn=weights_only)
    st.materialize(model, 0, init_fn=weights_only, reset_parameters=True)
    assert model[1].weight.eq(1).all()
    assert_same_bits(model[1].bias, drawn("1.bias", UNIFORM, 4))


def test_reset_parameters_leaves_recorded_tensors_to_their_recording():
    def build():
        model = pair()
        nn.init.ones_(model[0].weight)
        return model

    model = st.deferred(build)
    model[1] = Layer(16, 4, device="meta")
    with refused(model, "nothing initializes all of '1.weight', '1.bias':"):
        st.materialize(model, 0)
    assert_same_model(st.materialize(model, 0, reset_parameters=True), made(build))


def test_a_failing_reset_parameters_is_a_value_error_that_points_to_deferred():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.empty(3))
            if not self.weight.is_meta:
                self.start = 2
                self.reset_parameters()

        def reset_parameters(self):
            nn.init.constant_(self.weight, self.start)

    model = on_meta(Table)
    with refused(model, "reset_parameters of Table fails.*AttributeError.*deferred"):
        st.materialize(model, 0, reset_parameters=True)
    assert made(Table).weight.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "options",
    [
        {"reset_parameters": True},
        {"rules": {"*": UNIFORM}},
        {"rules": {"*.weight": UNIFORM, "*.bias": UNIFORM}},
        {"init_fn": uniform, "only_missing": True},
    ],
    ids=" and ".join,
)
def test_a_real_backbone_is_kept_beside_a_head_on_meta(options):
    model = nn.Sequential(Layer(16, 16), Layer(16, 4, device="meta"))
    before = copy_of(model[0])
    assert [row.name for row in st.plan(model, **options)] == ["1.weight", "1.bias"]
    st.materialize(model, 0, **options)
    assert_same_state(model[0].state_dict(), before)
    assert_same_bits(model[1].weight, drawn("1.weight", UNIFORM, (4, 16)))


def test_a_real_backbone_that_build_was_given_is_kept():
    backbone = Layer(16, 16)
    before = copy_of(backbone)
    model = made(lambda: nn.Sequential(backbone, Layer(16, 4)))
    assert_same_state(model[0].state_dict(), before)
    assert_same_bits(model[1].weight, drawn("1.weight", UNIFORM, (4, 16)))


@pytest.mark.parametrize("only_missing", [True, False])
def test_init_fn_overwrites_a_real_tensor_only_when_asked(only_missing):
    backbone = Layer(16, 16)
    before = backbone.weight.clone()
    model = st.deferred(lambda: nn.Sequential(backbone, Layer(16, 4)))
    with refused(
        model, "init_fn writes '0.weight', '0.bias'.*only_missing=False.*only_missing=True"
    ):
        st.materialize(model, 0, init_fn=uniform)
    st.materialize(model, 0, init_fn=uniform, only_missing=only_missing)
    new = drawn("0.weight", UNIFORM, (16, 16))
    assert_same_bits(backbone.weight, before if only_missing else new)


def test_a_real_layer_that_plain_code_adds_is_refused_unless_it_is_accepted():
    def with_new_head(model):
        model[1] = Layer(16, 4)
        return model

    for options in ({"only_missing": True}, {"unkeyed": "1.*"}):
        model = with_new_head(st.deferred(pair))
        before = copy_of(model[1])
        with refused(model, r"'1.weight', '1.bias' were added.*deferred\(edit.*only_missing=True"):
            st.materialize(model, 0)
        assert_same_state(st.materialize(model, 0, **options)[1].state_dict(), before)
    first, second = (made(lambda: with_new_head(st.deferred(pair))) for _ in range(2))
    assert_same_model(first, second)


@pytest.mark.parametrize(
    "make", [pair, lambda: trained(made(pair, 1))], ids=["eager", "materialized"]
)
@pytest.mark.parametrize(
    "options",
    [{"reset_parameters": True}, {"rules": {"*": UNIFORM}}, {"init_fn": uniform}],
    ids=" and ".join,
)
def test_a_model_with_nothing_to_write_is_overwritten_only_when_asked(make, options):
    model = make()
    before = copy_of(model)
    with refused(model, f"'0.weight', .* {NOT_ON_META}"):
        st.plan(model, **options)
    with refused(model, f"'0.weight', .* {NOT_ON_META}"):
        st.materialize(model, 0, **options)
    assert_same_state(st.materialize(model, 0, only_missing=True, **options).state_dict(), before)
    assert_same_model(st.materialize(model, 0, only_missing=False, **options), made(pair))


def test_a_pretrained_model_is_not_overwritten(tmp_path):
    trained(st.materialize(recorded(LLAMA), 0)).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with refused(model, f"'model.embed_tokens.weight', .* {NOT_ON_META}"):
        st.materialize(model, 0, reset_parameters=True)


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model[1]], ids=["all", "one"])
def test_memory_from_to_empty_is_never_taken_for_values(part):
    model = st.deferred(pair)
    part(model).to_empty(device="cpu")
    with refused(model, f"'1.weight', '1.bias' {NOT_ON_META}"):
        st.materialize(model, 0)
    assert_same_model(st.materialize(model, 0, only_missing=False), made(pair))


def test_an_unrecorded_model_after_to_empty_needs_both_arguments():
    model = on_meta(pair).to_empty(device="cpu")
    with refused(model, NOT_ON_META):
        st.materialize(model, 0, reset_parameters=True)
    with refused(model, "nothing initializes all of '0.weight'.*reset_parameters=True"):
        st.materialize(model, 0, only_missing=False)
    st.materialize(model, 0, only_missing=False, reset_parameters=True)
    assert_same_model(model, made(pair))


def loaded(assign):
    model = st.deferred(pair) if assign else made(pair)
    model.load_state_dict(pair().state_dict(), assign=assign)
    return model


@pytest.mark.parametrize(
    "make",
    [lambda: trained(made(pair)), lambda: loaded(False), lambda: loaded(True), pair],
    ids=["trained", "loaded after materialize", "loaded in its place", "eager"],
)
def test_save_checkpoint_of_a_real_model_must_be_told_which_weights(make, tmp_path):
    model = make()
    with refused(model, f"'0.weight', .* {NOT_ON_META}"):
        st.save_checkpoint(model, 0, tmp_path / "refused")
    assert not list(tmp_path.iterdir())
    before = copy_of(model)
    own = st.save_checkpoint(model, 0, tmp_path / "own", only_missing=True)
    assert_same_state(read_tensors(own), before)
    assert_same_state(model.state_dict(), before)


def test_save_checkpoint_writes_a_trained_models_initial_weights_when_asked(tmp_path):
    model = trained(made(pair))
    before = copy_of(model)
    st.save_checkpoint(model, 0, tmp_path, only_missing=False)
    assert_same_state(read_tensors(tmp_path), made(pair).state_dict())
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize("assign", [True, False])
def test_save_checkpoint_of_a_partly_loaded_model_has_the_loaded_part(assign, tmp_path):
    model, backbone = st.deferred(pair), Layer(16, 16)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")  # PyTorch's own
        model[0].load_state_dict(backbone.state_dict(), assign=assign)
    expected = made(pair).state_dict() | backbone.state_dict(prefix="0.")
    assert_same_state(read_tensors(st.save_checkpoint(model, 0, tmp_path)), expected)


def test_save_checkpoint_of_a_trained_model_with_a_new_head_has_the_trained_part(tmp_path):
    model = trained(made(pair))
    st.deferred(lambda: model.append(Layer(4, 2)))
    saved = read_tensors(st.save_checkpoint(model, 1, tmp_path))
    assert_same_bits(saved["0.weight"], model[0].weight)
    assert_same_state(saved, st.materialize(model, 1).state_dict())


def cast_in_build():
    return st.deferred(lambda base: nn.Sequential(base, Layer(4, 4)).double(), trained(pair()))


def loaded_without_assign():
    model = st.deferred(lambda: nn.Sequential(pair(), Layer(4, 4)))
    with warnings.catch_warnings(action="ignore"):
        model[0].load_state_dict(trained(pair()).state_dict())
    return model


@pytest.mark.parametrize("make", [cast_in_build, loaded_without_assign])
@pytest.mark.parametrize("only_missing", [None, True])
@pytest.mark.parametrize("options", [{"rules": {"*": UNIFORM}}, {"init_fn": uniform}])
def test_loaded_values_on_the_tape_are_replaced_only_if_asked(make, only_missing, options):
    model = make()
    with pytest.raises(ValueError, match=r"loaded values of '0\.0\.weight'.*only_missing=False"):
        st.materialize(model, 0, only_missing=only_missing, **options)
    assert st.materialize(model, 0, {"1.*": UNIFORM})[0][0].weight.min() >= 0.75
    assert st.materialize(make(), 0, only_missing=False, **options)[0][0].weight.max() <= 0.25


def test_a_part_that_was_emptied_and_then_written_is_not_taken_for_loaded():
    model = st.deferred(pair)
    model[1].to_empty(device="cpu").reset_parameters()
    with pytest.raises(ValueError, match=NOT_ON_META):
        st.materialize(model, 0)
    assert_same_model(st.materialize(model, 0, only_missing=False), made(pair))


def test_an_added_random_scalar_is_not_taken_for_a_constant():
    model = st.deferred(pair)
    model.gate = nn.Parameter(torch.full((1,), 0.37))
    with pytest.raises(ValueError, match="'gate' were added"):
        st.materialize(model, 0)


def test_a_layer_inserted_into_an_unrecorded_model_needs_another_key():
    with torch.device("meta"):
        model, new = nn.Sequential(Layer(4, 4)), Layer(4, 4)
    st.materialize(model, 0, reset_parameters=True).insert(0, new)
    with pytest.raises(ValueError, match=r"'0\.weight'.*would be equal: pass another key"):
        st.materialize(model, 0, reset_parameters=True)
    st.materialize(model, 1, reset_parameters=True)
    assert not torch.equal(model[0].weight, model[1].weight)

"""`initial_weights` gives any part of what `materialize` would, and leaves the model alone."""

import pytest
import torch
from safetensors import safe_open
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardinit as si
import shardinit.torch as st
from fake_ranks import fake_mesh
from torch_models import GPT, Eccentric, made, refused
from torch_oracle import same_bits, tensors

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")


def init_fn(module):
    if isinstance(module, nn.Linear):
        module.weight.data.mul_(3)
        nn.init.normal_(module.weight[1:])
    if isinstance(module, nn.Embedding):
        nn.init.orthogonal_(module.weight)


def assert_gives(weights, model):
    assert weights.keys() == sorted(model.state_dict())
    for name, wanted in tensors(model).items():
        assert same_bits(weights.get_tensor(name), wanted), name


@pytest.mark.parametrize("build", [GPT, Eccentric])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"algorithm": "threefry"},
        {"prefix": "stage.1"},
        {"rules": {"*[pdq].weight": si.Normal()}},
    ],
    ids=str,
)
def test_tensors_equal_those_of_materialize(build, options):
    model = st.deferred(build)
    weights = st.initial_weights(model, 5, **options)
    assert all(each.is_meta for each in model.parameters())
    assert_gives(weights, st.materialize(model, 5, **options))


def test_an_init_fn_reaches_the_weights_and_not_the_model():
    model = st.deferred(GPT)
    weights = st.initial_weights(model, 5, init_fn=init_fn)
    assert_gives(weights, st.materialize(st.deferred(GPT), 5, init_fn=init_fn))
    assert_gives(st.initial_weights(st.deferred(GPT), 5), st.materialize(model, 5))


def test_later_edits_do_not_reach_the_weights():
    source = torch.randn(1024, 512)  # too large to stay in the recording

    def build():
        layer = nn.Linear(512, 1024)
        layer.weight.data.add_(source)
        return layer

    wanted, model = st.materialize(st.deferred(build), 1), st.deferred(build)
    weights = st.initial_weights(model, 1)
    model.weight.data.zero_()
    st.materialize(model, 2)
    assert_gives(weights, wanted)


def test_a_trained_model_gives_what_it_began_with():
    model = st.materialize(st.deferred(GPT), 5)
    for each in model.parameters():
        each.data.fill_(7)
    assert_gives(st.initial_weights(model, 5), st.materialize(st.deferred(GPT), 5))
    assert all((each == 7).all() for each in model.parameters())
    model.bfloat16()
    assert_gives(st.initial_weights(model, 5), st.materialize(st.deferred(GPT), 5).bfloat16())


def partly_loaded():
    model = st.deferred(nn.Linear, 4, 3)
    model.load_state_dict({"bias": torch.ones(3)}, strict=False, assign=True)
    return model


@pytest.mark.parametrize(
    "step",
    [
        lambda model: torch.optim.SGD(model.parameters(), lr=1).step(),
        lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
        lambda model: [each.data.sub_(each.grad) for each in model.parameters()],
    ],
    ids=["SGD", "fused", "data"],
)
def test_training_does_not_reach_a_loaded_tensor_in_weights_that_were_opened_before(step):
    model = partly_loaded()
    weights = st.initial_weights(model, 1)
    bias = weights.get_slice("bias")
    assert_gives(weights, st.materialize(model, 1))
    model(torch.ones(4)).sum().backward()
    step(model)
    assert not model.bias.eq(1).any()
    assert weights.get_tensor("bias").tolist() == bias[:].tolist() == [1, 1, 1]
    assert same_bits(weights.get_tensor("weight"), made(lambda: nn.Linear(4, 3), 1).weight)


def test_after_materialize_a_loaded_tensor_is_not_passed_off_as_initial():
    model = st.materialize(partly_loaded(), 1)
    drawn = model.weight.clone()
    for weight in model.parameters():
        weight.data.add_(1)
    weights = st.initial_weights(model, 1)
    assert same_bits(weights.get_tensor("weight"), drawn)
    with refused(model, "'bias' was loaded.*before materialize, or pass only_missing=True"):
        weights.get_tensor("bias")
    assert_gives(st.initial_weights(model, 1, only_missing=True), model)


def test_a_checkpoint_that_was_loaded_after_materialize_is_not_the_initial_weights():
    model = made(GPT, 5)
    model.load_state_dict(made(GPT, 6).state_dict())
    assert_gives(st.initial_weights(model, 5), made(GPT, 5))


def test_an_eager_model_gives_its_own_or_new_weights_only_when_asked():
    model = nn.Linear(4, 3)
    with refused(model, "'weight', 'bias' are not on meta.*only_missing=False.*True to keep"):
        st.initial_weights(model, 1)
    assert_gives(st.initial_weights(model, 1, only_missing=True), model)
    new = st.initial_weights(model, 1, only_missing=False, reset_parameters=True)
    assert_gives(new, made(lambda: nn.Linear(4, 3), 1))


def test_a_rule_reaches_a_tensor_that_overlaps_its_own():
    def build():
        layer = nn.Linear(4, 6)
        layer.register_buffer("top", layer.weight.data[:2].T)
        return layer

    rules = {"top": si.Uniform(5, 6)}
    model = st.materialize(st.deferred(build), 1, rules)
    assert model.weight[0, 0] >= 5
    assert_gives(st.initial_weights(st.deferred(build), 1, rules), model)


def test_a_sharded_model_gives_global_tensors():
    with fake_mesh(1, 4) as mesh:
        model = fully_shard(st.deferred(GPT), mesh=mesh)
        before = st.initial_weights(model, 5, init_fn=init_fn)
        after = st.initial_weights(st.materialize(model, 5), 5)
    assert_gives(before, st.materialize(st.deferred(GPT), 5, init_fn=init_fn))
    assert_gives(after, st.materialize(st.deferred(GPT), 5))


def test_a_tensor_that_is_known_only_as_a_shard_is_refused_by_name():
    def build():
        layer = nn.Linear(4, 3)
        st.mark_shard(layer.weight, (6, 4), slice(3, 6))
        return layer

    weights = st.initial_weights(st.deferred(build), 1)
    assert weights.get_tensor("bias").shape == (3,)
    with pytest.raises(ValueError, match="'weight' is known only as this rank's shard"):
        weights.get_tensor("weight")


def test_a_part_of_a_model_has_its_own_names_and_the_wholes_values():
    def build():
        return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))

    assert_gives(
        st.initial_weights(st.deferred(build)[1], 1), st.materialize(st.deferred(build), 1)[1]
    )


@pytest.mark.parametrize("initialize", [nn.init.normal_, nn.init.orthogonal_])
def test_slices_follow_numpys_indexing(initialize):
    def build():
        layer = nn.Conv1d(5, 7, 6)
        initialize(layer.weight)
        return layer

    part = st.initial_weights(st.deferred(build), 1).get_slice("weight")
    whole = st.materialize(st.deferred(build), 1).weight.detach().numpy()
    s = slice
    for index in [2, (-1, 0, 3), s(1, 99, 3), (..., s(None, None, -2)), (s(3, 3), None), (s(4), 1)]:
        assert same_bits(part[index], torch.tensor(whole[index].copy())), index
    with pytest.raises(IndexError, match="outside shape"):
        part[7]


def test_a_slice_of_a_tensor_too_large_for_any_memory_is_computed_alone():
    shape = (2**24, 2**22)
    part = st.initial_weights(st.deferred(nn.Embedding, *shape), 1).get_slice("weight")
    wanted = st.mark_shard(torch.empty(2, 5), shape, (slice(-2, None), slice(5)))
    assert same_bits(part[-2:, :5], st.normal_(wanted, key=si.key(1).fold_in("weight")))


def test_the_interface_is_safe_opens(tmp_path):
    model = st.deferred(nn.BatchNorm1d, 3).bfloat16()
    st.save_checkpoint(model, 1, tmp_path)
    with st.initial_weights(model, 1) as ours, safe_open(tmp_path / "model.safetensors", "pt") as f:
        assert ours.keys() == f.keys()
        for name in ours.offset_keys():
            assert ours.get_slice(name).get_shape() == f.get_slice(name).get_shape()
            assert ours.get_slice(name).get_dtype() == f.get_slice(name).get_dtype()
    with pytest.raises(KeyError, match="no tensor 'wieght': the nearest are 'weight'"):
        ours.get_tensor("wieght")

"""Which key a draw in plain code has: only a read that reaches a weight changes it."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_mesh, fake_rank
from torch_models import drawn, refused

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")
SHAPE = (4, 4)
OWN = drawn("0.weight", si.Normal(), SHAPE)
EDITED = drawn("0.weight", si.Normal(), SHAPE, "edit", 1)
BOUND = 3**0.5 * (nn.init.calculate_gain("leaky_relu", 5**0.5) / 2)  # that of nn.Linear
OLD = drawn("0.weight", si.Uniform(-BOUND, BOUND), SHAPE)
TOO_LATE = r"'0\.weight' as it was before it was drawn again.*materialize this first"


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def redrawn(model):
    nn.init.normal_(model[0].weight)
    return model


def run(model):
    return model(torch.zeros(2, 4, device=model[0].weight.device))


STRAY_READS = {
    "a forward pass": run,
    "a backward pass": lambda model: (run(model).sum().backward(), model.zero_grad()),
    "a norm": lambda model: model[0].weight.norm(),
    "a clone": lambda model: model[0].weight.clone(),
    "a changed clone": lambda model: model[0].weight.detach().clone().mul_(2),
    "a cast": lambda model: model[0].weight.half(),
    "a flat vector": lambda model: nn.utils.parameters_to_vector(model.parameters()),
    "a copy of the state": lambda model: copy.deepcopy(model.state_dict()),
    "a copy of the model": copy.deepcopy,
    "a copy of a layer": lambda model: copy.deepcopy(model[0]),
    "a copy that is run": lambda model: run(copy.deepcopy(model)),
    "a log line": lambda model: f"{model} {model[0].weight.shape}",
}


@pytest.mark.parametrize("where", ["plain code", "build"])
@pytest.mark.parametrize("read", STRAY_READS)
def test_a_read_that_reaches_no_weight_changes_no_key(read, where):
    def looked_at(model):
        STRAY_READS[read](model)
        return model

    if where == "build":
        model = st.deferred(lambda: looked_at(layers()))
    else:
        model = looked_at(st.deferred(layers))
    assert_same_bits(st.materialize(redrawn(model), 0)[0].weight, OWN)


def test_a_result_that_is_kept_outside_the_model_changes_no_key():
    model = st.deferred(layers)
    output = run(model)
    assert_same_bits(st.materialize(redrawn(model), 0)[0].weight, OWN)
    assert output.is_meta


@pytest.mark.parametrize(
    ("read", "is_sharded_first"),
    [
        *((read, False) for read in STRAY_READS),
        *((read, True) for read in ("a norm", "a clone", "a copy of the state")),
    ],
)
def test_a_read_on_one_rank_leaves_replicas_equal(read, is_sharded_first):
    for rank in (1, 3):
        with fake_rank(rank, 4):
            names = (f"replicas {rank}", f"shards {rank}")
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
            model = st.deferred(layers)
            if is_sharded_first:
                fully_shard(model, mesh=mesh)
            if rank == 1:
                STRAY_READS[read](model)
            if not is_sharded_first:
                fully_shard(model, mesh=mesh)
            assert_same_bits(st.materialize(redrawn(model), 0)[0].weight.to_local(), OWN[2:])


def test_a_draw_into_the_shard_of_a_replaced_weight_has_the_key_of_the_whole():
    def weight(shard):
        model = st.deferred(layers)
        model[0].weight = nn.Parameter(model[0].weight * 2)
        shard(model)
        with torch.no_grad():
            model[1].weight.copy_(nn.init.normal_(model[0].weight))
        return st.materialize(redrawn(model), 0)[0].weight

    whole = weight(lambda model: None)
    with fake_mesh(1, 2) as mesh:
        assert_same_bits(weight(lambda model: fully_shard(model, mesh=mesh)).to_local(), whole[2:])


def as_a_buffer(model, values):
    model[1].register_buffer("kept", values)
    return lambda: model[1].kept


def as_an_attribute(model, values):
    model[1].kept = values
    return lambda: model[1].kept


def as_a_parameter(model, values):
    model[1].weight = nn.Parameter(values)
    return lambda: model[1].weight


def as_data(model, values):
    model[1].weight.data = values
    return lambda: model[1].weight


def by_a_write(model, values):
    model[1].weight.data.copy_(values)
    return lambda: model[1].weight


WAYS_IN = [as_a_buffer, as_an_attribute, as_a_parameter, as_data, by_a_write]


@pytest.mark.parametrize("enters", ["before the draw", "after the draw"])
@pytest.mark.parametrize("put", WAYS_IN)
def test_a_read_that_reaches_a_weight_gives_the_draw_the_key_of_an_edit(put, enters):
    model = st.deferred(layers)
    values = model[0].weight.detach().clone() * 2
    if enters == "before the draw":
        get = put(model, values)
        redrawn(model)
    else:
        get = put(redrawn(model), values)
    st.materialize(model, 0)
    assert_same_bits(model[0].weight, EDITED)
    assert_same_bits(get(), OLD * 2)


@pytest.mark.parametrize("put", WAYS_IN)
def test_a_read_of_the_new_values_changes_no_key(put):
    model = redrawn(st.deferred(layers))
    get = put(model, model[0].weight.detach() * 2)
    st.materialize(model, 0)
    assert_same_bits(model[0].weight, OWN)
    assert_same_bits(get(), OWN * 2)


def test_the_number_of_an_edit_counts_every_draw():
    model = st.deferred(layers)
    as_a_buffer(model, model[0].weight.detach() * 2)
    st.materialize(redrawn(redrawn(model)), 0)
    assert_same_bits(model[0].weight, drawn("0.weight", si.Normal(), SHAPE, "edit", 2))


def test_a_read_in_build_that_reaches_a_weight_gives_the_draw_the_key_of_an_edit():
    def build():
        model = layers()
        as_a_buffer(model, model[0].weight.detach() * 2)
        return model

    assert_same_bits(st.materialize(redrawn(st.deferred(build)), 0)[0].weight, EDITED)


def test_a_copied_layer_counts_as_a_read():
    model = st.deferred(layers)
    model.append(copy.deepcopy(model[0]))
    st.materialize(redrawn(model), 0)
    assert_same_bits(model[0].weight, EDITED)
    assert_same_bits(model[2].weight, OLD)


each_copy = pytest.mark.parametrize("make", [copy.deepcopy, torch.optim.swa_utils.AveragedModel])


@each_copy
def test_a_copy_of_the_model_counts_as_a_read_once_it_is_materialized(make):
    model = st.deferred(layers)
    average = make(model)
    redrawn(model)
    assert_same_bits(next(st.materialize(average, 0).parameters()), OLD)
    assert_same_bits(st.materialize(model, 0)[0].weight, EDITED)


@each_copy
def test_a_copy_that_one_rank_keeps_changes_no_key_and_cannot_come_later(make):
    model = st.deferred(layers)
    average = make(model)
    assert_same_bits(st.materialize(redrawn(model), 0)[0].weight, OWN)
    with refused(average, TOO_LATE):
        st.materialize(average, 0)


def with_dropout():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout())


@pytest.mark.parametrize("read", [run, lambda model: torch.randn_like(model[0].weight)])
def test_a_draw_that_reaches_no_weight_takes_no_number_from_later_ones(read):
    model = st.deferred(with_dropout)
    read(model)
    model[0].weight.data[2:].normal_()
    expected = drawn("0.weight", si.Normal(), (2, 4), "edit", 1)
    assert_same_bits(st.materialize(model, 0)[0].weight[2:], expected)


def as_an_inserted_copy(model, values):
    del model[1]
    model.insert(1, copy.deepcopy(model[0]))


def as_a_copied_layer(model, values):
    model[1] = copy.deepcopy(model[0])


@pytest.mark.parametrize("put", [*WAYS_IN, as_a_copied_layer, as_an_inserted_copy])
def test_a_stage_that_drops_the_reading_layer_has_the_key_of_the_whole(put):
    stage = st.deferred(layers)
    put(stage, stage[0].weight.detach() * 2)
    del redrawn(stage)[1]
    assert_same_bits(st.materialize(stage, 0)[0].weight, EDITED)


@pytest.mark.parametrize("order", [1, -1], ids=["the drawn one first", "the reader first"])
@pytest.mark.parametrize("put", WAYS_IN)
def test_layers_materialized_one_by_one_have_the_keys_of_the_whole(put, order):
    model = st.deferred(layers)
    get = put(model, model[0].weight.detach() * 2)
    for layer in list(redrawn(model))[::order]:
        st.materialize(layer, 0)
    assert_same_bits(model[0].weight, EDITED)
    assert_same_bits(get(), OLD * 2)


@pytest.mark.parametrize("put", WAYS_IN)
def test_old_values_cannot_enter_once_their_key_has_been_used_again(put):
    model = st.deferred(layers)
    values = model[0].weight.detach() * 2
    assert_same_bits(st.materialize(redrawn(model)[0], 0).weight, OWN)
    with refused(model[0], TOO_LATE):
        put(model, values)
        st.materialize(model[1], 0)
    assert model[1].weight.is_meta


def test_a_draw_inside_a_second_deferred_lets_the_old_values_come_later():
    model = st.deferred(layers)
    get = as_a_buffer(model, model[0].weight.detach() * 2)
    for layer in st.deferred(redrawn, model):
        st.materialize(layer, 0)
    assert_same_bits(model[0].weight, drawn("0.weight", si.Normal(), SHAPE, 1))
    assert_same_bits(get(), OLD * 2)

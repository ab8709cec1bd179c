"""Drawing a materialized model again, from its recording."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_mesh
from processes import run_code
from shardinit.torch._tape._steps import Values
from torch_models import GPT, Eccentric, Holder, assert_same_model, refused

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")


def made(build, key, **options):
    return st.materialize(st.deferred(build), key, **options)


def normalized():
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))


@pytest.mark.parametrize("build", [GPT, Eccentric, normalized])
def test_a_second_draw_is_a_new_model_in_the_same_memory(build):
    model = made(build, 0, init_fn=lambda m: [each.zero_() for each in m.parameters()])
    addresses = [each.data_ptr() for each in model.parameters()]
    assert_same_model(st.materialize(model, 1, only_missing=False), made(build, 1))
    assert addresses == [each.data_ptr() for each in model.parameters()]
    assert_same_model(st.materialize(copy.deepcopy(model), 2, only_missing=False), made(build, 2))


def test_one_layer_is_drawn_again_with_its_names_of_the_whole():
    model = made(GPT, 0)
    st.materialize(model.layers["1"], 1, only_missing=False)
    assert_same_model(model.layers["1"], made(GPT, 1).layers["1"])
    assert_same_model(model.layers["0"], made(GPT, 0).layers["0"])


@pytest.mark.parametrize("is_emptied", [False, True])
def test_a_second_draw_has_the_edits_and_the_shards(is_emptied):
    def edited():
        model = st.deferred(lambda: nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7)))
        nn.init.normal_(model[1].weight)
        model[0].weight.data.mul_(3)
        return nn.SyncBatchNorm.convert_sync_batchnorm(model)

    whole = st.materialize(edited(), 1)
    with fake_mesh(1, 2) as mesh:
        model = fully_shard(edited()[:1] if is_emptied else edited(), mesh=mesh)
        model.to_empty(device="cpu") if is_emptied else st.materialize(model, 0)
        for name, weight in st.materialize(model, 1, only_missing=False).named_parameters():
            assert_same_bits(weight.to_local(), whole.get_parameter(name)[4:])


def test_no_large_real_tensor_is_kept_and_a_second_draw_says_what_needed_it():
    real = torch.randn(1024, 1024)
    model = made(
        lambda: Holder(copied=real * 2, small=real[0] * 2, noisy=real + torch.randn(1024)), 0
    )
    source = weakref.ref(real)
    real = None
    gc.collect()
    held = [
        each.nbytes for each in gc.get_objects() if type(each) is Values and not each.is_released
    ]
    assert source() is None and max(held) < 2**20
    with pytest.raises(ValueError, match=r"'copied' was computed from a large real .*'noisy'"):
        st.materialize(model, 1, only_missing=False)
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"'copied' was computed from a large real .*a rule"):
        st.materialize(model, 1, {"noisy": si.Constant(0)}, only_missing=False)
    assert_same_model(model, before)
    rules = {"noisy": si.Constant(0), "copied": si.Constant(1)}
    st.materialize(model, 1, rules, only_missing=False)
    assert model.copied.eq(1).all() and torch.equal(model.small, before.small)


def test_values_that_were_loaded_in_many_pieces_are_let_go_once_no_copy_needs_them():
    def held():
        gc.collect()
        return sum(e.nbytes for e in gc.get_objects() if type(e) is Values and not e.is_released)

    before, model = held(), st.deferred(nn.Linear, 512, 2048)
    for rows in model.weight.data.chunk(8):
        rows.copy_(torch.ones(256, 512))
    twin, rows = copy.deepcopy(model), None
    assert st.materialize(model, 0).weight.eq(1).all()
    assert st.materialize(twin, 0).weight.eq(1).all()
    assert held() - before <= 2**20


@pytest.mark.parametrize(
    "cure", [{"rules": {"weight": si.Constant(3)}}, {"init_fn": lambda m: m.weight.fill_(3)}]
)
def test_a_real_tensor_does_not_get_the_recording_of_the_one_that_it_replaced(cure):
    layer = st.deferred(nn.Linear, 4, 4)
    layer.weight = nn.Parameter(torch.zeros(4, 4))
    with refused(layer, r"'weight' has replaced the tensor that was recorded.*rule or an init_fn"):
        st.materialize(layer, 0, only_missing=False)
    assert st.materialize(layer, 0, only_missing=False, **cure).weight.eq(3).all()
    assert_same_bits(layer.bias, made(lambda: nn.Linear(4, 4), 0).bias)


def test_a_pickled_model_loads_without_shardinit(tmp_path):
    torch.save(model := made(lambda: nn.Sequential(nn.Linear(4, 4)), 0), tmp_path / "model.pt")
    torch.save(model.state_dict(), saved := io.BytesIO())
    assert b"shardinit" not in saved.getvalue()
    code = f"""
        import sys, torch
        sys.modules["shardinit"] = None
        print(torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)[0].bias.tolist())
    """
    assert run_code(code) == f"{model[0].bias.tolist()}\n"

"""Each tensor lands where the eager code would have put it, with the CPU's bits."""

import contextlib
import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardinit.torch as st
from accelerator import (
    CPU,
    FIRST,
    IS_REAL,
    SECOND,
    TYPE,
    assert_same_values,
    backend,
    devices_of,
    local,
    needs_gpu,
    needs_two,
)
from fake_ranks import fake_rank
from torch_models import Holder, refused

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")


def layers(**options):
    return nn.Sequential(
        nn.Embedding(9, 8, padding_idx=1, **options),
        nn.Linear(8, 8, **options),
        nn.BatchNorm1d(8, **options),
    )


def under(device, build=layers):
    with torch.device(device):
        return build()


def by_method(model, device):
    return getattr(model, torch.device(device).type)()


WAYS = {
    "materialize's argument": lambda d: st.materialize(st.deferred(layers), 0, device=d),
    "a context round materialize": lambda d: under(d, lambda: st.materialize(recorded(), 0)),
    "the constructor's argument": lambda d: st.materialize(st.deferred(layers, device=d), 0),
    "a context in build": lambda d: st.materialize(st.deferred(under, d), 0),
    "a context round deferred": lambda d: st.materialize(under(d, lambda: st.deferred(layers)), 0),
    "to in build": lambda d: st.materialize(st.deferred(lambda: layers().to(d)), 0),
    "its method in build": lambda d: st.materialize(st.deferred(lambda: by_method(layers(), d)), 0),
    "to afterwards": lambda d: st.materialize(st.deferred(layers).to(d), 0),
    "its method afterwards": lambda d: st.materialize(by_method(st.deferred(layers), d), 0),
    "to in a second deferred": lambda d: st.materialize(st.deferred(recorded().to, d), 0),
    "to in init_fn": lambda d: st.materialize(recorded(), 0, init_fn=lambda m: m.to(d)),
    "a copy": lambda d: st.materialize(copy.deepcopy(st.deferred(layers).to(d)), 0),
    "there and back": lambda d: st.materialize(st.deferred(layers, device=d).cpu().to(d), 0),
}


def recorded():
    return under("cpu", lambda: st.deferred(layers))


@pytest.mark.parametrize("way", WAYS)
def test_a_model_lands_on_its_device_with_the_cpus_bits(way):
    model = WAYS[way](TYPE)
    assert set(devices_of(model).values()) == {FIRST}
    assert_same_values(model, WAYS[way]("cpu"))
    assert all(isinstance(each, nn.Parameter) for each in model.parameters())
    assert model(torch.tensor([2, 3]).to(FIRST)).device == FIRST


def weight():
    return torch.randn(4, 4, device=TYPE)


EXPRESSIONS = {
    "no device": lambda: torch.randn(4),
    "a context within a context": lambda: under(TYPE, lambda: under("cpu", lambda: torch.ones(2))),
    "the CPU within a context": lambda: under(TYPE, lambda: torch.ones(2, device="cpu")),
    "NumPy within a context": lambda: under(TYPE, lambda: torch.from_numpy(np.ones(2))),
    "back to the CPU": lambda: weight().cpu(),
    "a move and a cast": lambda: torch.randn(4).to(TYPE, torch.bfloat16),
    "a move of a column": lambda: torch.randn(4, 4)[:, 1].to(TYPE),
    "a move of rows": lambda: torch.randn(4, 4)[1:3].to(TYPE),
    "to a tensor": lambda: torch.randn(4).to(weight()),
    "to a tensor by keyword": lambda: torch.randn(4).to(tensor=weight()),
    "type_as": lambda: torch.ones(4, dtype=torch.int32).type_as(weight()),
    "type_as the CPU": lambda: weight().type_as(torch.ones(1, dtype=torch.float64)),
    "another's device": lambda: torch.zeros(3, device=weight().device),
    "like": lambda: torch.ones_like(weight()),
    "like, on the CPU": lambda: torch.ones_like(weight(), device="cpu"),
    "new_zeros": lambda: weight().new_zeros(2),
    "a scalar from the CPU": lambda: torch.tensor(2.0) * weight(),
    "a copy from the CPU": lambda: weight().copy_(torch.ones(4, 4)),
    "a copy to the CPU": lambda: torch.empty(4, 4).copy_(weight()),
    "block_diag": lambda: torch.block_diag(weight(), weight()),
    "repeat": lambda: weight().repeat(2, 1),
    "a shape that needs values": lambda: torch.ones(3, device=TYPE).nonzero(),
    "a deep copy": lambda: copy.deepcopy(weight()),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_a_tensor_lands_where_it_does_eagerly(name):
    def build():
        tensor = EXPRESSIONS[name]()
        return Holder(tensor=nn.Buffer(tensor), reported=(tensor.device, tensor.get_device()))

    eager, model = build(), st.deferred(build)
    assert model.reported == eager.reported
    assert st.plan(model)[0].device == str(eager.tensor.device)
    assert st.materialize(model, 0).tensor.device == eager.tensor.device


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor([1.0, 2.0], device="cuda"),
        lambda: under("cuda", lambda: torch.tensor([1.0, 2.0])),
        lambda: torch.as_tensor(np.array([1, 2], "f"), device="cuda:0"),
        lambda: torch.ones(1).cuda().new_tensor([1, 2]),
        lambda: torch.arange(1.0, 3.0, device="cuda"),
    ],
)
def test_data_is_recorded_for_cuda(make):
    def build():
        tensor = make()
        assert tensor.is_cuda and not tensor.is_cpu and tensor.type() == "torch.cuda.FloatTensor"
        return Holder(tensor=tensor)

    model = st.deferred(build)
    assert st.plan(model)[0].device == "cuda:0"
    assert st.materialize(model, 0, device="cpu").tensor.tolist() == [1, 2]


@pytest.mark.parametrize("device", [TYPE, "cuda"])
def test_a_move_to_its_own_device_is_no_copy(device):
    def build():
        with torch.device(device):
            model = nn.Linear(4, 4)
            model.extra = nn.Parameter(torch.randn(4)).to(device)
        for same in (device, model.bias.device, model.weight):
            model.bias.data.to(same).add_(1)
        model.bias.data.to(device, copy=True).fill_(-1)
        model.bias.data.cpu().fill_(-1)
        return model

    model = st.deferred(build)
    model.bias.data.to(device).add_(1)
    st.materialize(model, 0, device="cpu")
    assert "extra" in dict(model.named_parameters())
    assert torch.equal(
        model.bias, st.materialize(st.deferred(nn.Linear, 4, 4), 0).bias + 1 + 1 + 1 + 1
    )


@pytest.mark.parametrize("written", ["source", "moved"])
@pytest.mark.parametrize("route", ["build", "plain code", "init_fn"])
def test_a_move_to_another_device_is_a_copy(written, route):
    def move(model):
        model.moved = nn.Buffer(model.source.to(TYPE))

    def write(model):
        getattr(model, written).mul_(2)

    def build():
        model = Holder(source=nn.Buffer(torch.randn(5)))
        if route == "build":
            move(model), write(model)
        return model

    model = st.deferred(build)
    if route != "build":
        move(model)
    if route == "plain code":
        write(model)
    st.materialize(model, 0, init_fn=write if route == "init_fn" else None)
    factor = 2 if written == "moved" else 0.5
    assert torch.equal(model.moved.cpu(), model.source * factor)


@pytest.mark.parametrize(
    "follow",
    [
        lambda model: model[1].to(model[0].weight.device),
        lambda model: model[1].to(device=model[0].weight.device, dtype=torch.float32),
        lambda model: model[1].to(model[0].weight),
        lambda model: [
            setattr(p, "data", p.to(model[0].weight.device)) for p in model.parameters()
        ],
    ],
)
def test_plain_code_can_follow_another_tensors_device(follow):
    model = st.deferred(layers)[:2]
    model[0].to(TYPE)
    follow(model)
    assert set(devices_of(st.materialize(model, 0)).values()) == {FIRST}
    assert_same_values(model, st.materialize(st.deferred(layers)[:2], 0))


def test_real_weights_are_not_dropped_by_a_move_to_a_deferred_tensors_device():
    model, pretrained = st.deferred(layers), nn.Embedding.from_pretrained(torch.ones(2, 2))
    with pytest.raises(ValueError, match="would drop a real module's weights"):
        pretrained.to(model[0].weight.device)
    assert pretrained.weight.all() and pretrained.to("meta").weight.is_meta


def test_a_copy_that_init_fn_makes_after_a_move_is_trained_too():
    def init_fn(module):
        if module is model:
            module.to(TYPE).append(copy.deepcopy(module[1]))

    model = st.deferred(layers)
    st.materialize(model, 0, init_fn=init_fn)
    assert model[3].weight.requires_grad and model[3].weight.device == FIRST
    assert_same_values(model[3], model[1])


def test_a_draw_never_repeats_what_a_moved_copy_has_kept():
    model = st.deferred(lambda: Holder(weight=torch.randn(5)))
    model.old = nn.Buffer(model.weight.detach().to(TYPE))
    nn.init.normal_(model.weight)
    with pytest.raises(ValueError, match=r"'old' is a moved .* that 'weight' had .* clone the"):
        st.materialize(model, 0)


def test_the_source_of_a_move_that_build_keeps_elsewhere_gets_its_values():
    cache = []

    def build():
        cache.append(torch.arange(3.0))
        return Holder(table=nn.Buffer(cache[0].to(TYPE)))

    st.deferred(build)
    assert cache[0].tolist() == [0, 1, 2]


@needs_two
def test_a_device_without_an_index_is_the_one_that_was_current():
    backend.set_device(1)
    try:
        model = st.deferred(lambda: Holder(a=weight(), b=torch.ones(2, device=FIRST)))
    finally:
        backend.set_device(0)
    assert devices_of(st.materialize(model, 0)) == {"a": SECOND, "b": FIRST}


def test_the_argument_of_materialize_overrides_the_model():
    def build():
        return Holder(a=weight(), b=torch.ones(2, device="cpu"))

    for device in (CPU, FIRST):
        assert {each.device for each in st.plan(st.deferred(build), device=device)} == {str(device)}
        model = st.materialize(st.deferred(build), 0, device=device)
        assert set(devices_of(model).values()) == {device}


def test_only_a_cpu_that_the_code_names_holds_against_the_default_device():
    def build():
        model = Holder(weight=torch.randn(3), named=torch.ones(2, device="cpu"))
        model.follows = nn.Buffer(torch.ones(2, device=model.weight.device))
        model.inner = nn.Linear(2, 2, bias=False).to(model.weight.device)
        model.moved = nn.Linear(2, 2, bias=False).cpu()
        model.weight.data.cpu().sum(), model.follows.cpu().tolist()
        model.default = nn.Buffer(torch.ones(2, device=torch.get_default_device()))
        return model

    model = st.deferred(build)
    found = devices_of(under(TYPE, lambda: st.materialize(model, 0)))
    assert [name for name in found if found[name] == CPU] == ["named", "moved.weight"]


def test_the_plan_shows_each_device():
    lines = str(st.plan(st.deferred(lambda: Holder(a=weight(), b=torch.ones(2))))).splitlines()
    assert "device" in lines[0] and str(FIRST) in lines[1] and "cpu" in lines[2]


PINNED = [
    lambda: torch.randn(4, pin_memory=True),
    lambda: torch.randn(4).pin_memory(),
    lambda: torch.tensor([1.0], pin_memory=True),
]


@pytest.mark.parametrize("make", PINNED)
def test_pinned_memory_stays_pinned(make, monkeypatch):
    def build():
        pinned = make()
        assert pinned.is_pinned() and pinned.pin_memory() is pinned and not (pinned * 2).is_pinned()
        return Holder(pinned=nn.Buffer(pinned), other=nn.Buffer(pinned * 2))

    model, asked, allocate = st.deferred(build), [], torch.empty_strided

    def noting(*layout, pin_memory, **options):
        asked.append(pin_memory)
        return allocate(*layout, pin_memory=pin_memory and IS_REAL, **options)

    monkeypatch.setattr(torch, "empty_strided", noting)
    st.materialize(model, 0)
    assert asked == [True, False] and model.pinned.is_cpu
    assert not IS_REAL or (model.pinned.is_pinned() and not model.other.is_pinned())


@contextlib.contextmanager
def mesh_on_the_device():
    with fake_rank(1, 2):
        yield init_device_mesh(TYPE, (2,))


def sharded_on_the_cpu(shard):
    with fake_rank(1, 2):
        model = st.deferred(layers)
        shard(model, init_device_mesh("cpu", (2,)))
        return st.materialize(model, 0)


def tensor_parallel(model, mesh):
    parallelize_module(model, mesh, {"1": ColwiseParallel()})


def fsdp(model, mesh, **options):
    fully_shard(model, mesh=mesh, **options)


@pytest.mark.parametrize("shard", [fsdp, tensor_parallel])
@pytest.mark.parametrize("built_on", [None, "cpu", TYPE])
def test_shards_land_on_their_meshs_device(shard, built_on):
    with mesh_on_the_device() as mesh:
        model = st.deferred(layers, device=built_on)
        shard(model, mesh)
        found = devices_of(st.materialize(model, 0))
    stays = built_on == "cpu" and shard is tensor_parallel
    assert found == {name: CPU if stays and name[0] != "1" else FIRST for name in found}
    assert_same_values(model, sharded_on_the_cpu(shard))


@pytest.mark.parametrize("device", [None, TYPE])
@pytest.mark.parametrize("is_recorded", [True, False])
def test_fsdp2_offloads_its_shards_and_not_its_buffers(device, is_recorded):
    with mesh_on_the_device() as mesh:
        model = st.deferred(layers) if is_recorded else under("meta")
        fsdp(model, mesh, offload_policy=CPUOffloadPolicy(pin_memory=IS_REAL))
        st.materialize(model, 0, device=device, reset_parameters=not is_recorded)
    assert {local(each).device for each in model.parameters()} == {CPU}
    assert not IS_REAL or all(local(each).is_pinned() for each in model.parameters())
    assert {each.device for each in model.buffers()} == {FIRST}
    assert_same_values(model, sharded_on_the_cpu(fsdp))


MOVED_SHARD = "moving the sharded '1.weight'.*write to the tensor itself"


def test_an_offloaded_shard_is_on_the_cpu_for_plain_code_too():
    with mesh_on_the_device() as mesh:
        model = st.deferred(layers)
        fsdp(model, mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
        model[1].bias.data.to_local().cpu().zero_()
        with refused(model, MOVED_SHARD):
            model[1].weight.data.cpu().zero_()
        model[1].weight.data.zero_()
        st.materialize(model, 0)
    assert not local(model[1].bias).any() and not local(model[1].weight).any()


def test_a_model_can_be_sharded_inside_build():
    with mesh_on_the_device() as mesh:
        model = st.materialize(st.deferred(lambda: fully_shard(layers(), mesh=mesh)), 0)
    assert set(devices_of(model).values()) == {FIRST}
    assert_same_values(model, sharded_on_the_cpu(fsdp))


def test_parts_of_one_tensor_are_moved_and_drawn_as_on_the_cpu():
    def build(device):
        first, second = torch.empty(4, 8).chunk(2)
        model = Holder(a=first, b=second).to(device)
        nn.init.normal_(model.a), nn.init.uniform_(model.b)
        return model

    assert_same_values(*(st.materialize(st.deferred(build, each), 0) for each in (TYPE, "cpu")))


def test_a_sharded_model_can_be_moved():
    with mesh_on_the_device() as mesh:
        model = st.deferred(layers)
        fsdp(model, mesh)
        st.materialize(model.to(TYPE).cpu(), 0)
    assert set(devices_of(model).values()) == {CPU}
    assert_same_values(model, sharded_on_the_cpu(fsdp))


def test_a_write_through_a_shards_own_device_is_kept_in_init_fn_and_refused_in_plain_code():
    def init_fn(module):
        if isinstance(module, nn.Linear):
            assert module.bias.device == FIRST
            module.bias.data.to(module.bias.device).zero_()

    with mesh_on_the_device() as mesh:
        model = st.deferred(layers)
        fsdp(model, mesh)
        with refused(model, MOVED_SHARD):
            model[1].weight.data.to(TYPE).zero_()
        model[1].weight.data.zero_()
        st.materialize(model, 0, init_fn=init_fn)
    assert not local(model[1].bias).cpu().any() and not local(model[1].weight).cpu().any()


def base_on(device):
    return st.materialize(st.deferred(layers), 1, device=device)


def with_lora(base):
    peft = pytest.importorskip("peft")  # An offline GPU machine may lack it.
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["1"]))


def lora_on_meta(device):
    model = base_on(device)
    model[1].adapter = nn.Linear(8, 2, device="meta")
    with refused(model, "'1.adapter.bias': it was not recorded.*reset_parameters=True"):
        st.materialize(model, 0, only_missing=True)
    return st.materialize(model, 0, only_missing=True, reset_parameters=True)


def lora_on_loaded_weights(device):
    model = st.deferred(lambda: with_lora(layers()))
    loaded = {k: v for k, v in with_lora(base_on("cpu")).state_dict().items() if "lora" not in k}
    model.load_state_dict({k: v.to(device) for k, v in loaded.items()}, strict=False, assign=True)
    return st.materialize(model, 0)


ADAPTERS = {
    "a real base": lambda d: st.materialize(st.deferred(with_lora, base_on(d)), 0),
    "a deferred base": lambda d: st.materialize(st.deferred(with_lora, recorded().to(d)), 0),
    "built on meta": lora_on_meta,
    "a base that is loaded afterwards": lora_on_loaded_weights,
}


@pytest.mark.parametrize("way", ADAPTERS)
def test_adapters_land_beside_their_base(way):
    model = ADAPTERS[way](TYPE)
    assert set(devices_of(model).values()) == {FIRST}
    assert_same_values(model, ADAPTERS[way]("cpu"))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_on_cuda_follows_the_key(kind):
    model = st.materialize(st.deferred(lambda: kind(4, 4).cuda()), 5, device="cpu")
    assert_same_values(model, st.materialize(st.deferred(kind, 4, 4), 5))


@needs_gpu
@pytest.mark.filterwarnings("error:RNN module weights are not part")
def test_a_recurrent_layer_has_cudnns_layout():
    model = st.materialize(st.deferred(lambda: nn.LSTM(4, 4).cuda()), 5)
    model(torch.ones(2, 1, 4, device="cuda"))
    assert_same_values(model, st.materialize(st.deferred(nn.LSTM, 4, 4), 5))


def test_a_model_is_drawn_again_where_it_is():
    model = st.materialize(st.deferred(layers, device=TYPE), 0)
    st.materialize(model, 1, only_missing=False)
    assert set(devices_of(model).values()) == {FIRST}
    assert_same_values(model, base_on("cpu"))


def test_views_and_ties_stay_on_the_device():
    def build():
        model = Holder(weight=weight())
        model.tied, model.row = model.weight, nn.Buffer(model.weight.data[1])
        return model

    model = st.materialize(st.deferred(build), 0)
    model.weight.data.fill_(3)
    assert model.tied is model.weight and model.row.cpu().tolist() == [3] * 4


@pytest.mark.parametrize("device", [CPU, TYPE])
def test_a_factory_writes_to_its_out_argument(device):
    def build():
        layer = nn.Linear(3, 4, device=device)
        torch.ones(4, device=device, out=layer.bias.data)
        with torch.device(device):
            torch.arange(3.0, out=layer.weight.data[1])
        return layer

    layer = st.materialize(st.deferred(build), 0)
    assert layer.bias.device.type == torch.device(device).type
    assert layer.bias.cpu().tolist() == [1] * 4 and layer.weight.cpu()[1].tolist() == [0, 1, 2]

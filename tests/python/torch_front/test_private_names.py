"""A private name of PyTorch that moves is an error, and never other weights."""

import inspect
import operator
import pkgutil
import re
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardinit.torch as st
from fake_ranks import fake_mesh
from shardinit.torch import _compat
from shardinit.torch._compat import _frames
from shardinit.torch._model import _probe
from torch_models import refused


class Hiding:
    """PyTorch, without the attribute at one path."""

    def __init__(self, thing, path):
        self.thing, (self.first, _, self.rest) = thing, path.partition(".")

    def __getattr__(self, name):
        if name == self.first and not self.rest:
            raise AttributeError(name)
        found = getattr(self.thing, name)
        return Hiding(found, self.rest) if name == self.first else found


def test_each_missing_name_is_named(monkeypatch):
    for name in _compat.PRIVATE_NAMES:
        operator.attrgetter(name)(torch)
        monkeypatch.setattr(_compat, "torch", Hiding(torch, name))
        with pytest.raises(ImportError, match=re.escape(f"torch.{name} has moved")):
            _compat.check_private_names()


def test_no_other_module_uses_a_private_name_of_pytorch():
    for path in Path(st.__file__).parent.rglob("*.py"):
        if path.parent.name != "_compat":
            assert not re.search(
                r"\b(?<!\.)(torch|T|aten)(\.[a-z]\w*)*\._(?!_)", path.read_text()
            ), path


@pytest.mark.parametrize("wrap", [checkpoint_wrapper, torch.compile])
def test_a_wrapper_that_holds_its_module_elsewhere_is_refused(wrap):
    wrapper = wrap(st.deferred(nn.Linear, 2, 2))
    (name,) = wrapper._modules
    wrapper._modules["_moved"] = wrapper._modules.pop(name)
    with pytest.raises(ImportError, match=f"does not support PyTorch .* has no {name}"):
        st.materialize(wrapper, 0)


def test_a_scatter_that_is_not_recognized_is_refused(monkeypatch):
    monkeypatch.setattr(_frames, "skipped_scatter", lambda frame: None)
    with fake_mesh(0, 2) as mesh:
        layer = parallelize_module(st.deferred(nn.Linear, 4, 4), mesh, ColwiseParallel())
        with pytest.raises(ValueError, match="nothing initializes all of 'weight'"):
            st.materialize(layer, 0)


FSDP, DTENSOR = "torch.distributed.fsdp._fully_shard", "torch.distributed.tensor"
# The functions whose frames are looked for, with the locals that are read there.
WATCHED = {
    "torch._tensor:Tensor._reduce_ex_internal": [],
    "torch.nn.modules.rnn:RNNBase.flatten_parameters": [],
    f"{FSDP}._fsdp_init:_move_states_to_device": ["device"],
    f"{FSDP}._fsdp_param:FSDPParam._init_sharded_param": ["padded_sharded_param"],
    f"{DTENSOR}._api:distribute_tensor": ["device_mesh"],
    f"{DTENSOR}._api:DTensor.from_local": ["device_mesh"],
    f"{DTENSOR}._collective_utils:mesh_scatter": ["scatter_list", "mesh", "mesh_dim"],
    f"{DTENSOR}._redistribute:redistribute_local_tensor": [],
    f"{DTENSOR}.placement_types:Shard._shard_tensor": ["scatter_list", "mesh", "mesh_dim"],
}


def rename(patch, path, local=None):
    """Gives a function, or one of its locals, another name. It does what it did."""
    function = inspect.unwrap(pkgutil.resolve_name(path))
    code = function.__code__
    if local is None:
        code = code.replace(co_name="renamed")
    else:
        names = {
            field: tuple("renamed" if name == local else name for name in getattr(code, field))
            for field in ("co_varnames", "co_cellvars")
        }
        code = code.replace(**names)
    patch.setattr(function, "__code__", code)


def assert_unsupported(model, words):
    with pytest.raises(ImportError, match=f"does not support PyTorch .*{words}"):
        st.deferred(nn.Linear, 2, 2)
    with refused(model, f"does not support PyTorch .*{words}", ImportError):
        st.materialize(model, 0)


@pytest.mark.parametrize(
    ("path", "local"), [(path, name) for path, names in WATCHED.items() for name in (None, *names)]
)
def test_a_watched_function_or_local_with_another_name_is_refused(path, local, monkeypatch):
    model = st.deferred(nn.Linear, 2, 2)
    rename(monkeypatch, path, local)
    assert_unsupported(model, f"{re.escape(path)} has changed")


@pytest.mark.parametrize("path", WATCHED)
def test_a_watched_function_that_is_gone_is_refused(path, monkeypatch):
    model = st.deferred(nn.Linear, 2, 2)
    owner, name = re.fullmatch(r"(.*)[:.](\w+)", path).groups()
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    assert_unsupported(model, f"{re.escape(path)} has moved")


def bypass(patch, name):
    """Has `nn.init` call a twin of one of its helpers."""
    helper = inspect.unwrap(getattr(nn.init, name))
    twin = types.FunctionType(helper.__code__, helper.__globals__, argdefs=helper.__defaults__)
    patch.setattr(nn.init, name, twin)


def move_the_tests_for_meta(patch):
    """PyTorch 2.10's `nn.init` has none, so there one is added, outside that module."""
    if "is_meta" in inspect.getsource(nn.init):
        patch.setattr(nn.init, "__name__", "torch.nn._init")
    else:
        dirac_ = nn.init.dirac_
        patch.setattr(
            nn.init, "dirac_", lambda weight: weight if weight.is_meta else dirac_(weight)
        )


CHANGES = {
    "trunc_normal_": lambda patch: bypass(patch, "_no_grad_trunc_normal_"),
    "both fans": lambda patch: bypass(patch, "_calculate_fan_in_and_fan_out"),
    "get_default_device": lambda patch: rename(patch, "torch:get_default_device"),
    "Module._apply": lambda patch: rename(patch, "torch.nn:Module._apply"),
    "Module.to": lambda patch: rename(patch, "torch.nn:Module.to"),
    "a local of Module.to": lambda patch: rename(patch, "torch.nn:Module.to", "args"),
    "the module of nn.init": move_the_tests_for_meta,
    "a forward pass": lambda patch: [
        rename(patch, path)
        for path in ("torch.nn:Module._call_impl", f"{_probe.__name__}:_Layer.forward")
    ],
}


@pytest.fixture
def first_call():
    """PyTorch is tried once in a process."""
    _probe._try_once.cache_clear()
    yield
    _probe._try_once.cache_clear()


@pytest.mark.usefixtures("first_call")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_shows_only_in_its_effect_is_refused_at_each_call(change):
    with pytest.MonkeyPatch.context() as patch:
        CHANGES[change](patch)
        for _ in range(2):
            with pytest.raises(ImportError, match="does not support PyTorch"):
                st.deferred(nn.Linear, 2, 2)
    assert st.deferred(nn.Linear, 2, 2).weight.is_meta


@pytest.mark.parametrize(
    "path",
    [
        f"{FSDP}._fsdp_param:FSDPParam.reset_sharded_param",
        f"{FSDP}._fsdp_param_group:FSDPParamGroup.lazy_init",
    ],
)
def test_a_function_that_only_improves_a_message_may_have_another_name(path, monkeypatch):
    expected = st.materialize(st.deferred(nn.Linear, 4, 4), 0).weight
    rename(monkeypatch, path)
    with fake_mesh(0, 1) as mesh:
        layer = fully_shard(st.deferred(nn.Linear, 4, 4), mesh=mesh)
        with pytest.raises(RuntimeError, match="materialize"):
            layer(torch.ones(4))
        assert torch.equal(st.materialize(layer, 0).weight.to_local(), expected)

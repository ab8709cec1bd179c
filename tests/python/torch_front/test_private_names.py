"""A private name of PyTorch that moves is an error, and never other weights."""

import operator
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardinit.torch as st
from fake_ranks import fake_mesh
from shardinit.torch import _compat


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
        if path.name != "_compat.py":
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
    monkeypatch.setattr(_compat, "skipped_scatter", lambda frame: None)
    with fake_mesh(0, 2) as mesh:
        layer = parallelize_module(st.deferred(nn.Linear, 4, 4), mesh, ColwiseParallel())
        with pytest.raises(ValueError, match="nothing initializes all of 'weight'"):
            st.materialize(layer, 0)

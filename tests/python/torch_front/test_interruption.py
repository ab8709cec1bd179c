"""Ctrl-C between any two lines leaves PyTorch and the model usable."""

import gc
import sys

import pytest
import torch
from torch import nn

import shardinit.torch as st
from torch_models import assert_same_model

# A prime, so that runs do not all stop at the same place of a loop.
STRIDE = 37


def build():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    nn.init.trunc_normal_(model[1].weight)
    model.row = model[0].weight.data[0]
    return model


def double(module):
    for weight in module.parameters(recurse=False):
        weight.mul_(2)


def interrupted(call, line):
    """Whether the call came as far as that line of Python, counted from its start."""
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        if count == line and event == "line":
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return count >= line


def assert_pytorch_is_as_it_was():
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled() and gc.isenabled()
    layer = nn.Linear(2, 2)
    layer(torch.ones(2)).sum().backward()
    assert layer.bias.grad.tolist() == [1, 1]
    assert torch.empty(1, device="meta").is_meta


class TestInterrupts:
    @pytest.fixture(autouse=True)
    def drop_unraisable(self, monkeypatch):
        """Python cannot raise inside a weak reference's callback. pytest would keep that error,
        and with it the frames and tensors of the build."""
        monkeypatch.setattr(sys, "unraisablehook", lambda error: None)

    def test_in_deferred(self):
        expected = st.materialize(st.deferred(build), 0)
        line = 1
        while interrupted(lambda: st.deferred(build), line):
            assert_pytorch_is_as_it_was()
            line += STRIDE if line > 200 else 1
        assert line > 1000
        assert_same_model(st.materialize(st.deferred(build), 0), expected)

    def test_in_materialize(self):
        expected = st.materialize(st.deferred(build), 0, init_fn=double)
        line, outcomes = 1, set()
        while True:
            model = st.deferred(build)
            if not interrupted(lambda: st.materialize(model, 0, init_fn=double), line):  # noqa: B023
                break
            assert_pytorch_is_as_it_was()
            (is_meta,) = {each.is_meta for each in (*model.parameters(), model.row)}
            outcomes.add(is_meta)
            if is_meta:
                st.materialize(model, 0, init_fn=double)
            assert_same_model(model, expected)
            assert {type(each) for each in model.parameters()} == {nn.Parameter}
            line += STRIDE if is_meta else 1
        assert outcomes == {True, False}

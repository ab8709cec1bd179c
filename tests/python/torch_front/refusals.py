"""Expects an error that leaves a model as it was."""

import contextlib

import pytest
from torch.distributed.tensor import DTensor


def _state(model):
    state = {}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        state[name] = id(tensor), type(tensor), None if local.is_meta else repr(local.tolist())
    return state


@contextlib.contextmanager
def refused(model, words, kind=ValueError):
    before = _state(model)
    with pytest.raises(kind, match=words) as caught:
        yield caught
    assert _state(model) == before

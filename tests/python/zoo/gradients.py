"""Compares one backward step of a materialized model with that of an eager one."""

import contextlib
import copy
from collections.abc import Mapping
from typing import NamedTuple

import torch

from torch_oracle import same_bits, tensors
from zoo.seeding import one_thread, seeded


class Comparison(NamedTuple):
    faults: list[str]
    why_not: str = ""  # Empty if the gradients were compared.


@torch.no_grad()
def give_values(model, source):
    """In place, so that the tensors keep their hooks."""
    values = tensors(source)
    for name, tensor in tensors(model).items():
        if not same_bits(tensor, values[name]):
            # An expanded tensor's elements can be written only once.
            distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor.data[distinct] = values[name][distinct]


def differentiable(output):
    if isinstance(output, torch.Tensor):
        if output.requires_grad and output.is_floating_point():
            yield output
    elif isinstance(output, Mapping | list | tuple):
        for each in output.values() if isinstance(output, Mapping) else output:
            yield from differentiable(each)


def step(model, arguments):
    """By name, the gradients that one backward step leaves."""
    model.zero_grad()
    with seeded(0), one_thread():
        outputs = list(differentiable(model(**copy.deepcopy(arguments))))
        if not outputs:
            raise ValueError("no output has a gradient")
        # A plain sum of normalized outputs would have no gradient to speak of.
        torch.autograd.backward(outputs, [torch.randn_like(each) for each in outputs])
    return {
        name: each.grad.to_dense()
        for name, each in model.named_parameters()
        if each.grad is not None
    }


def differences(ours, expected):
    if names := sorted(ours.keys() ^ expected.keys()):
        yield f"only one of the models has a gradient for {names[:3]}"
    for name, gradient in expected.items():
        if name in ours and not same_bits(ours[name], gradient):
            yield f"{name} has another gradient"


def compare(model, build, inputs_of):
    """Steps both models with the first inputs that the eager one accepts. This changes `model`."""
    with seeded(0):
        reference = build()
        try:
            candidates = list(inputs_of(reference))
        except Exception as error:
            return Comparison([], f"the rules for inputs do not fit: {error!r:.160}")
    give_values(reference, model)

    rejected, why_not = [], "no inputs to try"
    for arguments in candidates:
        try:
            expected = step(reference, arguments)
            break
        except Exception as error:
            why_not = why_not if rejected else f"{error!r:.160}"
            rejected.append(arguments)
    else:
        return Comparison([], why_not)

    # A call that fails may still change a model, as by a batch norm's statistics.
    for each in rejected:
        with contextlib.suppress(Exception):
            step(model, each)
    try:
        ours = step(model, arguments)
    except Exception as error:
        return Comparison([f"raises {error!r:.160} where the eager model runs"])
    faults = list(differences(ours, expected))
    if faults or any(each.nan_to_num(0, 0, 0).any() for each in expected.values()):
        return Comparison(faults)
    return Comparison([], "every gradient is zero or not finite")

"""Models whose initialization is more than plain draws, for the suite of interfaces."""

import functools
import math
from collections.abc import Callable

import torch
from torch import nn

import shardinit.torch as st

Call = Callable[[], object]
Build = Callable[[], nn.Module]


def orthogonal(count: int = 8, width: int = 2048) -> nn.Module:
    return nn.ParameterList(nn.init.orthogonal_(torch.empty(width, width)) for _ in range(count))


def buffers(draw: Callable[[tuple[int, int]], torch.Tensor]) -> nn.Module:
    model = nn.Module()
    for number in range(4):
        model.register_buffer(f"table{number}", draw((2048, 2048)))
    return model


def truncated_by_hand(shape: tuple[int, int]) -> torch.Tensor:
    sigma, edge = 0.02 / 0.8796257, math.erf(2**0.5)
    values = torch.empty(shape).uniform_(-edge, edge).erfinv_()
    return values.mul_(2**0.5 * sigma).clip_(-2 * sigma, 2 * sigma)


def unit_rows(shape: tuple[int, int]) -> torch.Tensor:
    return nn.functional.normalize(torch.randn(shape), dim=1)


def efficientnet() -> nn.Module:
    import torchvision

    return torchvision.models.efficientnet_b0()


def encodec() -> nn.Module:
    import transformers

    return transformers.EncodecModel(transformers.EncodecConfig())


def int8() -> nn.Module:
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(8)))
    quantize_(model, Int8WeightOnlyConfig())
    return model


def against_eager(build: Build) -> tuple[Call, Call]:
    return lambda: st.materialize(st.deferred(build), 0), build


def slices_against_one_read() -> tuple[Call, Call]:
    model = st.deferred(orthogonal, 1, 1024)

    def read(rows: int) -> object:
        weight = st.initial_weights(model, 0).get_slice("0")
        return [weight[start : start + rows] for start in range(0, 1024, rows)]

    return functools.partial(read, 16), functools.partial(read, 1024)


BUILDS: dict[str, Build] = {
    "8 x orthogonal_, 2048 x 2048": orthogonal,
    "bernoulli_": lambda: buffers(lambda shape: torch.empty(shape).bernoulli_(0.3)),
    "randint": lambda: buffers(lambda shape: torch.randint(1000, shape)),
    "a hand-written truncated normal": lambda: buffers(truncated_by_hand),
    "rows of norm 1": lambda: buffers(unit_rows),
    "EfficientNet-B0": efficientnet,
    "Encodec": encodec,
    "torchao int8": int8,
}

CASES: dict[str, Callable[[], tuple[Call, Call]]] = {
    **{
        f"a recorded model: {label} / eager": functools.partial(against_eager, build)
        for label, build in BUILDS.items()
    },
    "get_slice, 64 slices of an orthogonal weight / one read": slices_against_one_read,
}

"""What one tensor costs in PyTorch and NumPy, beside the stock way: cases for `interfaces.py`.

Each case sets up and returns our call and the stock call. A call that returns a float has timed
itself, because it needs a new model or a new process each time.
"""

import gc
import subprocess
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import nn

import shardinit as si
import shardinit.torch as st

Call = Callable[[], object]


def _seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _layers(count: int = 700) -> nn.Module:
    """Each has two tensors."""
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(count)))


def _on_meta(count: int = 700) -> nn.Module:
    with torch.device("meta"):
        return _layers(count)


def _zero(model: nn.Module) -> None:
    with torch.no_grad():
        for weight in model.to_empty(device="cpu").parameters():
            weight.zero_()


def _sparse() -> tuple[Call, Call]:
    def build() -> nn.Module:
        return nn.ParameterList(nn.init.sparse_(torch.empty(1024, 1024), 0.5) for _ in range(2))

    return lambda: st.materialize(st.deferred(build), 0), build


def _deferred() -> tuple[Call, Call]:
    return lambda: st.deferred(_layers), _on_meta


def _materialize() -> tuple[Call, Call]:
    def ours() -> float:
        model = st.deferred(_layers)
        return _seconds(lambda: st.materialize(model, 0))

    def stock() -> float:
        model = _on_meta()
        return _seconds(lambda: _zero(model))

    return ours, stock


def _layer_by_layer() -> tuple[Call, Call]:
    """The peer is the same call in a small model, so a cost in step with the layers gives 1."""

    def in_model_of(count: int) -> Call:
        def hundred_layers() -> float:
            layers = list(st.deferred(_layers, count).children())
            gc.collect()  # Or Python's one pass over the new model would fall in the first call.
            return _seconds(lambda: [st.materialize(layer, 0) for layer in layers[:100]])

        return hundred_layers

    return in_model_of(30_000), in_model_of(100)


_FIRST_USE = """
import time
start = time.perf_counter()
import torch
imported = time.perf_counter()
import shardinit.torch as st
st.materialize(st.deferred(torch.nn.Linear, 8, 8), 0)
print(time.perf_counter() - imported, imported - start)
"""


def _first_use() -> tuple[Call, Call]:
    def in_a_new_process(position: int) -> float:
        printed = subprocess.check_output([sys.executable, "-c", _FIRST_USE], text=True)
        return float(printed.split()[position])

    return lambda: in_a_new_process(0), lambda: in_a_new_process(1)


def _small_fill() -> tuple[Call, Call]:
    weight = nn.Parameter(torch.empty(8, 8))

    def ours() -> None:
        for key in range(1000):
            st.normal_(weight, std=0.02, key=key)

    def stock() -> None:
        for _ in range(1000):
            nn.init.normal_(weight, std=0.02)

    return ours, stock


def _channels_last() -> tuple[Call, Call]:
    contiguous = torch.zeros(512, 512, 3, 3)
    permuted = contiguous.to(memory_format=torch.channels_last)
    return lambda: st.normal_(permuted, key=0), lambda: st.normal_(contiguous, key=0)


def _large_fill() -> tuple[Call, Call]:
    weight = torch.zeros(4096, 4096, dtype=torch.bfloat16)
    return lambda: st.kaiming_uniform_(weight, key=0), lambda: nn.init.kaiming_uniform_(weight)


def _small_scaled_fill() -> tuple[Call, Call]:
    weights = [nn.Parameter(torch.empty(8, 8))] * 1000
    return (
        lambda: [st.kaiming_uniform_(weight, key=0) for weight in weights],
        lambda: [nn.init.kaiming_uniform_(weight) for weight in weights],
    )


def _numpy_fill(side: int, calls: int, uniform: bool = False) -> tuple[Call, Call]:
    arrays = [np.ones((side, side), "float32")] * calls
    key, generator = si.key(0), np.random.default_rng(0)
    dist = si.Uniform() if uniform else si.Normal()
    stock = generator.random if uniform else generator.standard_normal
    return (
        lambda: [si.fill(array, key, dist) for array in arrays],
        lambda: [stock(dtype=np.float32, out=array) for array in arrays],
    )


CASES: dict[str, Callable[[], tuple[Call, Call]]] = {
    "a recorded model: nn.init.sparse_, 2 x 1024 x 1024 / eager": _sparse,
    "deferred, 1,400 small tensors / a meta build": _deferred,
    "materialize, 1,400 small tensors / to_empty and zero_": _materialize,
    "materialize, a layer of 60,000 tensors / of 200": _layer_by_layer,
    "import and first use / importing PyTorch": _first_use,
    "st.normal_, 8 x 8 / nn.init.normal_": _small_fill,
    "st.kaiming_uniform_, 8 x 8 / nn.init's": _small_scaled_fill,
    "st.kaiming_uniform_, 4096 x 4096 bfloat16 / nn.init's": _large_fill,
    "st.normal_, a channels-last 512 x 512 x 3 x 3 / a contiguous one": _channels_last,
    "si.fill, 8 x 8 / NumPy's standard_normal": lambda: _numpy_fill(8, 1000),
    "si.fill, 16 x 16 / NumPy's random": lambda: _numpy_fill(16, 1000, uniform=True),
    "si.fill, 4096 x 4096 / NumPy's standard_normal": lambda: _numpy_fill(4096, 1),
}

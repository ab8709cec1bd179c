"""Summaries, beside the same statistics by PyTorch and a SHA-256: cases for `interfaces.py`.

Our call also fails if resident memory rises by more than the manual allows.
"""

import functools
import hashlib
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import jax
import resident
import safetensors.torch
import torch

import shardinit as si
import shardinit.jax as sj
import shardinit.torch as st

Call = Callable[[], object]
Weights = dict[str, torch.Tensor]

MOST_BYTES = 64 * 2**20


def _stock(tensors: Iterable[torch.Tensor]) -> object:
    """The range tells whether all are finite, so that count is left out."""
    digest, statistics = hashlib.sha256(), []
    for tensor in tensors:
        least, greatest = map(float, tensor.aminmax())
        histogram = tensor.histc(128, least, greatest)
        statistics.append((torch.std_mean(tensor), tensor.count_nonzero(), histogram))
        digest.update(tensor.view(torch.uint8).numpy())
    return digest.hexdigest(), statistics


def _within_memory(summary: Callable[[Any], si.Summary], model: object) -> float:
    _, seconds, rise = resident.measure(lambda: summary(model))
    if rise > MOST_BYTES:
        raise MemoryError(f"the summary took {rise:,} bytes")
    return seconds


def _weights(count: int, side: int, dtype: torch.dtype) -> Weights:
    empty = functools.partial(torch.empty, side, side, dtype=dtype)
    return {f"layers.{i}.weight": st.normal_(empty(), std=0.02, key=i) for i in range(count)}


def _in_pytorch(count: int, side: int, dtype: torch.dtype) -> tuple[Call, Call]:
    weights = _weights(count, side, dtype)
    return lambda: _within_memory(st.summary, weights), lambda: _stock(weights.values())


def _in_jax() -> tuple[Call, Call]:
    weights = _weights(2, 8192, torch.float32)
    tree = {name: jax.numpy.array(weight.numpy()) for name, weight in weights.items()}
    return lambda: _within_memory(sj.summary, tree), lambda: _stock(weights.values())


def _in_a_folder() -> tuple[Call, Call]:
    folder = tempfile.TemporaryDirectory()
    file = f"{folder.name}/model.safetensors"
    safetensors.torch.save_file(_weights(2, 8192, torch.bfloat16), file)
    return (
        lambda: _within_memory(si.summary, folder.name),
        lambda: _stock(safetensors.torch.load_file(file).values()),
    )


CASES: dict[str, Callable[[], tuple[Call, Call]]] = {
    f"{label} / PyTorch and SHA-256": case
    for label, case in {
        "st.summary, 2 x 8192 x 8192": lambda: _in_pytorch(2, 8192, torch.float32),
        "st.summary, the same in bfloat16": lambda: _in_pytorch(2, 8192, torch.bfloat16),
        "st.summary, 1,000 x 64 x 64": lambda: _in_pytorch(1000, 64, torch.float32),
        "sj.summary, 2 x 8192 x 8192": _in_jax,
        "si.summary, a cached checkpoint of those in bfloat16": _in_a_folder,
    }.items()
}

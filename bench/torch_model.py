"""A model of 1.1 billion parameters, from the meta device to truncated normals, on every core."""

import ctypes
import functools
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path

import timing
import torch
from torch import nn

import shardinit.torch as st


def meta_model(dtype: torch.dtype) -> nn.Module:
    width, hidden, kv, vocabulary = 2048, 5632, 256, 32000
    layer = [(width, n) for n in (width, kv, kv, width, hidden, hidden)] + [(hidden, width)]
    shapes = layer * 22 + [(width, vocabulary)] * 2
    return nn.Sequential(
        *(nn.Linear(*shape, bias=False, device="meta", dtype=dtype) for shape in shapes)
    )


def init_fn(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02, a=-0.04, b=0.04)


def resident_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(run: Callable[[], object]) -> tuple[float, int]:
    """Seconds, and how far resident memory rises."""
    # Memory that malloc has kept would hide the peak, and spare the page faults.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    run()
    return time.perf_counter() - start, resident_bytes("VmHWM") - before


def with_uncut_tails(module: nn.Module) -> None:
    """PyTorch at its best: its default bounds cut nothing at this std, so it never draws again."""
    if isinstance(module, nn.Linear):
        nn.init.trunc_normal_(module.weight, std=0.02)


CONTENDERS: dict[str, Callable[[nn.Module], object]] = {
    "st_philox/model": lambda model: st.materialize(model, 0, init_fn=init_fn),
    "torch/model": lambda model: model.to_empty(device="cpu").apply(init_fn),
    "st_philox/uncut": lambda model: st.materialize(model, 0, init_fn=with_uncut_tails),
    "torch/uncut": lambda model: model.to_empty(device="cpu").apply(with_uncut_tails),
}


def main() -> timing.Samples:
    st.materialize(nn.Linear(1024, 1024, device="meta"), 0)  # PyTorch's lazy imports are baseline.
    samples: timing.Samples = {}
    for turn in range(3):
        for dtype in ("float32", "bfloat16"):
            for name, initialize in CONTENDERS.items():
                if name.startswith("torch") and turn > 0:
                    continue  # up to a minute each
                model = meta_model(getattr(torch, dtype))
                seconds, peak = measure(functools.partial(initialize, model))
                samples.setdefault(f"{name}/{dtype}", []).append(seconds)
                weights = sum(each.nbytes for each in model.parameters())
                samples.setdefault(f"{name}/{dtype}/peak", []).append(peak / weights)
                del model
    return samples


if __name__ == "__main__":
    timing.emit(main())

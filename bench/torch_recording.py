"""What recording costs, and how `materialize` grows with a model. Each case is in seconds.

python bench/torch_recording.py models | growth

The 70B Llama is rank 1 of a fake process group under FSDP2, in float32, and sharding is not timed.
The small tensors are the weights and biases of 8 x 8 linear layers.
"""

import gc
import sys
import time
from collections.abc import Callable
from typing import Any

import resident
import timing
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardinit as si
import shardinit.torch as st

Build = Callable[[], nn.Module]
Case = Callable[[], Callable[[], object]]
"""Prepares, and returns what is to be timed."""

RANKS = 1024
SIZES = (1_000, 10_000)


def on_meta(build: Build) -> nn.Module:
    with torch.device("meta"):
        return build()


@torch.no_grad()
def zeroed(model: nn.Module) -> None:
    for weight in model.to_empty(device="cpu").parameters():
        weight.zero_()


def llama(layers: int = 80) -> Build:
    sizes: dict[str, Any] = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": 64, "num_key_value_heads": 8}
    return lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def sharded(model: Any) -> nn.Module:
    mesh = init_device_mesh("cpu", (RANKS,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def small_tensors(count: int) -> Build:
    return lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(count // 2)))


def then(prepare: Callable[[], Any], run: Callable[[Any], object]) -> Case:
    def case() -> Callable[[], object]:
        prepared = prepare()
        return lambda: run(prepared)

    return case


def routes(name: str, build: Build, shard: Callable[[Any], nn.Module]) -> dict[str, Case]:
    def fill(model: nn.Module) -> None:
        st.materialize(model, 0)

    def reset(model: nn.Module) -> None:
        st.materialize(model, 0, reset_parameters=True)

    return {
        f"meta/{name}": lambda: lambda: on_meta(build),
        f"deferred/{name}": lambda: lambda: st.deferred(build),
        f"zeroed/{name}": then(lambda: shard(on_meta(build)), zeroed),
        f"recorded/{name}": then(lambda: shard(st.deferred(build)), fill),
        f"unrecorded/{name}": then(lambda: shard(on_meta(build)), reset),
    }


def awkward(count: int) -> dict[str, Case]:
    """Models with which a search of all rules, writes or sharers would be quadratic."""

    def with_a_rule_each() -> tuple[nn.Module, dict[str, si.Distribution]]:
        model = on_meta(small_tensors(count))
        return model, {name: si.Normal() for name, _ in model.named_parameters()}

    def by_rows(layer: Any) -> None:
        for row in layer.weight:
            row.normal_()

    def on_one_buffer() -> nn.Module:
        model, flat = small_tensors(count)(), torch.empty(count, 64)
        for weight, row in zip(model.parameters(), flat, strict=True):
            weight.data = row[: weight.numel()].view_as(weight)
        return model

    return {
        f"rules/{count}": then(with_a_rule_each, lambda each: st.materialize(each[0], 0, each[1])),
        f"rows/{count}": then(
            lambda: nn.Linear(8, count, device="meta"),
            lambda model: st.materialize(model, 0, init_fn=by_rows, reset_parameters=True),
        ),
        f"flat/{count}": then(
            on_one_buffer,
            lambda model: st.materialize(model, 0, only_missing=False, reset_parameters=True),
        ),
    }


def take_turns(cases: dict[str, Case], rounds: int) -> timing.Samples:
    samples: timing.Samples = {name: [] for name in cases}
    for _ in range(rounds):
        for name, case in cases.items():
            run = case()
            gc.collect()
            start = time.perf_counter()
            run()
            samples[name].append(time.perf_counter() - start)
            del run
    return samples


def models() -> timing.Samples:
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=RANKS)
    take_turns(routes("warm", llama(1), sharded), 1)  # PyTorch's lazy imports are baseline.
    samples = take_turns(routes("70B", llama(), sharded), 3)

    model: Any = sharded(st.deferred(llama()))
    _, _, peak = resident.measure(lambda: st.materialize(model, 0))
    samples["recorded/70B/peak"] = [peak / sum(w.to_local().nbytes for w in model.parameters())]
    return samples


def growth() -> timing.Samples:
    take_turns(routes("warm", small_tensors(2), lambda model: model), 1)
    growing: dict[str, Case] = {}
    for count in SIZES:
        growing |= routes(str(count), small_tensors(count), lambda model: model) | awkward(count)
    samples = take_turns(growing, 3)

    many = routes("100000", small_tensors(100_000), lambda model: model)
    return samples | take_turns(
        {name: many[name] for name in ("zeroed/100000", "recorded/100000")}, 3
    )


if __name__ == "__main__":
    timing.emit({"models": models, "growth": growth}[sys.argv[1]]())

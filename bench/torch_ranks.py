"""One rank of a full-size model in bfloat16 under FSDP2, beside the plain draw of as many elements.

python bench/torch_ranks.py [MODEL...]

It is rank 1 of a fake process group, in fresh memory with the default pages. Recording and sharding
are not timed. One buffer gets huge pages throughout, and separate tensors of a few MB get few, so
page faults are most of what the ratios to one buffer and to the same tensors differ by.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import diffusers
import resident
import timing
import torch
import torch.distributed as dist
import transformers
from tables import WORLD_SIZES
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardinit as si
import shardinit.torch as st

ROUNDS = 3

# The libraries' defaults are the full sizes of the other models.
QWEN3_235B = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
}


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    dist: si.Distribution  # the family that nearly all of its weights are drawn from


def language_model(config: Any) -> Model:
    return Model(
        lambda: transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.get_default_dtype()
        ),
        si.Normal(std=0.02),
    )


MODELS = {
    "DeepSeek-V3": language_model(transformers.DeepseekV3Config()),
    "Qwen3-235B": language_model(transformers.Qwen3MoeConfig(**QWEN3_235B)),
    "gpt-oss-120b": language_model(transformers.GptOssConfig()),
    "Flux": Model(diffusers.FluxTransformer2DModel, si.Uniform(-0.02, 0.02)),
    "Wan": Model(diffusers.WanTransformer3DModel, si.Uniform(-0.02, 0.02)),
}


def built(build: Callable[[], nn.Module]) -> nn.Module:
    torch.set_default_dtype(torch.bfloat16)
    try:
        return st.deferred(build)
    finally:
        torch.set_default_dtype(torch.float32)


def cast(build: Callable[[], nn.Module]) -> nn.Module:
    return st.deferred(build).bfloat16()


@contextlib.contextmanager
def one_rank(world_size: int) -> Iterator[Callable[[nn.Module], nn.Module]]:
    """Gives a function that shards a model as rank 1 has it."""

    def placement(weight: nn.Parameter) -> Shard:
        # With more ranks than experts, the first dimension would leave some ranks nothing.
        return Shard(1 if weight.ndim == 3 and len(weight) < world_size else 0)

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=world_size)
    mesh = init_device_mesh("cpu", (world_size,))
    try:
        yield lambda model: fully_shard(model, mesh=mesh, shard_placement_fn=placement)
    finally:
        dist.destroy_process_group()


def measure(model: nn.Module, dist: si.Distribution) -> dict[str, float]:
    """The plain draws fill fresh memory, as the model does: as one buffer, and tensor by tensor."""
    shapes = [weight.to_local().shape for weight in model.parameters()]  # type: ignore[attr-defined]
    count = sum(shape.numel() for shape in shapes)

    def draw(shapes: Sequence[Sequence[int]]) -> None:
        for tensor in [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes]:
            st.fill_(tensor, 0, dist)

    # The host of a virtual machine takes idle memory back, and is slow to supply it again.
    draw([[count]])
    _, one_buffer, _ = resident.measure(lambda: draw([[count]]))
    _, same_tensors, _ = resident.measure(lambda: draw(shapes))
    _, seconds, peak = resident.measure(lambda: st.materialize(model, 0))
    nbytes = count * torch.bfloat16.itemsize
    return {
        "seconds": seconds,
        "one_buffer": one_buffer,
        "same_tensors": same_tensors,
        "peak": peak / nbytes,
        "bytes": nbytes,
    }


def take_turns(names: Sequence[str], rounds: int) -> timing.Samples:
    samples: timing.Samples = {}
    for name in names:
        build, dist = MODELS[name]
        with one_rank(WORLD_SIZES[name]) as shard:
            for route in (built, cast) * rounds:
                for figure, value in measure(shard(route(build)), dist).items():
                    samples.setdefault(f"{name}/{route.__name__}/{figure}", []).append(value)
    return samples


if __name__ == "__main__":
    timing.emit(take_turns(sys.argv[1:] or list(MODELS), ROUNDS))

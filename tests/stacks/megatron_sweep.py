"""Builds each rank of each layout on a fake process group: megatron_sweep.py ENGINE [KIND...].

ENGINE is the release of Transformer Engine to stand in for, or "none". The shards are put together
as Megatron's checkpoints put them, and must give the checkpoint of one process. Prints a line of
JSON for each kind of model.
"""

import contextlib
import itertools
import json
import logging
import sys
import traceback
import warnings
from collections import defaultdict
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import gpu_libraries
import shardinit as si
import shardinit.torch as st
from bitwise import assert_same_bits
from fake_ranks import fake_rank

KEY = 11


class Layout(NamedTuple):
    tensor: int = 1
    pipeline: int = 1
    virtual: int = 1
    expert: int = 1
    expert_tensor: int = 1

    @property
    def world_size(self):
        return self.pipeline * max(self.tensor, self.expert * self.expert_tensor)

    @property
    def chunks(self):
        return [None] if self.virtual == 1 else range(self.virtual)

    @property
    def sizes(self):
        return {
            "tensor_model_parallel_size": self.tensor,
            "pipeline_model_parallel_size": self.pipeline,
            "virtual_pipeline_model_parallel_size": None if self.virtual == 1 else self.virtual,
            "expert_model_parallel_size": self.expert,
            "expert_tensor_parallel_size": self.expert_tensor,
        }

    def settings(self, on_cpu):
        options = {"use_cpu_initialization": on_cpu, "pipeline_dtype": torch.float32}
        return self.sizes | options


def layouts(make):
    """Every combination of sizes 1 and 2 that Megatron accepts for this kind of model."""
    import megatron_models

    has_experts = "num_moe_experts" in make.keywords
    has_chunks = not (megatron_models.IS_OLD and make.func is megatron_models.hybrid)
    for each in itertools.starmap(Layout, itertools.product((1, 2), repeat=5)):
        if each.virtual == 2 and (each.pipeline == 1 or not has_chunks):
            continue
        if has_experts or (each.expert == 1 and each.expert_tensor == each.tensor):
            yield each


@contextlib.contextmanager
def on_rank(rank, layout):
    from megatron.core import parallel_state, tensor_parallel

    with fake_rank(rank, layout.world_size):
        parallel_state.initialize_model_parallel(create_gloo_process_groups=False, **layout.sizes)
        try:
            tensor_parallel.model_parallel_cuda_manual_seed(0)
            yield
        finally:
            parallel_state.destroy_model_parallel()


def pieces_of(model):
    """What Megatron would save of this rank's model: keys, global shapes, indices and values."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, apply_factories

    entries = model.sharded_state_dict(metadata={"dp_cp_group": dist.group.WORLD})
    apply_factories(entries)
    pieces = [each for each in nested_values(entries) if isinstance(each, ShardedTensor)]
    assert sum(each.data.numel() for each in pieces) >= sum(map(torch.numel, model.parameters()))
    return [(p.key, p.global_shape, index_of(p), p.data.detach()) for p in pieces]


def index_of(piece):
    """Its leading axes, which count layers and experts, are not in its local shape."""
    leading, starts = piece.prepend_axis_num, piece.global_offset
    blocks = zip(starts[leading:], piece.local_shape, strict=True)
    return (*starts[:leading], *(slice(start, start + size) for start, size in blocks))


class Checkpoint:
    """Whole tensors by Megatron's keys. Where two ranks have an element, they must agree."""

    def __init__(self):
        self.tensors, self._filled = {}, {}

    def add(self, pieces):
        for key, shape, index, values in pieces:
            whole = self.tensors.setdefault(key, torch.zeros(shape, dtype=values.dtype))
            filled = self._filled.setdefault(key, torch.zeros(shape, dtype=torch.bool))
            if filled[index].any():
                assert torch.equal(whole[index], values), f"replicas of {key} differ"
            whole[index], filled[index] = values, True

    def assert_equals(self, other):
        assert self.tensors.keys() == other.tensors.keys()
        for key, tensor in self.tensors.items():
            assert self._filled[key].all() and torch.equal(tensor, other.tensors[key]), key
            assert_same_bits(tensor, other.tensors[key])


def checkpoint_of(make, layout, on_cpu):
    checkpoint = Checkpoint()
    for rank in range(layout.world_size):
        with on_rank(rank, layout):
            for chunk in layout.chunks:
                model = st.deferred(make, chunk, layout.settings(on_cpu))
                checkpoint.add(pieces_of(st.materialize(model, KEY, device="cpu")))
    return checkpoint


def is_drawn_in_part(make, layout, on_cpu):
    """On the CPU, `GroupedMLP` draws its own experts at their full width, and keeps a slice."""
    is_fused = make.keywords.get("moe_grouped_gemm") and not make.keywords.get("engine")
    is_gpt = "pattern" not in make.keywords
    return is_fused and is_gpt and on_cpu and layout.expert == layout.expert_tensor == 2


def sweep(make):
    """Megatron draws each whole weight on the CPU, or else each shard on its GPU."""
    passed, faults = 0, defaultdict(list)
    for on_cpu in (True, False):
        alone = None
        for layout in layouts(make):
            if is_drawn_in_part(make, layout, on_cpu):
                with pytest.raises(ValueError, match=r"weight1' is a shard .* same on every rank"):
                    checkpoint_of(make, layout, on_cpu)
                continue
            try:
                checkpoint = checkpoint_of(make, layout, on_cpu)
                alone = alone or checkpoint
                checkpoint.assert_equals(alone)
                passed += 1
            except Exception:
                faults[traceback.format_exc(-6)].append((on_cpu, *layout))
                if alone is None:
                    break
    return {"passed": passed, "faults": faults}


def prepare(engine):
    """The kinds of model by name."""
    gpu_libraries.pretend_to_have_a_gpu()
    if engine != "none":
        gpu_libraries.install(engine)
    warnings.simplefilter("ignore")
    import megatron_models

    logging.disable(logging.WARNING)
    return megatron_models.OWN_LAYERS if engine == "none" else megatron_models.ENGINE_LAYERS


if __name__ == "__main__":
    kinds = prepare(sys.argv[1])
    warnings.simplefilter("error", si.ShardinitWarning)
    for name in sys.argv[2:] or kinds:
        print(json.dumps({"kind": name, **sweep(kinds[name])}), flush=True)

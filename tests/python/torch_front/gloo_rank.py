"""One rank of the tests that need a real process group."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shardinit as si
import shardinit.torch as st
import transformer
from bitwise import assert_same_bits
from torch_models import GPT, Eccentric
from torch_oracle import tensors


def check_placements(mesh, shape, placements):
    """PyTorch's own distribute_tensor says which values belong here."""
    whole = torch.from_numpy(
        si.generate(1, si.VarianceScaling(1, "fan_avg", "normal", 1, 0), shape)
    )
    expected = distribute_tensor(whole, mesh, placements, src_data_rank=None)
    tensor = torch.zeros_like(expected)
    with CommDebugMode() as communication:
        st.xavier_normal_(tensor, key=1)
    assert communication.get_total_counts() == 0
    assert_same_bits(tensor.to_local(), expected.to_local())


def check_tensors(world_size):
    line = init_device_mesh("cpu", (world_size,))
    for shape in ((16, 24), (5, 3), (1, 7)):
        for placement in (Shard(0), Shard(1), Replicate(), _StridedShard(0, split_factor=2)):
            check_placements(line, shape, [placement])

    partial = DTensor.from_local(torch.zeros(4), line, [Partial()])
    if world_size == 1:
        assert_same_bits(st.normal_(partial, key=1).to_local(), si.generate(1, si.Normal(), 4))
    else:
        with pytest.raises(ValueError, match=r"Partial.* a sum over"):
            st.normal_(partial, key=1)
        assert not partial.to_local().any()

    if world_size == 2:
        pair = transformer.on_meta(
            lambda: nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in "ab"))
        )
        st.materialize(fully_shard(pair, mesh=line), 0, reset_parameters=True)
        shards = [half for weight in pair.parameters() for half in weight.full_tensor().chunk(2)]
        assert torch.stack(shards).unique().numel() == 4 * 32

    if world_size == 4:
        strided = _StridedShard(0, split_factor=2)
        square = init_device_mesh("cpu", (2, 2))
        for placements in (
            [Shard(0), Shard(0)],
            [Shard(1), Shard(0)],
            [Replicate(), Shard(1)],
            [strided, Shard(0)],
        ):
            for shape in ((16, 24), (7, 5)):
                check_placements(square, shape, placements)
        check_placements(
            init_device_mesh("cpu", (1, 2, 2)), (16, 24), [Replicate(), strided, Shard(0)]
        )


def sharded_transformer(*meshes):
    return shard(transformer.on_meta(), *meshes)


def shard(model, data_mesh, model_mesh=None):
    for layer in model.layers.values():
        if model_mesh is not None:
            styles = {name: ColwiseParallel() for name in ("wq", "wk", "wv", "up")}
            parallelize_module(
                layer, model_mesh, styles | {name: RowwiseParallel() for name in ("wo", "down")}
            )
        fully_shard(layer, mesh=data_mesh)
    return fully_shard(model, mesh=data_mesh)


def write_parts(module):
    if isinstance(module, transformer.Layer):
        nn.init.trunc_normal_(module.up.weight[5:90:3], std=0.1)
        module.up.weight.data[7] = torch.arange(32.0)
        module.wq.weight.T[3:].mul_(2)
        module.wo.weight.copy_(torch.arange(32.0))
        module.wk.weight.data.normal_().div_(3)


def check_model(*meshes):
    model = st.materialize(sharded_transformer(*meshes), transformer.KEY, transformer.RULES)
    for name, weight in transformer.numpy_weights().items():
        assert_same_bits(model.get_parameter(name).full_tensor(), weight)
    transformer.assert_trains_a_step(model)

    model = sharded_transformer(*meshes)
    options = {"init_fn": write_parts, "reset_parameters": True}
    planned = st.plan(model, **options)
    with CommDebugMode() as communication:
        st.materialize(model, 3, **options)
    assert communication.get_total_counts() == 0
    assert [each.local_shape for each in planned] == [
        p.to_local().shape for p in model.parameters()
    ]
    for name, weight in st.materialize(transformer.on_meta(), 3, **options).named_parameters():
        assert_same_bits(model.get_parameter(name).full_tensor(), weight)


def check_tied_and_uneven(data_mesh, model_mesh):
    def build():
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False), nn.Linear(5, 7))
        model[1].weight = model[0].weight
        return model

    model = transformer.on_meta(build)
    parallelize_module(model[2], model_mesh, ColwiseParallel())
    st.materialize(fully_shard(model, mesh=data_mesh), 3, reset_parameters=True)
    assert model[0].weight is model[1].weight
    whole = st.materialize(transformer.on_meta(build), 3, reset_parameters=True)
    for name, weight in whole.named_parameters():
        assert_same_bits(model.get_parameter(name).full_tensor(), weight)


def check_recording(build, *meshes):
    """With tensor parallelism, FSDP2 and a checkpoint wrapper, against one unsharded process."""
    model = shard(st.deferred(build), *meshes)
    model.layers["1"] = checkpoint_wrapper(model.layers["1"])
    with CommDebugMode() as communication:
        st.materialize(model, 3)
    assert communication.get_total_counts() == 0
    held = tensors(model)
    for name, whole in tensors(st.materialize(st.deferred(build), 3)).items():
        tensor = held[name]
        assert_same_bits(tensor.full_tensor() if isinstance(tensor, DTensor) else tensor, whole)
    transformer.assert_trains_a_step(model)


def check_collectives_inside_init_fn(mesh):
    def init_fn(layer):
        mirrored = layer.weight.full_tensor().flip(0)
        layer.weight.copy_(distribute_tensor(mirrored, mesh, layer.weight.placements))

    layer = st.materialize(fully_shard(st.deferred(nn.Linear, 4, 8), mesh=mesh), 3, init_fn=init_fn)
    whole = st.materialize(st.deferred(nn.Linear, 4, 8), 3)
    assert_same_bits(layer.weight.full_tensor(), whole.weight.flip(0))


def main(rank, world_size, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)
    check_tensors(world_size)
    line = init_device_mesh("cpu", (world_size,))
    check_model(line)
    check_collectives_inside_init_fn(line)
    split = min(world_size, 2)
    grid = init_device_mesh("cpu", (world_size // split, split), mesh_dim_names=("dp", "tp"))
    for build in (GPT, Eccentric):
        check_recording(build, line)
        check_recording(build, grid["dp"], grid["tp"])
    if world_size == 4:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
        check_model(mesh["data"], mesh["model"])
        check_model(mesh)  # HSDP
        check_tied_and_uneven(mesh["data"], mesh["model"])
    dist.barrier()
    dist.destroy_process_group()
    print("checked")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

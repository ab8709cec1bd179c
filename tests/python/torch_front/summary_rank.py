"""One of the four ranks of test_summary.py."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardinit as si
import shardinit.torch as st


def build():
    """Its sizes divide unevenly, and the last bias leaves some ranks empty."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 10), nn.Linear(10, 7), nn.Linear(7, 2))


WHOLE = st.summary(build().state_dict())


def assert_whole(report):
    assert report == WHOLE and not report.findings
    for name, tensor in WHOLE.items():
        assert report[name].std == pytest.approx(tensor.std, rel=1e-12)
        assert report[name].histogram == tensor.histogram


def check_layouts(rank, grid):
    model = parallelize_module(
        build(), grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()}
    )
    assert_whole(st.summary(fully_shard(model, mesh=grid["dp"])))
    assert_whole(st.summary(model.state_dict()))

    model = fully_shard(build(), mesh=grid, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model(torch.ones(6))
    assert_whole(st.summary(model))

    for keeps_parameters in (False, True):
        options = {"use_orig_params": keeps_parameters, "device_id": torch.device("cpu")}
        policy = ModuleWrapPolicy([nn.Linear])
        model = FullyShardedDataParallel(build(), auto_wrap_policy=policy, **options)
        assert_whole(st.summary(model))
        model(torch.ones(6)).sum().backward()
        assert_whole(st.summary(model))

    stage = build()[rank] if rank < 3 else nn.Identity()
    assert_whole(st.summary(stage, prefix=str(rank)))

    index = (slice(None), [slice(rank, None, 4)])
    whole = build()[1].weight.detach()
    marked = st.mark_shard(whole[:, rank::4].clone(), whole.shape, index)
    assert st.summary({"w": marked}) == si.summary({"w": whole.numpy()})


def check_planted_differences(rank, grid):
    model = nn.parallel.DistributedDataParallel(build())
    assert_whole(st.summary(model))
    if rank == 2:
        model.module[1].weight.detach().view(torch.int32)[3, 3] ^= 1
    report = st.summary(model)
    assert report.findings == [
        "replicas disagree: 1.weight (rank 0, rank 1, rank 3 against rank 2)"
    ]
    assert report != WHOLE and list(report.compare(WHOLE)) == ["1.weight"]

    model = fully_shard(build(), mesh=grid)  # Ranks 1 and 3 hold the second half.
    if rank == 3:
        model[0].bias.detach().to_local()[0] = torch.nan
    assert st.summary(model).findings == [
        "non-finite values: 0.bias (1 of 10)",
        "replicas disagree: 0.bias (rank 1 against rank 3)",
    ]
    assert (st.summary(model, group=grid["tp"].get_group()) == WHOLE) == (rank < 2)
    with pytest.raises(ValueError, match="with a group that has them all"):
        st.summary(model, group=grid["dp"].get_group())


def check_that_no_rank_waits_after_an_error(rank):
    with pytest.raises(ValueError if rank == 1 else RuntimeError, match="on the meta device"):
        st.summary(build().to("meta" if rank == 1 else "cpu"))
    with pytest.raises(ValueError, match=r"'w'.* \(1,\) on rank 0, but float32 \(2,\) on rank 1"):
        st.summary({"w": torch.ones(1 + rank)})


def main(rank, world_size, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    check_layouts(rank, grid)
    check_planted_differences(rank, grid)
    check_that_no_rank_waits_after_an_error(rank)
    dist.barrier()
    dist.destroy_process_group()
    print("checked")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

"""One rank of a process group whose other ranks do not exist."""

import contextlib

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextlib.contextmanager
def fake_rank(rank, world_size):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def fake_mesh(rank, world_size):
    """DTensor caches by mesh, so each rank's has a name of its own."""
    with fake_rank(rank, world_size):
        yield init_device_mesh("cpu", (world_size,), mesh_dim_names=(f"rank {rank}",))

"""One rank of those that write a checkpoint together, and then load it."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardinit.torch as st
from torch_models import GPT
from torch_oracle import same_bits


def check_failures_reach_every_rank(rank, root):
    model = st.deferred(GPT)
    with pytest.raises(ValueError, match="rank 1 has another model, key or option"):
        st.save_checkpoint(model, rank, root / "keys")
    with pytest.raises((OSError, RuntimeError), match="not the folder that rank 0 writes to"):
        st.save_checkpoint(model, 3, root / f"own{rank}")
    write = mock.Mock(side_effect=OSError("disk full")) if rank else os.pwrite
    with mock.patch("os.pwrite", write), pytest.raises((OSError, RuntimeError), match="disk full"):
        st.save_checkpoint(model, 3, root / "full", max_shard_size="10KB")
    assert not list(root.glob("*/*.safetensors*"))
    dist.barrier()


def main(rank, world_size, port, root):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)
    check_failures_reach_every_rank(rank, root)
    with mock.patch("os.pwrite", wraps=os.pwrite) as write:
        folder = st.save_checkpoint(st.deferred(GPT), 3, root / "shared", max_shard_size="10KB")
    begun = sum(call.args[2] == 0 for call in write.call_args_list)
    assert 0 < begun < len(list(folder.glob("*.safetensors")))

    mesh = init_device_mesh("cpu", (world_size,))
    state = st.materialize(fully_shard(st.deferred(GPT), mesh=mesh), 4).state_dict()
    dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)))
    for name, wanted in st.materialize(st.deferred(GPT), 3).state_dict().items():
        loaded = state[name]
        assert same_bits(loaded.full_tensor() if hasattr(loaded, "placements") else loaded, wanted)
    dist.barrier()
    dist.destroy_process_group()
    print("checked")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:4]), Path(sys.argv[4]))

"""Trains a Hugging Face Llama from scratch under FSDP2, and resumes if it finds a checkpoint.

torchrun --standalone --nproc-per-node 2 examples/train_fsdp.py CHECKPOINT_FOLDER
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

import shardinit.torch as st

CONFIG = LlamaConfig(
    vocab_size=1024,
    hidden_size=128,
    intermediate_size=384,
    num_hidden_layers=4,
    num_attention_heads=4,
)


def say(*words: object) -> None:
    if dist.get_rank() == 0:
        print(*words, flush=True)


def main(folder: Path) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    # Record the constructor, shard the empty model, and fill this rank's shards.
    model = st.deferred(LlamaForCausalLM, CONFIG)
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    plan = st.plan(model)
    say(f"rank 0 will hold {plan.nbytes:,} bytes")
    st.materialize(model, key=42)
    initial = st.summary(model, plan=plan)
    assert not initial.findings, initial

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    step = 0
    if finished := sorted(folder.glob("step-*/.metadata")):  # dcp.save writes this file last.
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "step": step}
        dcp.load(state, checkpoint_id=finished[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
        step = state["step"]
        say(f"resumed after step {step}")

    # Every rank has the same batch here, so that the loss does not depend on their number.
    tokens = torch.arange(256, device=device).view(4, 64)
    for _ in range(2):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        say(f"step {step}: loss {loss.item():.2f}")

    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "step": step}
    dcp.save(state, checkpoint_id=folder / f"step-{step:06}")
    say(f"digest of the initial weights: {initial.digest}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

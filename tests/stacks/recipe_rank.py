"""One rank of one recipe: recipe_rank.py RANK WORLD_SIZE PORT TITLE FOLDER."""

import operator
import os
import re
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaForCausalLM

import recipes_hugging_face as hugging_face
import recipes_pytorch as pytorch
import recipes_trainers as trainers
import shardinit as si
import shardinit.torch as st
from processes import ROOT
from recipe_checks import KEY

RECIPES = {
    "A meta build with `init_weights`": pytorch.meta_build,
    "Resuming, or starting fresh": pytorch.resuming,
    "Hugging Face Trainer": hugging_face.trainer,
    "accelerate": hugging_face.accelerate,
    "Lightning Trainer": trainers.lightning_trainer,
    "Lightning Fabric": trainers.fabric,
    "A pretrained model with a new head": hugging_face.new_head,
    "PEFT LoRA": hugging_face.lora,
    "A new head under LoRA": hugging_face.lora_with_a_new_head,
    "Growing a vocabulary": hugging_face.vocabulary,
    "An averaged copy": pytorch.averaged,
    "torchao float8": pytorch.float8,
    "torchao quantization-aware training": pytorch.quantization_aware,
    "transformers' tensor and expert parallelism": hugging_face.tensor_and_expert_parallelism,
    "One pipeline stage of a Hugging Face model": pytorch.stage,
    "torchtitan": trainers.torchtitan,
    "OLMo-core": trainers.olmo,
    "NeMo Automodel": trainers.automodel,
    "Megatron-Core": trainers.megatron,
    "DeepSpeed ZeRO-3": trainers.zero3,
    "FSDP1": pytorch.fsdp1,
}


def code_by_title():
    page = (ROOT / "docs/recipes.md").read_text()
    return dict(re.findall(r"^## ([^\n]*)\n.*?```python\n(.*?)```", page, re.MULTILINE | re.DOTALL))


def main(rank, world_size, port, title, folder):
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world_size, LOCAL_SIZE=world_size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    dist.init_process_group("gloo")

    warnings.simplefilter("error", si.ShardinitWarning)

    def run(*results, **names):
        """Returns the variables that `results` names, or else `model`."""
        names = {"st": st, "key": KEY, "fully_shard": fully_shard, "torch": torch} | names
        names["AutoModelForCausalLM"] = AutoModelForCausalLM
        names |= {"LlamaForCausalLM": LlamaForCausalLM, "__name__": "recipe"}
        torch.manual_seed(int(world_size) + int(rank))  # No weight may depend on it.
        with warnings.catch_warnings(action="error", category=si.ShardinitWarning):
            warnings.filterwarnings("error", category=UserWarning, module="recipe")
            exec(code_by_title()[title], names)
        return operator.itemgetter(*results or ["model"])(names)

    torch.save(RECIPES[title](run, Path(folder)), Path(folder, f"{rank}.pt"))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The code of docs/recipes.md, on several ranks and on one. `./dev stacks` runs this."""

from pathlib import Path

import pytest
import torch

from bitwise import assert_same_bits
from processes import run_ranks
from recipe_rank import RECIPES, code_by_title

ON_TWO_AXES = (
    "transformers' tensor and expert parallelism",
    "torchtitan",
    "OLMo-core",
    "NeMo Automodel",
    "Megatron-Core",
)


def test_each_section_of_the_manual_is_run():
    assert code_by_title().keys() == RECIPES.keys()


def weights(title, world_size, folder):
    """What all ranks together hold, by name. Ranks that hold the same name must agree."""
    folder.mkdir()
    script = Path(__file__).with_name("recipe_rank.py")
    run_ranks(script, world_size, title, folder, OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    together = {}
    for rank in range(world_size):
        for name, weight in torch.load(folder / f"{rank}.pt").items():
            assert_same_bits(together.setdefault(name, weight), weight)
    return together


@pytest.mark.parametrize("title", RECIPES)
def test_the_gathered_weights_are_those_of_one_process(title, tmp_path):
    alone = weights(title, 1, tmp_path / "alone")
    several = weights(title, 4 if title in ON_TWO_AXES else 2, tmp_path / "all")
    assert alone.keys() == several.keys() and len(alone) > 10
    for name, weight in alone.items():
        assert_same_bits(several[name], weight)

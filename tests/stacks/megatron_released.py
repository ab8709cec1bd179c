"""Prints the lines of tests/golden_megatron.txt.

A release made them with aliases that renumber layers and experts. Those are refused, and the model
must have the same bits without them.
"""

import hashlib
import re
import warnings

import pytest
import torch

import shardinit as si
import shardinit.torch as st
from megatron_sweep import KEY, Layout, on_rank, prepare


def global_aliases(model, *, for_experts):
    aliases = {}
    for number, layer in enumerate(model.decoder.layers):
        first = getattr(layer.mlp, "local_expert_indices", [0])[0] if for_experts else 0
        for name, _ in layer.named_parameters():
            whole = name
            if match := re.search(r"local_experts\.(\d+)", name):
                whole = name.replace(match[0], f"local_experts.{first + int(match[1])}")
            path = f"decoder.layers.{number}.{name}"
            aliases[path] = f"decoder.layers.{layer.layer_number - 1}.{whole}"
    return aliases


def digest(make, layout, on_cpu, for_experts=True):
    hashed = hashlib.sha256()
    for rank in range(layout.world_size):
        with on_rank(rank, layout):
            model = st.deferred(make, None, layout.settings(on_cpu))
            aliases = global_aliases(model, for_experts=for_experts)
            whole_names = global_aliases(model, for_experts=True)
            if any(name != whole for name, whole in whole_names.items()):
                with pytest.raises(ValueError, match=r"aliases.*remove"):
                    st.materialize(model, KEY, aliases=aliases, device="cpu")
                aliases = None
            for weight in st.materialize(model, KEY, aliases=aliases, device="cpu").parameters():
                hashed.update(weight.detach().view(torch.uint8).numpy())
    return hashed.hexdigest()[:32]


def main():
    prepare("none")
    import megatron_models as models

    warnings.simplefilter("error", si.ShardinitWarning)
    dense = models.kind(models.gpt, **models.GATED, num_query_groups=2)
    experts = models.kind(models.gpt, **models.EXPERTS)
    cases = {
        "dense/tensor": (dense, Layout(tensor=2, expert_tensor=2)),
        "dense/both": (dense, Layout(tensor=2, pipeline=2, expert_tensor=2)),
        "experts/alone": (experts, Layout()),
        "experts/tensor": (experts, Layout(tensor=2, expert_tensor=2)),
        "experts/all": (experts, Layout(tensor=2, pipeline=2, expert=2)),
    }
    for case, (make, layout) in cases.items():
        print(f"{case}/cpu {digest(make, layout, on_cpu=True)}")
        print(f"{case}/gpu {digest(make, layout, on_cpu=False)}")
    # The release gave every rank the same experts here, so this line is not its own.
    print(f"experts/all/cpu {digest(*cases['experts/all'], on_cpu=True, for_experts=False)}")


if __name__ == "__main__":
    main()

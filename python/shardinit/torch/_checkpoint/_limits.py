"""Refuses a config that no model can have, by the field's name and before it costs time or memory.

A constructor given a billion layers never returns, and one given -1 builds a model without any. So
the fields whose names say that they are sizes or counts are checked before the library sees them.
"""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

MOST_TENSORS = 1_000_000
"""Without their scales. Kimi K2, with a trillion parameters, has 70,000."""
MOST_LAYERS = 10_000
_LARGEST_SIZE = 2**48
_DEEPEST_NESTING = 32

_NOT_CONFIGS = ("quantization_config", "label2id", "architectures")
_LAYERS = re.compile(r"(.*_)?(layers?|depths?|blocks|stages|codebooks|quantizers)|layers_per_.*")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_CHOSEN_EXPERTS = ("num_experts_per_tok", "top_k_experts")
_POSITIVE = re.compile(
    r"vocab_size|hidden_size|d_model|n_embd|n_head|n_layer|head_dim|num_hidden_layers"
    r"|num_(attention|key_value)_heads"
)
_NOT_NEGATIVE = re.compile(
    r"(num|n)_(\w+_)?(layers|experts|heads|experts_per_tok)|(\w+_)?(intermediate_size|head_dim)"
    r"|\w+_layers|depth|d_ff|max_position_embeddings|initializer_range"
)
_SIZE = re.compile(r"(num|n|d)_\w+|\w+_(size|dim|rank|embeddings|channels)")


def nesting_error(path: Path | str) -> ValueError:
    return ValueError(
        f"{path} is nested more than {_DEEPEST_NESTING} deep, and no config is: check the file"
    )


def check_nesting(value: object, path: Path | str, depth: int = 0) -> None:
    if depth > _DEEPEST_NESTING:
        raise nesting_error(path)
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            check_nesting(inner, path, depth + 1)


def check_fields(config: Mapping[str, Any], prefix: str = "") -> None:
    """Of a file, before a library has read it."""
    for name, value in config.items():
        if isinstance(value, dict) and name not in _NOT_CONFIGS:
            check_fields(value, f"{prefix}{name}.")
        elif need := _unmet_need(name, value):
            raise ValueError(
                f"the config's {prefix}{name} is {value!r:.80}, and must be {need}: correct it, "
                "in the file or with --set"
            )


def _unmet_need(name: str, value: object) -> str | None:
    if name == "architectures" and value is not None:
        are_names = isinstance(value, list) and all(isinstance(item, str) for item in value)
        return None if are_names else 'a list of class names, such as ["LlamaForCausalLM"]'
    for number in value if isinstance(value, list) else [value]:
        if not isinstance(number, int | float):
            continue
        if isinstance(number, float) and math.isnan(number):
            return "a number"
        if _POSITIVE.fullmatch(name) and number < 1:
            return "at least 1"
        # A list may count layers from the end.
        if _NOT_NEGATIVE.fullmatch(name) and number is value and number < 0:
            return "at least 0"
        if _LAYERS.fullmatch(name) and number > MOST_LAYERS:
            return f"at most {MOST_LAYERS:,}, the limit on layers"
        if name in (*_EXPERTS, "num_labels") and number > MOST_TENSORS:
            return f"at most {MOST_TENSORS:,}"
        if (_SIZE.fullmatch(name) or _POSITIVE.fullmatch(name)) and number > _LARGEST_SIZE:
            return "at most 2^48"
    return None


def check_relations(config: Any, file: Mapping[str, Any], prefix: str = "") -> None:
    """Of a transformers config, which has the defaults too. It builds these, and none can run."""
    spellings = {own: alias for alias, own in config.attribute_map.items() if alias in file}

    def first(*names: str) -> tuple[str, int]:
        for name in names:
            if type(value := vars(config).get(name)) is int:
                return prefix + spellings.get(name, name), value
        return "", 0

    heads_field, heads = first("num_attention_heads")
    groups_field, groups = first("num_key_value_heads")
    if heads and groups and heads != groups and first("kv_lora_rank")[1]:
        raise ValueError(
            f"the config's {groups_field} is {groups}, and latent attention needs as many as "
            f"{heads_field}, which is {heads}: change one with --set"
        )
    if heads and groups and heads % groups:
        raise ValueError(
            f"the config's {heads_field} is {heads}, and must be a multiple of {groups_field}, "
            f"which is {groups}: change one with --set"
        )
    (experts_field, experts), (chosen_field, chosen) = first(*_EXPERTS), first(*_CHOSEN_EXPERTS)
    if 0 < experts < chosen:
        raise ValueError(
            f"the config's {chosen_field} is {chosen}, and must be at most {experts_field}, which "
            f"is {experts}: change one with --set"
        )
    if "n_group" in file and file.get("topk_method") == "noaux_tc":
        _check_groups(first("n_group"), first("topk_group"), (experts_field, experts))
    layers = getattr(config, "num_hidden_layers", 0) if experts else 0
    if type(layers) is int and (count := 3 * layers * experts) > MOST_TENSORS:
        raise ValueError(
            f"the config's {experts_field} is {experts:,}, which in {layers:,} layers makes "
            f"{count:,} tensors, and the limit is {MOST_TENSORS:,}: lower either with --set"
        )
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            check_relations(part, file.get(name) or {}, f"{prefix}{name}.")


def _check_groups(
    groups: tuple[str, int], chosen: tuple[str, int], experts: tuple[str, int]
) -> None:
    """Each is a field's name and value. A router ranks a group by its two best experts."""
    if groups[1] > 1 and experts[1] and (experts[1] % groups[1] or experts[1] < 2 * groups[1]):
        raise ValueError(
            f"the config's {experts[0]} is {experts[1]}, and must be a multiple of {groups[0]}, "
            f"which is {groups[1]}, and at least twice that: --set {groups[0]} and topk_group to 1"
        )
    if 0 < groups[1] < chosen[1]:
        raise ValueError(
            f"the config's {chosen[0]} is {chosen[1]}, and must be at most {groups[0]}, which is "
            f"{groups[1]}: change one with --set"
        )


def check_shared_experts(model: torch.nn.Module, file: Mapping[str, Any]) -> None:
    """For a count or a width of 0, transformers builds empty ones, and an engine may not."""
    for name, weight in model.named_parameters():
        if ".shared_expert" in name and 0 in weight.shape:
            fields = file.get("text_config") or file
            zeros = (
                key for key, n in fields.items() if "shared" in key and (type(n), n) == (int, 0)
            )
            raise ValueError(
                f"the config's {next(zeros, 'size of shared experts')} is 0, which gives the empty "
                f"tensor {name!r}, and engines disagree on whether a checkpoint has it: give it at "
                "least 1 with --set"
            )


def check_count(tensors: int) -> None:
    if tensors > MOST_TENSORS:
        raise ValueError(
            f"the model has over {MOST_TENSORS:,} tensors, which is the limit: give it fewer "
            "layers or experts"
        )


@contextlib.contextmanager
def counting_parameters() -> Iterator[None]:
    """Stops a constructor whose count is in a field of an unusual name."""
    counter = itertools.count(1)
    register = torch.nn.modules.module.register_module_parameter_registration_hook
    with register(lambda *details: check_count(next(counter))):
        yield

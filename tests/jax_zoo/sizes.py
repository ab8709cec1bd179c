"""Shrinks a configuration by what its fields are called, alike for every library."""

import dataclasses
import enum
import re

UNROLLED_DEPTH = 2

# The most that a field may be. The first pattern that matches its name holds.
DEPTH_LIMITS = {
    r"^(base_)?num_(decoder_)?(layers|blocks)$|^(en|de)coder_layers$": UNROLLED_DEPTH,
    # So that both kinds of layer are among the two.
    r"_interval$": UNROLLED_DEPTH,
    r"^first_num_\w+_layers$": 1,
}
WIDTH_LIMITS = {
    r"vocab|^num_embed$": 256,
    r"heads$": 4,
    r"experts_per_tok|top_k": 2,
    r"num_experts$": 8,
    r"head_(dim|size)$|key_size$|projection_dim$|_rank$|per_layer_input(_dim)?$": 16,
    r"(mlp|intermediate|ffn|expert)_(hidden_)?(dim|size)$|ffw_hidden$": 192,
    r"(emb|embed|embedding|hidden)_(dim|size)$|^d_model$": 128,
    r"max_(seq_len|length|\w+_positions)$": 64,
}
LIST_OF_LAYERS = r"(attention|layer)_(types|pattern)$|sparsity_pattern$"


class Size(enum.Enum):
    SMALL = enum.auto()
    # Full size, but with few layers if they are unrolled: stock JAX compiles each of those anew.
    SHALLOW = enum.auto()
    FULL = enum.auto()

    def limits(self, scanned=False):
        if self is Size.SMALL:
            return DEPTH_LIMITS | WIDTH_LIMITS
        return DEPTH_LIMITS if self is Size.SHALLOW and not scanned else {}


def changes(fields, limits):
    """New values for those fields that are over their limits."""
    changed = {}
    for name, value in fields.items():
        limit = next((most for pattern, most in limits.items() if re.search(pattern, name)), None)
        if limit is not None and type(value) is int and value > limit:
            changed[name] = limit
        elif limits and re.search(LIST_OF_LAYERS, name) and value:
            changed[name] = layer_kinds(value)
    return changed


def layer_kinds(layers):
    """A list with an entry for each layer, cut to the depth: its different kinds, in turn."""
    kinds = list(dict.fromkeys(layers))
    return tuple(kinds[index % len(kinds)] for index in range(UNROLLED_DEPTH))


def shrunk(config, limits):
    """A copy of a dataclass within the limits, with the dataclasses that it holds."""
    fields = {
        each.name: getattr(config, each.name) for each in dataclasses.fields(config) if each.init
    }
    changed = changes(fields, limits)
    for name, value in fields.items():
        is_config = dataclasses.is_dataclass(value) and not isinstance(value, type)
        if is_config and (inner := shrunk(value, limits)) is not value:
            changed[name] = inner
    return dataclasses.replace(config, **changed) if changed else config

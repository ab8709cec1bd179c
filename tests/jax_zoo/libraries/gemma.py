"""Gemma: the text model of each generation, at its largest dense size and with experts."""

import dataclasses
import importlib
import re

import jax.numpy as jnp
from jax_zoo import sizes
from jax_zoo.model import Model
from jax_zoo.stubs import anything, stub

TITLE = "Gemma"
DISTRIBUTION = "gemma"

stub("clu tensorflow kauldron.kd dialog")
# The models pass their attention weights through this layer.
layers = importlib.import_module("kauldron.kd").nn = anything("nn")
layers.Identity = lambda: lambda x: x
nn = importlib.import_module("gemma.gm.nn")


def architectures():
    names = [name for name in dir(nn) if re.match(r"Gemma\w+_", name)]

    def width_and_depth(name):
        config = getattr(nn, name).config
        return config.embed_dim, config.num_layers

    largest = {}
    for name in sorted(names, key=width_and_depth):
        has_experts = getattr(getattr(nn, name).config, "enable_moe", False)
        largest[name.split("_")[0], has_experts] = name
    return {name: None if name in largest.values() else "is another size" for name in names}


def model(name, size):
    network = getattr(nn, name)
    encoders = {field: None for field in vars(network.config) if field.endswith("_encoder")}
    config = dataclasses.replace(network.config, **encoders)
    init = network(config=sizes.shrunk(config, size.limits())).init
    return Model(lambda key: init(key, jnp.zeros((1, 8), jnp.int32)))

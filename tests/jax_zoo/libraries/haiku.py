"""Haiku: the image classifiers of `hk.nets`, and of those with one parent class the shallowest."""

import inspect
import re

import haiku as hk
import jax.numpy as jnp
from jax_zoo.model import Model
from jax_zoo.sizes import Size

TITLE = "Haiku"
DISTRIBUTION = "dm-haiku"


def architectures():
    def depth(name):
        return [int(number) for number in re.findall(r"\d+", name)]

    reasons, parents = {}, set()
    for name in sorted(hk.nets.__all__, key=depth):
        network = getattr(hk.nets, name)
        parameters = inspect.signature(network.__init__).parameters
        required = {
            each for each in parameters if parameters[each].default is inspect.Parameter.empty
        }
        if "num_classes" not in parameters or required - {"self", "num_classes"}:
            reasons[name] = "is a part, with no size of its own"
        elif network.__base__ in parents:
            reasons[name] = "is a deeper version of another"
        else:
            reasons[name] = None
            parents.add(network.__base__)
    return reasons


def model(name, size):
    classes, side = (10, 32) if size is Size.SMALL else (1000, 224)

    def forward(images):
        return getattr(hk.nets, name)(num_classes=classes)(images, is_training=True)

    init = hk.transform_with_state(forward).init
    return Model(lambda key: init(key, jnp.zeros((1, side, side, 3))))

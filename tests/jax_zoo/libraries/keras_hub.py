"""keras-hub: the backbone of every causal language model that needs only a transformer's sizes."""

import importlib
import inspect
import os

from jax_zoo import sizes
from jax_zoo.model import Model
from jax_zoo.stubs import stub

TITLE = "keras-hub"
DISTRIBUTION = "keras-hub"

os.environ["KERAS_BACKEND"] = "jax"
stub("kagglehub")
keras = importlib.import_module("keras")
models = importlib.import_module("keras_hub").models

# The presets are downloads, so these are the census's own sizes.
SIZES = {
    "vocabulary_size": 32000,
    "num_layers": 32,
    "hidden_dim": 4096,
    "hidden_size": 4096,
    "intermediate_dim": 14336,
    "num_heads": 32,
    "num_attention_heads": 32,
    "num_query_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "head_size": 128,
    "num_experts": 8,
}


def classes_of(base):
    found = (getattr(models, name) for name in dir(models))
    return {each for each in found if inspect.isclass(each) and issubclass(each, base)} - {base}


def required_arguments(backbone):
    return [
        name
        for name, parameter in inspect.signature(backbone.__init__).parameters.items()
        if parameter.default is parameter.empty and name not in ("self", "kwargs")
    ]


def architectures():
    causal = {task.backbone_cls for task in classes_of(models.CausalLM)}
    reasons = {}
    for backbone in classes_of(models.Backbone):
        if backbone not in causal:
            reason = "is not a causal language model"
        elif not SIZES.keys() >= set(required_arguments(backbone)):
            reason = "needs arguments beyond a transformer's sizes"
        elif "__init__" not in vars(backbone):
            reason = "is another under a new name"
        else:
            reason = None
        reasons[backbone.__name__] = reason
    return dict(sorted(reasons.items()))


def model(name, size):
    backbone = getattr(models, name)
    arguments = {argument: SIZES[argument] for argument in required_arguments(backbone)}
    arguments |= sizes.changes(arguments, size.limits())

    def init(key):
        # Keras takes no key: each initializer gets a seed from Python's generator.
        keras.utils.set_random_seed(0)
        return backbone(**arguments)

    return Model(init, lambda built: [each.value for each in built.variables], eager=True)

"""Levanter: every registered language model, in its default configuration."""

import contextlib
import importlib
import pkgutil

import equinox as eqx
import haliax
import jax
from jax.sharding import AxisType
from jax_zoo import sizes
from jax_zoo.model import DEVICES, Model, mesh_of
from jax_zoo.stubs import stub

TITLE = "Levanter"
DISTRIBUTION = "marin-levanter"

stub("humanfriendly rigging tqdm_loggable git wandb fray finestore tblib")
for module in pkgutil.iter_modules(importlib.import_module("levanter.models").__path__):
    importlib.import_module(f"levanter.models.{module.name}")
CONFIGS = importlib.import_module("levanter.models.lm_model").LmConfig.get_known_choices()
MAPPING = {"embed": "data", "mlp": "model", "heads": "model"}


def architectures():
    return dict.fromkeys(sorted(CONFIGS))


def scans_layers(config):
    shallow = sizes.shrunk(config, sizes.DEPTH_LIMITS)
    built = eqx.filter_eval_shape(shallow.build, haliax.Axis("vocab", 256), key=jax.random.key(0))

    def is_stack(node):
        return isinstance(node, haliax.nn.Stacked)

    return any(map(is_stack, jax.tree.leaves(built, is_leaf=is_stack)))


def model(name, size):
    config = CONFIGS[name]()
    is_explicit = config.requires_explicit_mesh_axes
    axis_type = AxisType.Explicit if is_explicit else AxisType.Auto
    mesh = mesh_of(axis_type, replica=1, data=DEVICES, model=1)

    @contextlib.contextmanager
    def context():
        with jax.set_mesh(mesh), haliax.axis_mapping(MAPPING):
            yield

    def shardings(weights):
        if is_explicit:
            return None  # The model places each weight itself.
        return haliax.partitioning.infer_resource_partitions(weights, MAPPING, mesh=mesh)

    with context():
        config = sizes.shrunk(config, size.limits(scanned=scans_layers(config)))
    vocabulary = haliax.Axis("vocab", 256 if size is sizes.Size.SMALL else 32000)
    return Model(
        lambda key: config.build(vocabulary, key=key),
        lambda built: eqx.filter(built, eqx.is_array),
        shardings=shardings,
        context=context,
    )

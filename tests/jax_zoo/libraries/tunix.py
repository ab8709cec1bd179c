"""Tunix: from each model module, the last dense preset and the last one with experts."""

import importlib
import inspect
from pathlib import Path

import jax
from flax import nnx
from jax_zoo import sizes
from jax_zoo.model import DEVICES, Model, mesh_of
from jax_zoo.stubs import stub

TITLE = "Tunix"
DISTRIBUTION = "google-tunix"

stub("metrax perfetto cloudpickle sqlalchemy kagglehub")
FOLDER = Path(importlib.import_module("tunix").__file__).parent / "models"


def presets():
    """By name: the module, and the function that makes the configuration."""
    found = {}
    for path in sorted(FOLDER.glob("*/model.py")):
        module = importlib.import_module(f"tunix.models.{path.parent.name}.model")
        for name, member in vars(module.ModelConfig).items():
            if isinstance(member, classmethod) and not name.startswith("_"):
                found[f"{path.parent.name}.{name}"] = module, getattr(module.ModelConfig, name)
    return found


def architectures():
    last = {}
    for name, (module, preset) in presets().items():
        last[module, bool(getattr(preset(), "num_experts", None))] = name
    reasons = dict.fromkeys(presets(), "is another size")
    return reasons | {name: why_not_built(name) for name in last.values()}


def why_not_built(name):
    small = model(name, sizes.Size.SMALL)
    try:
        with small.context():
            jax.eval_shape(lambda key: small.weights(small.init(key)), jax.random.key(0))
    except NotImplementedError:
        return "is a preset that Tunix has not implemented"
    return None


def model(name, size):
    module, preset = presets()[name]
    config = sizes.shrunk(preset(), size.limits())
    (network,) = (
        each
        for each in vars(module).values()
        if inspect.isclass(each) and module.BackendMappingMixin in each.__bases__
    )
    mesh = mesh_of(fsdp=DEVICES // 2, tp=2)
    return Model(
        lambda key: network(config, rngs=nnx.Rngs(params=key)),
        nnx.state,
        eager=True,
        shardings=lambda state: nnx.get_named_sharding(state, mesh),
        context=lambda: jax.set_mesh(mesh),
    )

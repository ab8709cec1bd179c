"""MaxText: the decoder blocks that several of its configurations use, each at its deepest."""

import contextlib
import importlib
import typing
from collections import defaultdict
from pathlib import Path

import jax
import yaml
from flax import linen, nnx
from jax_zoo import sizes
from jax_zoo.model import Model
from jax_zoo.stubs import stub

TITLE = "MaxText"
DISTRIBUTION = "maxtext"
FEWEST_CONFIGURATIONS = 4

stub(
    "ml_goodput_measurement pathwaysutils tiktoken librosa google_cloud_mldiagnostics grain "
    "metrax perfetto cloudpickle sqlalchemy kagglehub tunix xprof"
)
pyconfig = importlib.import_module("maxtext.configs.pyconfig")
creation = importlib.import_module("maxtext.utils.model_creation_utils")
FOLDER = Path(pyconfig.__file__).parent
NAMES = typing.get_args(importlib.import_module("maxtext.configs.types").ModelName)
CONFIGURATIONS = {
    path.stem: yaml.safe_load(path.read_text())
    for path in sorted(FOLDER.glob("models/*.yml"))
    if path.stem in NAMES
}


def architectures():
    blocks = defaultdict(list)
    for name, fields in CONFIGURATIONS.items():
        blocks[fields.get("decoder_block")].append(name)
    reasons = {}
    for names in blocks.values():
        deepest = max(
            names, key=lambda name: CONFIGURATIONS[name].get("base_num_decoder_layers", 0)
        )
        reasons |= dict.fromkeys(names, "has the decoder block of another")
        is_common = len(names) >= FEWEST_CONFIGURATIONS
        reasons[deepest] = None if is_common else "has a decoder block that few use"
    return reasons


def model(name, size):
    config = pyconfig.initialize(
        ["", str(FOLDER / "base.yml")],
        model_name=name,
        override_model_config=True,
        run_name="census",
        skip_jax_distributed_system=True,
        enable_checkpointing=False,
        log_config=False,
        **sizes.changes(CONFIGURATIONS[name], size.limits(scanned=True)),
    )
    mesh = creation.maxtext_utils.get_mesh_from_config(config)

    @contextlib.contextmanager
    def context():
        with jax.set_mesh(mesh), linen.logical_axis_rules(config.logical_axis_rules):
            yield

    return Model(
        lambda key: creation.get_nnx_create_model_fn(config, mesh, rng_key=key)(),
        nnx.state,
        shardings=lambda state: creation.sharding.nnx_construct_named_sharding(state, mesh),
        context=context,
    )

"""JAX meshes over the tests' eight CPU devices, and what a compiled program costs."""

import re

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

# `threefry` has the numbers of JAX 0.10. Later releases compute erf_inv differently.
JAX_HAS_OUR_NORMALS = jax.__version_info__ < (0, 12)

COLLECTIVE = re.compile("all-gather|all-reduce|all-to-all|collective-permute")


def mesh_of(shape=(4, 2), kind=AxisType.Auto, order=range(8)):
    devices = np.array(jax.devices("cpu"))[list(order)].reshape(shape)
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(shape)
    return Mesh(devices, tuple("xyz"[: len(shape)]), axis_types=kinds)


def assert_in_place(jitted, *arguments, limit=64 * 1024):
    """The program has our call, next to no temporaries and no collective."""
    compiled = jitted.lower(*arguments).compile()
    text = compiled.as_text()
    assert "shardinit_fill" in text
    assert not COLLECTIVE.search(text)
    assert compiled.memory_analysis().temp_size_in_bytes <= limit

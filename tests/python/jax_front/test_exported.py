"""A program that a release exported runs on this one, with the same bits."""

import jax
import numpy as np
import pytest

import shardinit as si
from bitwise import assert_same_bits
from jax_front.exported import FOLDER, PROGRAMS
from meshes import mesh_of

SEED = 77


def threefry(key, dist, shape):
    return si.generate(key, dist, shape, algorithm="threefry")


EXPECTED = {
    "samplers": lambda key: (
        si.generate(key, si.Normal(), (16, 24)),
        si.generate(key, si.Uniform(-1, 3), (16, 24), "bfloat16"),
        threefry(key, si.TruncatedNormal(), (16, 24)),
    ),
    "model": lambda key: (
        np.stack([threefry(key.fold_in(row), si.Uniform(), (16, 8)) for row in range(8)]),
        (threefry(key.fold_in(9), si.Normal(), (24, 16)) * 0.5).T.astype("bfloat16"),
    ),
}


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_stored_program_has_the_frozen_values(name, is_sharded):
    stored = sorted(FOLDER.glob(f"{name}-*.bin"))
    assert stored
    sharding = jax.NamedSharding(mesh_of(), jax.P("x", "y")) if is_sharded else None
    for file in stored:
        exported = jax.export.deserialize(bytearray(file.read_bytes()))
        assert "shardinit_fill" in exported.mlir_module()
        made = jax.jit(exported.call, out_shardings=sharding)(jax.random.key(SEED))
        for array, expected in zip(made, EXPECTED[name](si.key(SEED)), strict=True):
            assert_same_bits(array, expected)

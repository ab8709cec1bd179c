"""One seed and one set of rules give the same bytes in every framework."""

import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import shardinit.jax as sj
import transformer
from bitwise import assert_same_bits
from meshes import mesh_of
from processes import BUILD, run_ranks

WEIGHTS = transformer.numpy_weights()


def test_cpp_ranks_hold_numpys_bytes(tmp_path):
    for rank in range(4):
        subprocess.run(
            [BUILD / "examples/transformer_rank", "2", "2", str(rank), tmp_path], check=True
        )
        data, model = divmod(rank, 2)
        assert {file.name for file in tmp_path.iterdir()} == set(WEIGHTS)
        for name, whole in WEIGHTS.items():
            kind = name.split(".")[-2]
            if kind in ("wq", "wk", "wv", "up"):
                part = np.split(whole, 4)[2 * model + data]
            elif kind in ("wo", "down"):
                part = np.split(np.split(whole, 2)[data], 2, axis=1)[model]
            else:
                part = whole if kind == "norm" else np.array_split(whole, 2)[data]
            assert_same_bits(np.fromfile(tmp_path / name, "float32"), part.ravel())


@pytest.mark.parametrize(("mesh", "axes"), [((4, 2), ("y", "x")), ((8,), "x")])
def test_jax_meshes_hold_numpys_bytes(mesh, axes):
    def abstract(weight):
        spec = jax.P(*[None] * (weight.ndim - 1), axes)
        return jax.ShapeDtypeStruct(
            weight.shape, "float32", sharding=jax.NamedSharding(mesh_of(mesh), spec)
        )

    made = sj.materialize(jax.tree.map(abstract, WEIGHTS), transformer.KEY, transformer.RULES)
    jax.tree.map(assert_same_bits, made, WEIGHTS)


@pytest.mark.parametrize("world_size", [1, 2, 4])
def test_gloo_ranks_hold_numpys_bytes_and_train(world_size):
    outputs = run_ranks(
        Path(__file__).parent / "torch_front/gloo_rank.py", world_size, OMP_NUM_THREADS="1"
    )
    # Before that line, gloo in PyTorch 2.10 prints some of its own.
    assert [output.splitlines()[-1] for output in outputs] == ["checked"] * world_size

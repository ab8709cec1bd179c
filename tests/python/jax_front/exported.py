"""The programs that tests/exported keeps, as each release has exported them.

    python -m jax_front.exported    # adds those of the installed version

Files are added, and never made again.
"""

import jax
import jax.numpy as jnp

import shardinit as si
import shardinit.jax as sj
from processes import ROOT

FOLDER = ROOT / "tests/exported"
CALLS = ["shardinit_fill", "shardinit_fill_shard", "shardinit_fold_in"]


def samplers(key):
    return (
        sj.normal(key, (16, 24), algorithm="philox"),
        sj.uniform(key, (16, 24), "bfloat16", -1, 3, algorithm="philox"),
        sj.truncated_normal(key, -2, 2, (16, 24), algorithm="threefry"),
    )


def model(key):
    """Stacked layers, derived keys, and steps after a draw."""
    stacked = jax.vmap(lambda row: jax.random.uniform(row, (16, 8)))(jax.random.split(key, 8))
    scaled = jax.random.normal(jax.random.fold_in(key, 9), (24, 16)) * 0.5
    return stacked, scaled.T.astype(jnp.bfloat16)


PROGRAMS = {"samplers": samplers, "model": sj.accelerate(model)}

if __name__ == "__main__":
    jax.config.update("jax_traceback_in_locations_limit", 0)  # or they name our files
    allowed = [jax.export.DisabledSafetyCheck.custom_call(name) for name in CALLS]
    for name, program in PROGRAMS.items():
        export = jax.export.export(jax.jit(program), platforms=["cpu"], disabled_checks=allowed)
        with (FOLDER / f"{name}-{si.__version__}.bin").open("xb") as file:
            file.write(export(jax.random.key(0)).serialize())

"""The check through JAX."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import shardinit.jax as sj
from shardinit._check import finishes, golden
from shardinit._check.library import (
    ALGORITHMS,
    CPU,
    OURS,
    ZEROING,
    Check,
    Contenders,
    Library,
    compare_digests,
    gpu,
)
from shardinit.jax._primitive._fill import fill_p
from shardinit.jax._primitive._fill_spec import FillSpec
from shardinit.jax._primitive._filling import Filling

MODEL_DIGEST = "5ee65f38233709c6"

# JAX's defaults. A user's aids to debugging would fail the checks, for no fault of the kernels.
_SETTINGS = {
    "jax_threefry_partitionable": True,
    "jax_disable_jit": False,
    "jax_transfer_guard": "allow",
    "jax_debug_infs": False,
    "jax_debug_key_reuse": False,
}


def init_model(key: jax.Array) -> list[jax.Array]:
    """Plain JAX, with each kind of draw, a factor, a cast, and layers whose keys are derived."""
    keys = [jax.random.fold_in(key, n) for n in range(4)]
    lecun_normal = jax.nn.initializers.lecun_normal()

    def layer(n: jax.Array) -> jax.Array:
        return lecun_normal(jax.random.fold_in(keys[0], n), (48, 96), jnp.float32)

    return [
        jax.vmap(layer)(jnp.arange(3, dtype=jnp.uint32)),
        jax.random.normal(keys[1], (100, 48), jnp.float32) * 0.02,
        jax.random.uniform(keys[2], (96,), jnp.float32, -0.1, 0.1),
        lecun_normal(keys[3], (96, 48), jnp.float32).astype(jnp.bfloat16),
    ]


def _draw_golden_rows(key: jax.Array) -> list[jax.Array]:
    """The samplers do not reach every distribution, and `materialize` would compile each apart."""
    arrays = []
    for row in golden.ROWS:
        spec = FillSpec.of(row.dist, golden.SHAPE, row.dtype, row.algorithm)
        keys = [] if spec.is_constant else [key]
        arrays += fill_p.bind(*keys, fillings=(Filling.of(spec),))
    return arrays


def _draw_finishes(key: jax.Array) -> list[jax.Array]:
    """`accelerate` folds only those steps that XLA would not merge, and these are longer."""
    arrays = []
    for algorithm, dist, finish in finishes.CASES:
        plain = Filling.of(FillSpec.of(dist, finishes.SHAPE, finish.drawn, algorithm))
        pieces = tuple(piece._replace(finish=finish) for piece in plain.pieces)
        filling = plain._replace(dtype=np.dtype(finish.dtype), pieces=pieces)
        arrays += fill_p.bind(key, fillings=(filling,))
    return arrays


def _samplers(
    module: Any, elements: int, **options: object
) -> dict[str, Callable[[jax.Array], jax.Array]]:
    """From `jax.random` or `shardinit.jax`."""
    options |= {"shape": (elements,), "dtype": jnp.float32}
    return {
        "uniform": functools.partial(module.uniform, **options),
        "normal": functools.partial(module.normal, **options),
        "truncated": functools.partial(module.truncated_normal, lower=-2, upper=2, **options),
    }


@functools.cache
def _run_on_each(
    devices: tuple[Any, ...], function: Callable[[jax.Array], list[jax.Array]]
) -> Mapping[Any, list[bytes]]:
    """The bytes of each result on each device. One program serves them all, to compile once."""
    replicated = jax.NamedSharding(jax.sharding.Mesh(devices, "copies"), jax.P())
    key = jax.random.wrap_key_data(jnp.array(golden.KEY.words, jnp.uint32), impl="threefry2x32")
    made: dict[Any, list[bytes]] = {device: [] for device in devices}
    for array in jax.jit(function, out_shardings=replicated)(jax.device_put(key, replicated)):
        for shard in array.addressable_shards:
            made[shard.device].append(np.asarray(shard.data).tobytes())
    return made


class Checker(Library):
    version = jax.__version__

    def __init__(self) -> None:
        for name, value in _SETTINGS.items():
            jax.config.update(name, value)
        jax.devices()  # Raises if JAX cannot start. Below, an error means a platform is absent.
        self._devices: dict[str, Any] = {}
        with contextlib.suppress(RuntimeError):
            self._devices[CPU] = jax.local_devices(backend="cpu")[0]
        with contextlib.suppress(RuntimeError):
            gpus = jax.local_devices(backend="cuda")
            self._devices |= {gpu(each.local_hardware_id): each for each in gpus}
        self._accelerated = sj.accelerate(init_model, strict=True)

    def devices(self) -> dict[str, str]:
        return {name: "" if name == CPU else d.device_kind for name, d in self._devices.items()}

    def checks(self, device: str) -> dict[str, Check]:
        return {
            "formulas and dtypes": functools.partial(self._check_digests, device),
            "steps after a draw": functools.partial(self._check_finishes, device),
            "accelerated model": functools.partial(self._check_model, device),
        }

    def _run(self, device: str, function: Callable[[jax.Array], list[jax.Array]]) -> list[bytes]:
        chosen = self._devices[device]
        alike = tuple(each for each in self._devices.values() if each.platform == chosen.platform)
        return _run_on_each(alike, function)[chosen]

    def _check_digests(self, device: str) -> str:
        with jax.enable_x64():
            made = self._run(device, _draw_golden_rows)
        rows = zip(golden.ROWS, made, strict=True)
        return compare_digests((row, data, row.near) for row, data in rows)

    def _check_finishes(self, device: str) -> str:
        with jax.enable_x64():
            made = self._run(device, _draw_finishes)
        return finishes.compare(zip(finishes.CASES, made, strict=True))

    def _check_model(self, device: str) -> str:
        data = b"".join(self._run(device, self._accelerated))
        return compare_digests([("the model", data, MODEL_DIGEST)])

    def contenders(self, device: str, elements: int) -> Contenders:
        sharding = jax.sharding.SingleDeviceSharding(self._devices[device])

        def compiled(
            draw: Callable[[jax.Array], jax.Array], impl: str = "threefry2x32"
        ) -> Callable[[], object]:
            key = jax.device_put(jax.random.key(0, impl=impl), sharding)
            return functools.partial(jax.jit(draw, out_shardings=sharding), key)

        found = {ZEROING: compiled(lambda _: jnp.zeros(elements, jnp.float32))}
        for algorithm in ALGORITHMS:
            for work, draw in _samplers(sj, elements, algorithm=algorithm).items():
                found[OURS[algorithm], work] = compiled(draw)
        for impl in ("threefry2x32", "rbg"):
            for work, draw in _samplers(jax.random, elements).items():
                found[f"jax.random, {impl}", work] = compiled(draw, impl)
        return found

    def wait(self, device: str, result: object) -> None:
        jax.block_until_ready(result)

"""Random programs of draws and the steps after them, and their check under `accelerate`.

`python -m jax_front.programs COUNT [FIRST]` checks many, with tests/python on the path.
"""

import conftest  # noqa: F401  # isort: skip  # It sets XLA's flags.
import functools
import math
import random as python_random
import sys
import traceback
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random
from jax._src.sharding import IndivisibleError
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from dtypes import THREEFRY_FLOATS
from meshes import JAX_HAS_OUR_NORMALS, mesh_of

# A constant, the integer dtype that it is cast to, and what XLA makes of it.
INTEGERS = [
    (300.0, "uint8", 255),
    (-7.0, "uint8", 0),
    (-3e9, "int8", -128),
    (5.9, "int32", 5),
    (math.nan, "int16", 0),
    (2, "uint32", 2),
]


# Samplers of which `accelerate` replaces only the bits. Each element depends on its index alone.
OTHER_SAMPLERS = {
    "bits": random.bits,
    "8 bits": functools.partial(random.bits, dtype="uint8"),
    "16 bits": functools.partial(random.bits, dtype="uint16"),
    "bernoulli": lambda key, shape: random.bernoulli(key, 0.3, shape),
    "randint": lambda key, shape: random.randint(key, shape, 0, 1000),
    "small randint": lambda key, shape: random.randint(key, shape, 3, 100, "int8"),
    "rademacher": random.rademacher,
    "exponential": lambda key, shape: random.exponential(key, shape, "float32"),
    "poisson": lambda key, shape: random.poisson(key, 3.0, shape),
}

# Where it is, it stays with JAX, and `strict=True` refuses it.
POISSON_IS_A_PRIMITIVE = "random_poisson" in str(
    jax.make_jaxpr(lambda: random.poisson(random.key(0), 3.0))()
)

# All have the same devices in the same order, as the meshes of one `jit` must.
MESH_SHAPES = [(4, 2), (2, 4), (1, 8), (2, 2, 2)]


class PlainJax:
    """Runs a program eagerly, with Python's loops and branches in place of JAX's."""

    arrays, is_plain = jnp, True
    key, fold_in = staticmethod(random.key), staticmethod(random.fold_in)

    def split(self, key, count):
        return list(random.split(key, count))

    def uniform(self, key, shape, dtype, high):
        return random.uniform(key, shape, dtype, -1, high)

    def normal(self, key, shape, dtype):
        return random.normal(key, shape, dtype)

    def truncated(self, key, shape, dtype):
        return random.truncated_normal(key, -2, 2, shape, dtype)

    def below(self, key, shape, dtype, powers_of_two):
        return random.uniform(key, shape, dtype, 0, powers_of_two)

    def other(self, name, key, shape):
        return OTHER_SAMPLERS[name](key, shape=shape)

    def permutation(self, key, size):
        return random.permutation(key, size)

    def integer(self, value, dtype, result):
        # While it traces, JAX would cast a bare literal as NumPy does, and not as it does eagerly.
        return (jnp.asarray(value) * 1).astype(dtype)

    def is_odd(self, key):
        return random.key_data(key)[1] % 2 == 1


class Transformed(PlainJax):
    """Runs it as a user would write it."""

    is_plain = False


class PlainNumpy:
    """Runs it on the host. test_threefry.py shows that these draws are JAX's."""

    arrays, is_plain = np, True
    key = staticmethod(si.key)

    def fold_in(self, key, number):
        return key.fold_in(int(number))

    def split(self, key, count):
        return [key.fold_in(i) for i in range(count)]

    def uniform(self, key, shape, dtype, high):
        return self._draw(key, si.Uniform(-1, float(high)), shape, dtype)

    def normal(self, key, shape, dtype):
        return self._draw(key, si.Normal(), shape, dtype)

    def truncated(self, key, shape, dtype):
        return self._draw(key, si.TruncatedNormal(0, 1, -2, 2), shape, dtype)

    def below(self, key, shape, dtype, powers_of_two):
        return self._draw(key, si.Uniform(), shape, dtype) * powers_of_two

    def other(self, name, key, shape):
        """The start of a longer draw by stock JAX, which then compiles only a few lengths."""
        size = math.prod(shape)
        length = 16 ** math.ceil(math.log(size + 2, 16))
        values = OTHER_SAMPLERS[name](self._for_jax(key), shape=(length,))
        return np.asarray(values)[:size].reshape(shape)

    def permutation(self, key, size):
        return np.asarray(random.permutation(self._for_jax(key), size))

    def integer(self, value, dtype, result):
        return np.asarray(result, dtype)

    def is_odd(self, key):
        return key.words[1] % 2 == 1

    def _for_jax(self, key):
        return random.wrap_key_data(np.array(key.words, "uint32"))

    def _draw(self, key, dist, shape, dtype):
        return si.generate(key, dist, shape, dtype=jnp.dtype(dtype), algorithm="threefry")


def scanned(layer, keys, axis):
    return jnp.moveaxis(lax.scan(lambda _, key: (None, layer(key)), None, keys)[1], 0, axis)


def without(shape, axis):
    return shape[:axis] + shape[axis + 1 :]


class Programs:
    """Makes functions of a key and of one of the classes above."""

    def __init__(self, seed):
        self.random = python_random.Random(seed)
        self.roundings, self.has_cast = 0, False
        self.has_x64 = self.random.random() < 0.15
        self.mesh_shapes = self.random.sample(MESH_SHAPES, self.random.choice([1, 2, 2]))

    @property
    def has_known_bits(self):
        """XLA may merge a step that rounds with another, or with a cast."""
        return self.roundings + self.has_cast <= 1

    def shape(self):
        sizes = [0, 1, 2, 3, 4, 8, 24]
        return tuple(self.random.choices(sizes, [1, 5, 5, 5, 5, 5, 3], k=self.random.randint(1, 3)))

    def array(self, shape, dtype, depth, may_cast=True):
        if depth == 0 or not shape:
            return self.draw(shape, dtype)
        # Casting down and up again is left out, because XLA may skip both.
        choices = [self.transpose, self.reshape, self.concatenate, self.stack, self.mapped] * 2
        choices += [self.arithmetic, self.call, self.constraint] * 2 + [self.cast] * may_cast
        choices += [self.branch, self.loop, self.slice, self.combination]

        def part(shape, dtype=dtype, may_cast=may_cast):
            return self.array(tuple(shape), dtype, depth - 1, may_cast)

        return self.random.choice(choices)(part, shape, dtype, self.random.randrange(len(shape)))

    def draw(self, shape, dtype):
        if self.random.random() < 0.3:
            return self.other_draw(shape, jnp.dtype(dtype))
        bound, scale = self.random.choice(INTEGERS[3:]), np.asarray(0.3, jnp.dtype(dtype))
        return self.random.choice(
            [
                lambda key, by: by.uniform(key, shape, dtype, 3),
                lambda key, by: by.uniform(key, shape, dtype, by.integer(*bound).astype(dtype)),
                lambda key, by: by.normal(key, shape, dtype),
                lambda key, by: by.truncated(key, shape, dtype) * scale,
            ]
        )

    def other_draw(self, shape, dtype):
        """Integers are taken modulo a prime, so that each bit counts and the dtype holds them."""
        weights = dict.fromkeys([*OTHER_SAMPLERS, "varying bounds"], 4)
        weights |= {"poisson": 0 if POISSON_IS_A_PRIMITIVE else 1, "permutation": 1}
        (name,) = self.random.choices(list(weights), list(weights.values()))
        if name == "varying bounds":
            bounds = (2 ** (np.arange(math.prod(shape[-1:])) % 3)).reshape(shape[-1:]).astype(dtype)
            return lambda key, by: by.below(key, shape, dtype, bounds)
        if name == "exponential":
            self.roundings += 2
            return lambda key, by: by.other(name, key, shape).astype(dtype)
        is_transposed = self.random.random() < 0.3

        def integers(key, by):
            if name == "permutation":
                return by.permutation(key, math.prod(shape)).reshape(shape)
            return (
                by.other(name, key, shape[::-1]).T if is_transposed else by.other(name, key, shape)
            )

        return lambda key, by: (integers(key, by) % 113).astype(dtype) * np.asarray(2**-5, dtype)

    def cast(self, part, shape, dtype, axis):
        inner = part(shape, self.random.choice(THREEFRY_FLOATS), may_cast=False)
        self.has_cast = True
        return lambda key, by: inner(key, by).astype(jnp.dtype(dtype))

    def arithmetic(self, part, shape, dtype, axis):
        inner, integer = part(shape), self.random.choice(INTEGERS)
        number = functools.partial(np.asarray, dtype=jnp.dtype(dtype))

        def from_integer(by):
            return by.integer(*integer).astype(jnp.dtype(dtype))

        exact = [lambda x, by: -x, lambda x, by: x * number(-2)]
        exact.append(lambda x, by: by.arrays.minimum(x, number(0.5)))
        rounding = [lambda x, by: x + number(0.7), lambda x, by: x - from_integer(by)]
        rounding += [lambda x, by: x * from_integer(by)] * (dtype != "float16")
        step = self.random.choice(exact + rounding)
        self.roundings += step in rounding
        return lambda key, by: step(inner(key, by), by)

    def transpose(self, part, shape, dtype, axis):
        order = self.random.sample(range(len(shape)), len(shape))
        inner = part(shape[i] for i in np.argsort(order))
        return lambda key, by: inner(key, by).transpose(order)

    def reshape(self, part, shape, dtype, axis):
        sizes, left = [], math.prod(shape)
        for _ in range(self.random.randrange(3)):
            sizes.append(self.random.choice([n for n in range(1, 17) if left % n == 0]))
            left //= sizes[-1]
        inner = part(self.random.sample([*sizes, left], len(sizes) + 1))
        return lambda key, by: inner(key, by).reshape(shape)

    def slice(self, part, shape, dtype, axis):
        inner = part((*shape[:axis], shape[axis] + 2, *shape[axis + 1 :]))
        return lambda key, by: inner(key, by)[(*[np.s_[:]] * axis, np.s_[1:-1])]

    def combination(self, part, shape, dtype, axis):
        first, second = part(shape), part(shape)

        def combined(key, by):
            one, other = by.split(key, 2)
            twice = first(one, by)
            return by.arrays.maximum(by.arrays.minimum(twice, second(other, by)), -twice)

        return combined

    def concatenate(self, part, shape, dtype, axis):
        cuts = sorted([0, shape[axis], *(self.random.randint(0, shape[axis]) for _ in range(2))])
        shapes = [(*shape[:axis], int(size), *shape[axis + 1 :]) for size in np.diff(cuts)]
        return self._join("concatenate", part, shapes, dtype, axis)

    def stack(self, part, shape, dtype, axis):
        if not 0 < shape[axis] <= 3:
            return self.mapped(part, shape, dtype, axis)
        return self._join("stack", part, [without(shape, axis)] * shape[axis], dtype, axis)

    def _join(self, join, part, shapes, dtype, axis):
        def constant(shape):
            return lambda key, by: by.arrays.full(shape, -0.0, jnp.dtype(dtype))

        parts = [(constant if self.random.random() < 0.25 else part)(each) for each in shapes]

        def joined(key, by):
            keys = by.split(key, len(parts))
            arrays = [each(own, by) for each, own in zip(parts, keys, strict=True)]
            return getattr(by.arrays, join)(arrays, axis)

        return joined

    def mapped(self, part, shape, dtype, axis):
        if shape[axis] > 8:
            return self.concatenate(part, shape, dtype, axis)
        inner, scans = part(without(shape, axis)), self.random.random() < 0.5

        def layers(key, by):
            if by.is_plain:
                made = [inner(each, by) for each in by.split(key, shape[axis])]
                return by.arrays.stack(made, axis) if made else np.zeros(shape, jnp.dtype(dtype))
            keys = random.split(key, shape[axis])
            if scans:
                return scanned(lambda key: inner(key, by), keys, axis)
            return jax.vmap(lambda key: inner(key, by), out_axes=axis)(keys)

        return layers

    def branch(self, part, shape, dtype, axis):
        odd, even = part(shape), part(shape)

        def branched(key, by):
            if by.is_plain:
                return (odd if by.is_odd(key) else even)(key, by)
            return lax.cond(by.is_odd(key), lambda: odd(key, by), lambda: even(key, by))

        return branched

    def loop(self, part, shape, dtype, axis):
        inner, is_while = part(shape), self.random.random() < 0.5

        def looped(key, by):
            def step(i, largest):
                return by.arrays.maximum(largest, inner(by.fold_in(key, i), by))

            least = by.arrays.full(shape, -9, jnp.dtype(dtype))
            if by.is_plain:
                return step(1, step(0, least))
            return lax.fori_loop(0, jnp.asarray(1) + 1 if is_while else 2, step, least)

        return looped

    def call(self, part, shape, dtype, axis):
        inner, sharding = part(shape), self.sharding(shape, evenly=True)
        number = self.random.choice([INTEGERS[0], INTEGERS[3], (5e9, "uint32", 2**32 - 1)])
        wraps = [jax.jit, jax.checkpoint, functools.partial(jax.jit, out_shardings=sharding)]
        wraps.append(functools.partial(jax.jit, donate_argnums=0))
        wrap = self.random.choice(wraps)

        def called(key, by):
            child = by.fold_in(key, by.integer(*number))
            return inner(child, by) if by.is_plain else wrap(lambda key: inner(key, by))(child)

        return called

    def constraint(self, part, shape, dtype, axis):
        inner, sharding = part(shape), self.sharding(shape)

        def constrained(key, by):
            values = inner(key, by)
            return values if by.is_plain else lax.with_sharding_constraint(values, sharding)

        return constrained

    def placed(self, inner, sharding):
        """The array is put on a mesh, and perhaps a step follows. An eager call keeps it there."""
        put = self.random.choice([lax.with_sharding_constraint, jax.device_put])
        step = self.random.choice([lambda x: x, lambda x: -x])
        return lambda key, by: step(
            inner(key, by) if by.is_plain else put(inner(key, by), sharding)
        )

    def with_layout(self, sharding, rank):
        order = tuple(self.random.sample(range(rank), rank))
        return Format(Layout(order), sharding) if self.random.random() < 0.3 else sharding

    def sharding(self, shape, evenly=False):
        mesh = mesh_of(self.random.choice(self.mesh_shapes), order=[3, 1, 4, 0, 5, 2, 7, 6])
        spec = [()] * len(shape)
        for name in self.random.sample(mesh.axis_names, 2):
            axis = self.random.randrange(len(shape))
            tiles = math.prod(mesh.shape[each] for each in (*spec[axis], name))
            if not evenly or shape[axis] % tiles == 0:
                spec[axis] += (name,)
        return NamedSharding(mesh, P(*(names or None for names in spec)))


def on_host(array):
    """JAX cannot gather an empty array that is sharded."""
    return np.asarray(array) if array.size else np.zeros(array.shape, array.dtype)


def sharded(fn, key, shardings):
    return jax.jit(fn, out_shardings=shardings)(key)


def eagerly(fn, key, shardings):
    return fn(key)


def under_vmap(fn, key, shardings):
    both = jax.vmap(fn, out_axes=-1)(jnp.stack([key, key]))
    return [on_host(each)[..., 1] for each in both]


WAYS = [sharded, eagerly, sharded, under_vmap]


class StockFailsError(Exception):
    """XLA cannot compile this program without `accelerate` either."""


# JAX raises the second where it describes a result by the wrong one of a `jit`'s meshes.
COMPILER_ERRORS = (jax.errors.JaxRuntimeError, IndivisibleError)


def fails(error_type, run, *arguments):
    try:
        run(*arguments)
    except error_type:
        return True
    return False


def check(seed, oracle, ways):
    programs = Programs(seed)
    with jax.enable_x64(programs.has_x64):
        check_program(programs, seed, oracle, ways)


def check_program(programs, seed, oracle, ways):
    shapes = [programs.shape() for _ in range(programs.random.choice([1, 1, 2]))]
    depth = 3 if len(shapes) == 1 else 2
    parts = [programs.array(x, programs.random.choice(THREEFRY_FLOATS), depth) for x in shapes]
    shardings = [programs.sharding(each, evenly=True) for each in shapes]
    is_placed = programs.random.random() < 0.5
    if is_placed:
        parts = list(map(programs.placed, parts, shardings))
    formats = list(map(programs.with_layout, shardings, map(len, shapes)))

    def program(key, by):
        return [each(by.fold_in(key, i), by) for i, each in enumerate(parts)]

    expected = program(oracle.key(seed), oracle)
    stock = functools.partial(program, by=Transformed())
    has_known_bits = programs.has_known_bits and (JAX_HAS_OUR_NORMALS or oracle.arrays is np)
    for way in ways:
        try:
            made = way(sj.accelerate(stock, strict=True), random.key(seed), formats)
        except COMPILER_ERRORS as error:
            if fails(type(error), way, stock, random.key(seed), formats):
                raise StockFailsError from None
            raise
        if is_placed and way is eagerly:
            assert [array.sharding.mesh for array in made] == [asked.mesh for asked in shardings]
        for ours, theirs in zip(map(on_host, made), map(on_host, expected), strict=True):
            # XLA moves parts between devices by sums, which lose a zero's sign in stock JAX too.
            ours, theirs = (np.where(x == 0, np.zeros_like(x), x) for x in (ours, theirs))
            if has_known_bits:
                assert_same_bits(ours, theirs)
            else:
                assert ours.dtype == theirs.dtype
                ours, theirs = np.asarray(ours, "f4"), np.asarray(theirs, "f4")
                scale = max(1, np.abs(theirs).max(initial=0))
                np.testing.assert_allclose(ours, theirs, rtol=0, atol=scale * 2**-6, strict=True)


def main(count, first=0):
    warnings.simplefilter("error", si.ShardinitWarning)
    warnings.filterwarnings("ignore", "Some donated buffers")
    faults = left_out = 0
    for seed in range(first, first + count):
        try:
            check(seed, PlainNumpy(), [WAYS[seed % len(WAYS)]])
        except StockFailsError:
            left_out += 1
        except Exception:
            faults += 1
            print(f"program {seed}: {traceback.format_exc(limit=-3)}", flush=True)
        if seed % 100 == 99:
            jax.clear_caches()
            print(f"{seed + 1 - first} programs, {faults} faults", flush=True)
    print(f"{faults} of {count} programs are wrong or fail; stock JAX fails on {left_out} others")
    return faults > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:] or [5000])))

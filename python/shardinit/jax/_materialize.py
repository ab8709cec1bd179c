"""From a tree of shapes and shardings, a key and rules, to the arrays."""

import dataclasses
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import AbstractMesh, NamedSharding

from shardinit import Algorithm, Bits, Constant, Distribution, Key, ModelPlan, TensorPlan, _rules
from shardinit._distributions import integer_constant
from shardinit._model_plan import progress_bar
from shardinit.jax import _keys, _leaves
from shardinit.jax._leaves import Leaf, Role, Stacked
from shardinit.jax._primitive._fill import MOST_IN_GROUP, fill_p
from shardinit.jax._primitive._fill_spec import FillSpec
from shardinit.jax._primitive._filling import Filling, concatenated

# Ctrl-C and the progress bar act between batches, so a batch is this small, or one tensor.
_BATCH_BYTES = 256 * 2**20


class _Recipe(NamedTuple):
    """All that a program must know to make a tensor. Tensors that share it share a program."""

    filling: Filling | None  # None for an integer or Boolean constant
    constants: tuple[int, ...]  # and then one for each layer
    layer_shape: tuple[int, ...]  # the tensor's, with 1 along each axis that counts no layers
    shape: tuple[int, ...]
    dtype: Any
    sharding: Any
    layout: Layout | None

    @property
    def order(self) -> tuple[int, ...]:
        """The axes in memory, outermost first."""
        assert self.filling is not None
        return tuple(self.layout.major_to_minor if self.layout else range(len(self.filling.shape)))


def _sharding_of(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, AbstractMesh):
        return sharding
    return None if sharding.mesh.empty else sharding


def _layout_of(leaf: Any) -> Layout | None:
    layout = getattr(getattr(leaf, "format", None), "layout", None)
    return layout if isinstance(layout, Layout) else None


def _dtype_of(leaf: Leaf) -> Any:
    dtype = leaf.value.dtype
    return dtype if leaf.role is Role.KEY else np.dtype(jax.dtypes.canonicalize_dtype(dtype))


class _Block(NamedTuple):
    """Neighbouring layers of a leaf that have one distribution."""

    layers: tuple[range, ...]  # along each axis that counts them
    dist: Distribution


def _blocks(leaf: Leaf) -> list[_Block]:
    """Runs along the first axis of layers that are alike, each cut likewise along the next."""
    table = np.empty(len(leaf.distributions), object)
    table[:] = leaf.distributions

    def cut(part: Any, outer: tuple[range, ...]) -> Iterator[_Block]:
        if len(outer) == len(leaf.layer_axes):
            yield _Block(outer, part)
            return
        for _, run in itertools.groupby(
            range(len(part)), lambda i: repr(np.ravel(part[i]).tolist())
        ):
            numbers = list(run)
            yield from cut(part[numbers[0]], (*outer, range(numbers[0], numbers[-1] + 1)))

    return list(cut(table.reshape(leaf.layer_counts)[()], ()))


def _describe(leaf: Leaf) -> Iterator[TensorPlan]:
    with _rules.naming(leaf.name):
        shape, sharding, dtype = tuple(leaf.value.shape), _sharding_of(leaf.value), _dtype_of(leaf)
        local = shape if sharding is None else sharding.shard_shape(shape)
    blocks = _blocks(leaf)
    for layers, dist in blocks:
        own, own_local = list(shape), list(local)
        for axis, numbers in zip(leaf.layer_axes, layers, strict=True):
            own[axis] = len(numbers)
            own_local[axis] = math.ceil(len(numbers) * local[axis] / shape[axis])
        ranges = ", ".join(f"{each.start}:{each.stop}" for each in layers)
        name = leaf.name if len(blocks) == 1 else f"{leaf.name}[{ranges}]"
        yield TensorPlan(name, tuple(own), tuple(own_local), dtype.name, dtype.itemsize, dist)


def plan(
    abstract_tree: Any,
    rules: _rules.Rules,
    *,
    only_missing: bool | None = None,
    stacked: Stacked | None = None,
) -> ModelPlan:
    """What `materialize` would write. Nothing is allocated or compiled.

    Args:
        abstract_tree: Any pytree, such as `jax.eval_shape` gives.
        rules: Glob patterns and their distributions; the first match wins.
        only_missing: As for `materialize`.
        stacked: As for `materialize`. A leaf whose layers have several distributions gets an entry
            for each run of them.

    Returns:
        The tensors that would be drawn. `print` shows them as a table.

    Raises:
        ValueError: The rules, `only_missing` or `stacked` do not fit the tree, as for
            `materialize`, or two leaves have one name.
        TypeError: A leaf to replace has no shape and dtype, or a rule has the wrong type.
    """
    leaves = _leaves.to_draw(abstract_tree, rules, only_missing, stacked or {})
    return ModelPlan(each for leaf in leaves for each in _describe(leaf))


def _recipe(leaf: Leaf, algorithm: Algorithm) -> _Recipe:
    shape, dtype, sharding = tuple(leaf.value.shape), _dtype_of(leaf), _sharding_of(leaf.value)
    layer_shape = tuple(size if axis in leaf.layer_axes else 1 for axis, size in enumerate(shape))
    filling, constants = None, ()
    with _rules.naming(leaf.name):
        if isinstance(getattr(sharding, "mesh", None), AbstractMesh):
            mesh = jax.sharding.get_mesh()
            if mesh.abstract_mesh != sharding.mesh:
                raise ValueError("its sharding names no devices: call under jax.set_mesh")
            sharding = NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
        if leaf.role is Role.KEY:
            words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, dtype))
            filling = Filling.of(FillSpec.of(Bits(), words.shape, words.dtype, algorithm))
        elif not leaf.distributions or _is_integer_constant(leaf, dtype):
            values = [integer_constant(each, dtype.name) for each in leaf.distributions]  # type: ignore[arg-type]
            by_axis = np.array(values, object).reshape(leaf.layer_counts)
            constants = tuple(by_axis.transpose(np.argsort(leaf.layer_axes)).flat)
        else:
            filling = _filling(leaf, dtype, algorithm)
    layout = None if leaf.role is Role.KEY else _layout_of(leaf.value)
    return _Recipe(filling, constants, layer_shape, shape, dtype, sharding, layout)


def _is_integer_constant(leaf: Leaf, dtype: np.dtype[Any]) -> bool:
    is_integer = jnp.issubdtype(dtype, np.integer) or dtype.kind == "b"
    return is_integer and all(isinstance(each, Constant) for each in leaf.distributions)


def _filling(leaf: Leaf, dtype: np.dtype[Any], algorithm: Algorithm) -> Filling:
    """Each layer is a draw of its own, so it has its own fans."""

    def of_block(block: _Block) -> Filling:
        counts = tuple(map(len, block.layers))
        spec = FillSpec.of(block.dist, leaf.layer_shape, dtype, algorithm)
        if spec.is_constant:
            return Filling.of(dataclasses.replace(spec, shape=(*counts, *spec.shape)))
        return Filling.of(spec, counts)

    def joined(blocks: list[_Block], axis: int) -> Filling:
        if len(blocks) == 1:
            return of_block(blocks[0])
        runs = itertools.groupby(blocks, lambda block: block.layers[axis])
        return concatenated([joined(list(run), axis + 1) for _, run in runs], axis)

    others = [axis for axis in range(len(leaf.value.shape)) if axis not in leaf.layer_axes]
    return joined(_blocks(leaf), 0).transposed(np.argsort([*leaf.layer_axes, *others]).tolist())


def _key_words(leaf: Leaf, recipe: _Recipe, root: Key) -> list[Any]:
    """An array of keys for each piece that takes any."""
    if recipe.filling is None or not recipe.filling.keyed:
        return []
    words = np.array([root.fold_in(name).words for name in leaf.layer_names], np.uint32)
    words = words.reshape(*leaf.layer_counts, 2)
    return [
        words[tuple(slice(each.start, each.stop) for each in block.layers)]
        for block, piece in zip(_blocks(leaf), recipe.filling.pieces, strict=True)
        if not piece.spec.is_constant
    ]


def _batches(recipes: Sequence[_Recipe], sizes: Sequence[int]) -> Iterator[list[int]]:
    """Round r holds the r-th tensor of each recipe. So a model's layers come out as equal batches,
    which share one program, and tensors that have no like still share theirs."""
    seen: Counter[_Recipe] = Counter()
    rounds: dict[Any, list[int]] = defaultdict(list)
    for i, recipe in enumerate(recipes):
        # One program runs on one list of devices.
        devices = getattr(recipe.sharding, "mesh", recipe.sharding)
        rounds[seen[recipe], devices].append(i)
        seen[recipe] += 1
    for members in rounds.values():
        batch: list[int] = []
        size = 0
        for i in members:
            if batch and size + sizes[i] > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(i)
            size += sizes[i]
        yield batch


@functools.lru_cache(maxsize=256)
def _program(recipes: tuple[_Recipe, ...]) -> Any:
    drawn = [(i, each.filling) for i, each in enumerate(recipes) if each.filling is not None]

    def make(*keys: list[Any]) -> list[Any]:
        made = {
            i: jnp.broadcast_to(
                np.array(each.constants, each.dtype).reshape(each.layer_shape), each.shape
            )
            for i, each in enumerate(recipes)
            if each.filling is None
        }
        for first in range(0, len(drawn), MOST_IN_GROUP):
            group = drawn[first : first + MOST_IN_GROUP]
            operands = [_keys.wrap(words) for i, _ in group for words in keys[i]]
            fillings = tuple(filling.transposed(recipes[i].order) for i, filling in group)
            for (i, _), stored in zip(
                group, fill_p.bind(*operands, fillings=fillings), strict=True
            ):
                # The copy is free, and keeps the lowering from folding this transpose back in.
                made[i] = jax.lax.transpose(jnp.copy(stored), np.argsort(recipes[i].order).tolist())
                if jax.dtypes.issubdtype(recipes[i].dtype, jax.dtypes.prng_key):
                    made[i] = jax.random.wrap_key_data(made[i], dtype=recipes[i].dtype)
        return [made[i] for i in range(len(recipes))]

    formats = [
        each.sharding if each.layout is None else Format(each.layout, each.sharding)
        for each in recipes
    ]
    return jax.jit(make, out_shardings=formats)


def materialize(
    abstract_tree: Any,
    key: _keys.KeyLike,
    rules: _rules.Rules,
    *,
    algorithm: Algorithm = "philox",
    progress: bool = False,
    only_missing: bool | None = None,
    stacked: Stacked | None = None,
) -> Any:
    """The tree with an array in place of each `jax.ShapeDtypeStruct`, with its sharding and layout.

    Each process writes only its own devices' shards, where they lie. Every process must call this.

    Args:
        abstract_tree: Any pytree, such as `jax.eval_shape` gives. A leaf's name is its path joined
            with dots, and its key is `key.fold_in(name)`.
        key: A shardinit or JAX key, or an integer seed.
        rules: Glob patterns and their distributions; the first match wins. A leaf that none matches
            is an error. So is an unused rule other than "*", a random rule on an optimizer's state,
            and a random rule that ends in "*" on running statistics.
        algorithm: "philox" or "threefry".
        progress: Whether to show a progress bar, which needs tqdm.
        only_missing: By default only the abstract leaves are drawn, with the bits of a full draw,
            and the others are returned themselves. A tree without an abstract leaf is then an
            error, and so is a rule that matches only kept leaves. True allows both. False
            replaces real arrays too.
        stacked: For scanned layers: paths, and the axis that counts the layers under each. With
            `{"layers": 0}`, layer `i` of `layers.kernel` has the name, rule, key, shape and fans of
            `layers.i.kernel`.

    Returns:
        A tree of the same structure.

    Raises:
        ValueError: The rules, `only_missing` or `stacked` do not fit the tree, two leaves have one
            name, or a leaf cannot take its distribution or has a sharding without devices. The
            message names the leaves, and nothing has been allocated.
        TypeError: A leaf to replace has no shape and dtype, or an unsupported dtype; or the key or
            a rule has the wrong type.
        ImportError: `progress` is set and tqdm is missing.

    Examples:
        >>> import shardinit as si
        >>> tree = {"dense": {"kernel": jax.ShapeDtypeStruct((4, 8), "float32")}}
        >>> materialize(tree, 0, {"*.kernel": si.Normal(std=0.02)})["dense"]["kernel"].shape
        (4, 8)
    """
    root = _keys.as_host_key(key)
    leaves = _leaves.to_draw(abstract_tree, rules, only_missing, stacked or {})
    sizes = [ModelPlan(_describe(leaf)).nbytes for leaf in leaves]
    recipes = [_recipe(leaf, algorithm) for leaf in leaves]
    values: dict[Leaf, jax.Array] = {}
    with progress_bar(sum(sizes), progress) as advance:
        for batch in _batches(recipes, sizes):
            keys = [_key_words(leaves[i], recipes[i], root) for i in batch]
            made = _program(tuple(recipes[i] for i in batch))(*keys)
            values.update(zip((leaves[i] for i in batch), jax.block_until_ready(made), strict=True))
            advance(sum(sizes[i] for i in batch))
    return _leaves.with_values(abstract_tree, values)

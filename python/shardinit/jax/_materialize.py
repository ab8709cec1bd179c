"""From a tree of shapes and shardings, a key and rules, to the arrays."""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout

from shardinit import Algorithm, Bits, Distribution, Key, ModelPlan, TensorPlan, _rules
from shardinit._model_plan import folded_names, progress_bar
from shardinit.jax import _blocks, _keys, _leaves, _shardings
from shardinit.jax._aliases import Aliases
from shardinit.jax._blocks import Block
from shardinit.jax._computation import Computation
from shardinit.jax._initializer_rules import InitializerRule
from shardinit.jax._leaf import Leaf, Role
from shardinit.jax._leaves import Rules, Stacked
from shardinit.jax._primitive._fill import MOST_IN_GROUP, fill_p
from shardinit.jax._primitive._fill_spec import FillSpec
from shardinit.jax._primitive._filling import Filling, concatenated

# Ctrl-C and the progress bar act between batches, so a batch is this small, or one tensor.
_BATCH_BYTES = 256 * 2**20


class _Recipe(NamedTuple):
    """All that a program must know to make a tensor. Tensors that share it share a program."""

    values: Filling | Computation | tuple[int, ...]  # or an integer constant for each layer
    layer_shape: tuple[int, ...]  # the tensor's, with 1 along each axis that counts no layers
    shape: tuple[int, ...]
    dtype: Any
    sharding: Any
    layout: Layout | None

    @property
    def order(self) -> tuple[int, ...]:
        """The axes in memory, outermost first."""
        assert isinstance(self.values, Filling)
        return tuple(self.layout.major_to_minor if self.layout else range(len(self.values.shape)))

    @property
    def format(self) -> Any:
        return self.sharding if self.layout is None else Format(self.layout, self.sharding)


def _layout_of(leaf: Any) -> Layout | None:
    layout = getattr(getattr(leaf, "format", None), "layout", None)
    return layout if isinstance(layout, Layout) else None


def _describe(leaf: Leaf) -> Iterator[TensorPlan]:
    with _rules.naming(leaf.name):
        shape, dtype = tuple(leaf.value.shape), leaf.dtype
        sharding = _shardings.sharding_of(leaf.value, leaf.box, bool(leaf.layer_axes))
        local = shape if sharding is None else sharding.shard_shape(shape)
    blocks = _blocks.blocks_of(leaf)
    for block in blocks:
        own, own_local = list(shape), list(local)
        for axis, numbers in zip(leaf.layer_axes, block.layers, strict=True):
            own[axis] = len(numbers)
            own_local[axis] = math.ceil(len(numbers) * local[axis] / shape[axis])
        source = block.source
        yield TensorPlan(
            _name_in_plan(leaf, block, is_whole=len(blocks) == 1),
            tuple(own),
            tuple(own_local),
            dtype.name,
            dtype.itemsize,
            source if isinstance(source, Distribution) else None,
            drawn_shape=leaf.drawn_shape,
            initializer=source.function if isinstance(source, InitializerRule) else None,
            layer_names=_layer_names(leaf, block),
        )


def _layer_names(leaf: Leaf, block: Block) -> tuple[str, ...]:
    names = np.array(leaf.layer_names, object).reshape(leaf.layer_counts)
    return tuple(np.ravel(names[block.slices]).tolist())


def _name_in_plan(leaf: Leaf, block: Block, is_whole: bool) -> str:
    if leaf.layer_names != leaf.own_names:
        return folded_names(_layer_names(leaf, block)) if block.layers else leaf.layer_names[0]
    ranges = ", ".join(f"{numbers.start}:{numbers.stop}" for numbers in block.layers)
    return leaf.name if is_whole else f"{leaf.name}[{ranges}]"


def plan(
    abstract_tree: Any,
    rules: Rules,
    *,
    only_missing: bool | None = None,
    stacked: Stacked | None = None,
    aliases: Aliases | None = None,
) -> ModelPlan:
    """What `materialize` would write, with its errors as for `philox`.

    Nothing is allocated or compiled, and the mesh may be an abstract one.

    Args:
        abstract_tree: Any pytree, such as `jax.eval_shape` gives.
        rules: As for `materialize`. Initializers are traced.
        only_missing: As for `materialize`.
        stacked: As for `materialize`. A leaf whose layers have several rules gets an entry for each
            run of them.
        aliases: As for `materialize`. An entry has the alias's name, and the leaf's own shapes.

    Returns:
        The tensors that would be drawn. `print` shows them as a table.

    Raises:
        ValueError: As for `materialize`.
        TypeError: As for `materialize`.
    """
    leaves = _leaves.to_draw(abstract_tree, rules, only_missing, stacked or {}, aliases)
    program_of = functools.cache(Computation.program)
    for leaf in leaves:
        with _rules.naming(leaf.name), _shardings.placed_by_outputs():
            if isinstance(values := _values(leaf, "philox"), Computation):
                program_of(values, None)
    return ModelPlan(tensor for leaf in leaves for tensor in _describe(leaf))


def _recipe(leaf: Leaf, algorithm: Algorithm) -> _Recipe:
    shape = tuple(leaf.value.shape)
    layer_shape = tuple(size if axis in leaf.layer_axes else 1 for axis, size in enumerate(shape))
    with _rules.naming(leaf.name):
        named = _shardings.sharding_of(leaf.value, leaf.box, bool(leaf.layer_axes))
        sharding = _shardings.with_devices(named)
        values = _values(leaf, algorithm)
    layout = None if leaf.role is Role.KEY else _layout_of(leaf.value)
    return _Recipe(values, layer_shape, shape, leaf.dtype, sharding, layout)


def _values(leaf: Leaf, algorithm: Algorithm) -> Filling | Computation | tuple[int, ...]:
    """Raises if the leaf cannot take its sources."""
    shape, dtype = leaf.drawn_shape, leaf.dtype
    if leaf.role is Role.KEY:
        words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(shape, dtype))
        return Filling.of(FillSpec.of(Bits(), words.shape, words.dtype, algorithm))
    constants = [_blocks.integer_value(source, dtype) for source in leaf.sources]
    if None not in constants:
        by_axis = np.array(constants, object).reshape(leaf.layer_counts)
        return tuple(by_axis.transpose(np.argsort(leaf.layer_axes)).flat)
    blocks = _blocks.blocks_of(leaf)

    def filling_of(block: Block) -> Filling:
        return _blocks.filling_of(block, shape, dtype, algorithm)

    has_initializer = any(isinstance(block.source, InitializerRule) for block in blocks)
    if not has_initializer and set(constants) == {None}:
        return _blocks.joined(blocks, filling_of, concatenated).transposed(leaf.transposition)
    for block in blocks:
        is_distribution = isinstance(block.source, Distribution)
        if is_distribution and _blocks.integer_value(block.source, dtype) is None:
            filling_of(block)  # It raises if the leaf cannot take this distribution.
    return Computation(tuple(blocks), shape, dtype, tuple(leaf.transposition), algorithm)


def _key_words(leaf: Leaf, recipe: _Recipe, root: Key) -> list[Any]:
    """An array of keys for each block that takes any."""
    if isinstance(recipe.values, Computation):
        keyed = list(recipe.values.blocks)
    elif isinstance(recipe.values, Filling):
        pairs = zip(_blocks.blocks_of(leaf), recipe.values.pieces, strict=True)
        keyed = [block for block, piece in pairs if not piece.spec.is_constant]
    else:
        return []
    words = np.array([root.fold_in(name).words for name in leaf.layer_names], np.uint32)
    return [words.reshape(*leaf.layer_counts, 2)[block.slices] for block in keyed]


def _batches(recipes: Sequence[_Recipe], sizes: Sequence[int]) -> Iterator[list[int]]:
    """Round r holds the r-th tensor of each recipe. So a model's layers come out as equal batches,
    which share one program, and tensors that have no like still share theirs."""
    seen: Counter[_Recipe] = Counter()
    rounds: dict[Any, list[int]] = defaultdict(list)
    for i, recipe in enumerate(recipes):
        if isinstance(recipe.values, Computation):
            yield [i]  # Alone, so that other leaves change neither its rounding nor its memory.
            continue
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
    drawn = [
        (i, recipe.values) for i, recipe in enumerate(recipes) if isinstance(recipe.values, Filling)
    ]

    def make(*keys: list[Any]) -> list[Any]:
        made = {
            i: jnp.broadcast_to(
                np.array(recipe.values, recipe.dtype).reshape(recipe.layer_shape), recipe.shape
            )
            for i, recipe in enumerate(recipes)
            if not isinstance(recipe.values, Filling)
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

    return jax.jit(make, out_shardings=[recipe.format for recipe in recipes])


def materialize(
    abstract_tree: Any,
    key: _keys.KeyLike,
    rules: Rules,
    *,
    algorithm: Algorithm = "philox",
    progress: bool = False,
    only_missing: bool | None = None,
    stacked: Stacked | None = None,
    aliases: Aliases | None = None,
) -> Any:
    """The tree with an array in place of each `jax.ShapeDtypeStruct`, with its sharding and layout.

    Each process writes only its own devices' shards, where they lie. Every process must call this.
    A leaf without a sharding goes where its Flax axis names say, under the active mesh and logical
    axis rules.

    Args:
        abstract_tree: Any pytree, such as `jax.eval_shape` gives. A leaf's name is its path joined
            with dots, and its key is `key.fold_in(name)`.
        key: A shardinit or JAX key, or an integer seed.
        rules: Glob patterns, each with a distribution or an initializer `f(key, shape, dtype)`;
            the first match wins. A leaf that none matches is an error. So is an unused rule other
            than "*", a rule other than a `Constant` on an optimizer's state, and "*" on any state.
            A rule that takes fans must name the axes of a leaf that is not `(in, out)`.
        algorithm: "philox" or "threefry". An initializer runs under `accelerate` with it, so
            "threefry" gives JAX's values.
        progress: Whether to show a progress bar, which needs tqdm.
        only_missing: By default only the abstract leaves are drawn, with the bits of a full draw,
            and the others are returned themselves. A tree without an abstract leaf is then an
            error, and so is a rule that matches only kept leaves. True allows both. False
            replaces real arrays too.
        stacked: For scanned layers: paths, and the axis that counts the layers under each. With
            `{"layers": 0}`, layer `i` of `layers.kernel` has the name, rule, key, shape and fans of
            `layers.i.kernel`.
        aliases: A mapping or a function from the name of a leaf, or of a stacked layer, to another
            name, or to a name and axes. The leaf is then `transpose(tensor, axes)` of the tensor
            with that name, whose rule, key and fans it has.

    Returns:
        A tree of the same structure.

    Raises:
        ValueError: The rules, `only_missing`, `stacked` or `aliases` do not fit the tree, two
            leaves have one name, or a leaf cannot take its rule, has axis names that do not come to
            a sharding, or has a sharding without devices. The message names the leaves, and
            nothing has been allocated.
        TypeError: A leaf to replace has no shape and dtype, or an unsupported dtype; or the key, a
            rule or an alias has the wrong type.
        ImportError: `progress` is set and tqdm is missing.

    Examples:
        >>> import shardinit as si
        >>> tree = {"dense": {"kernel": jax.ShapeDtypeStruct((4, 8), "float32")}}
        >>> materialize(tree, 0, {"*.kernel": si.Normal(std=0.02)})["dense"]["kernel"].shape
        (4, 8)
    """
    root = _keys.as_host_key(key)
    leaves = _leaves.to_draw(abstract_tree, rules, only_missing, stacked or {}, aliases)
    sizes = [ModelPlan(_describe(leaf)).nbytes for leaf in leaves]
    recipes = [_recipe(leaf, algorithm) for leaf in leaves]
    values: dict[Leaf, jax.Array] = {}
    program_of = functools.cache(Computation.program)  # for this call alone
    for leaf, recipe in zip(leaves, recipes, strict=True):
        if isinstance(recipe.values, Computation):
            with _rules.naming(leaf.name), _shardings.placed_by_outputs():
                program_of(recipe.values, recipe.format)
    with progress_bar(sum(sizes), progress) as advance, _shardings.placed_by_outputs():
        for batch in _batches(recipes, sizes):
            keys = [_key_words(leaves[i], recipes[i], root) for i in batch]
            first = recipes[batch[0]]
            if isinstance(first.values, Computation):
                with _rules.naming(leaves[batch[0]].name):
                    made = program_of(first.values, first.format)(*keys)
            else:
                made = _program(tuple(recipes[i] for i in batch))(*keys)
            values.update(zip((leaves[i] for i in batch), jax.block_until_ready(made), strict=True))
            advance(sum(sizes[i] for i in batch))
    return _leaves.with_values(abstract_tree, values)

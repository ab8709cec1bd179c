"""From a tree of shapes and shardings, a key and rules, to the arrays."""

import functools
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import AbstractMesh, NamedSharding

from shardinit import Algorithm, Constant, ModelPlan, TensorPlan, _rules
from shardinit._distributions import integer_constant
from shardinit._model_plan import progress_bar
from shardinit._warnings import ExistingValuesWarning
from shardinit.jax import _keys, _trees
from shardinit.jax._fill import fill_p
from shardinit.jax._fill_spec import FillSpec
from shardinit.jax._filling import Filling
from shardinit.jax._grouping import MOST_IN_GROUP

# Ctrl-C and the progress bar act between batches, so a batch is this small, or one tensor.
_BATCH_BYTES = 256 * 2**20


class _Recipe(NamedTuple):
    """All that a program must know to make a tensor. Tensors that share it share a program."""

    spec: FillSpec | None  # None for an integer or Boolean constant
    constant: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    sharding: Any
    layout: Layout | None

    @property
    def order(self) -> tuple[int, ...]:
        """The axes in memory, outermost first."""
        return tuple(self.layout.major_to_minor if self.layout else range(len(self.shape)))


def _sharding_of(leaf: Any) -> Any:
    sharding = getattr(leaf, "sharding", None)
    if not isinstance(sharding, NamedSharding) or not isinstance(sharding.mesh, AbstractMesh):
        return sharding
    return None if sharding.mesh.empty else sharding


def _layout_of(leaf: Any) -> Layout | None:
    layout = getattr(getattr(leaf, "format", None), "layout", None)
    return layout if isinstance(layout, Layout) else None


def _is_like_an_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _is_abstract(leaf: Any) -> bool:
    has_values = isinstance(leaf, jax.Array) or hasattr(leaf, "__array__")
    return _is_like_an_array(leaf) and not has_values


def _plan(tree: Any, rules: _rules.Rules, only_missing: bool | None) -> tuple[ModelPlan, list[int]]:
    """The tensors to draw, and their positions among the leaves."""
    entries, _ = jax.tree.flatten_with_path(tree, is_leaf=_trees.is_box)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in entries]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"several leaves are named {_rules.listed(repeated)}, and would be equal")
    leaves = dict(zip(names, jax.tree.leaves(tree), strict=True))
    drawn = {name: leaf for name, leaf in leaves.items() if not only_missing or _is_abstract(leaf)}
    for name, leaf in drawn.items():
        if not _is_like_an_array(leaf):
            raise TypeError(
                f"leaf {name!r} must be a jax.ShapeDtypeStruct, not {leaf!r}: "
                "pass only_missing=True to keep it as it is"
            )
    real = [name for name, leaf in drawn.items() if not _is_abstract(leaf)]
    if only_missing is None and 0 < len(real) < len(drawn):
        warnings.warn(
            f"materialize replaces the values of {_rules.listed(real)}, in a tree that also has "
            "abstract leaves: pass only_missing=True to keep them, or only_missing=False if this "
            "is meant",
            ExistingValuesWarning,
            stacklevel=3,
        )

    matched = _rules.match(rules, names, required=list(drawn))
    tensors = []
    for name, leaf in drawn.items():
        with _rules.naming(name):
            shape, sharding = tuple(leaf.shape), _sharding_of(leaf)
            local = shape if sharding is None else sharding.shard_shape(shape)
            dtype = np.dtype(jax.dtypes.canonicalize_dtype(leaf.dtype))
        tensors.append(TensorPlan(name, shape, local, dtype.name, dtype.itemsize, matched[name]))
    return ModelPlan(tensors), [i for i, name in enumerate(names) if name in drawn]


def plan(abstract_tree: Any, rules: _rules.Rules, *, only_missing: bool | None = None) -> ModelPlan:
    """What `materialize` would write. Nothing is allocated or compiled.

    Args:
        abstract_tree: Any pytree, such as `jax.eval_shape` gives.
        rules: Glob patterns and their distributions; the first match wins.
        only_missing: As for `materialize`.

    Returns:
        The tensors that would be drawn. `print` shows them as a table.

    Raises:
        ValueError: A leaf has no rule, or two have one name.
        TypeError: A leaf has no shape and dtype, or a rule has the wrong type.
    """
    return _plan(abstract_tree, rules, only_missing)[0]


def _recipe(
    tensor: TensorPlan, sharding: Any, algorithm: Algorithm, layout: Layout | None = None
) -> _Recipe:
    dist, shape, dtype = tensor.distribution, tensor.global_shape, np.dtype(tensor.dtype)
    assert dist is not None
    with _rules.naming(tensor.name):
        if isinstance(getattr(sharding, "mesh", None), AbstractMesh):
            mesh = jax.sharding.get_mesh()
            if mesh.abstract_mesh != sharding.mesh:
                raise ValueError("its sharding names no devices: call under jax.set_mesh")
            sharding = NamedSharding(mesh, sharding.spec, memory_kind=sharding.memory_kind)
        if isinstance(dist, Constant) and (jnp.issubdtype(dtype, np.integer) or dtype.kind == "b"):
            return _Recipe(None, integer_constant(dist, dtype.name), shape, dtype, sharding, layout)
        return _Recipe(
            FillSpec.of(dist, shape, dtype, algorithm), 0, shape, dtype, sharding, layout
        )


def _batches(recipes: Sequence[_Recipe], tensors: ModelPlan) -> Iterator[list[int]]:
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
            if batch and size + tensors[i].nbytes > _BATCH_BYTES:
                yield batch
                batch, size = [], 0
            batch.append(i)
            size += tensors[i].nbytes
        yield batch


@functools.lru_cache(maxsize=256)
def _program(recipes: tuple[_Recipe, ...]) -> Any:
    drawn = [(i, recipe.spec) for i, recipe in enumerate(recipes) if recipe.spec is not None]

    def make(*keys: Any) -> list[Any]:
        made = {
            i: jnp.full(recipe.shape, np.array(recipe.constant, recipe.dtype))
            for i, recipe in enumerate(recipes)
            if recipe.spec is None
        }
        for first in range(0, len(drawn), MOST_IN_GROUP):
            group = drawn[first : first + MOST_IN_GROUP]
            operands = [_keys.wrap(keys[i]) for i, spec in group if not spec.is_constant]
            fillings = tuple(Filling.of(spec).transposed(recipes[i].order) for i, spec in group)
            for (i, _), stored in zip(
                group, fill_p.bind(*operands, fillings=fillings), strict=True
            ):
                # The copy is free, and keeps the lowering from folding this transpose back in.
                made[i] = jax.lax.transpose(jnp.copy(stored), np.argsort(recipes[i].order).tolist())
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
) -> Any:
    """The tree with an array in place of each `jax.ShapeDtypeStruct`, with its sharding and layout.

    Each process writes only its own devices' shards, where they lie. Every process must call this.

    Args:
        abstract_tree: Any pytree, such as `jax.eval_shape` gives. A leaf's name is its path joined
            with dots, and its key is `key.fold_in(name)`.
        key: A shardinit or JAX key, or an integer seed.
        rules: Glob patterns and their distributions; the first match wins. A leaf that none matches
            is an error, and an unused rule warns.
        algorithm: "philox" or "threefry".
        progress: Whether to show a progress bar, which needs tqdm.
        only_missing: True draws only the abstract leaves, with the bits of a full draw, and returns
            the others themselves. False replaces real arrays too. So does the default, but it
            warns first if the tree has both kinds.

    Returns:
        A tree of the same structure.

    Raises:
        ValueError: A leaf has no rule, two have one name, or a leaf cannot take its distribution or
            has a sharding without devices. The message names it, and nothing has been allocated.
        TypeError: A leaf has no shape and dtype, or an unsupported dtype; or the key or a rule has
            the wrong type.
        ImportError: `progress` is set and tqdm is missing.

    >>> import shardinit as si
    >>> tree = {"dense": {"kernel": jax.ShapeDtypeStruct((4, 8), "float32")}}
    >>> materialize(tree, 0, {"*.kernel": si.Normal(std=0.02)})["dense"]["kernel"].shape
    (4, 8)
    """
    root = _keys.as_host_key(key)
    tensors, positions = _plan(abstract_tree, rules, only_missing)
    leaves, structure = jax.tree.flatten(abstract_tree)
    recipes = [
        _recipe(tensor, _sharding_of(leaves[i]), algorithm, _layout_of(leaves[i]))
        for tensor, i in zip(tensors, positions, strict=True)
    ]
    with progress_bar(tensors.nbytes, progress) as advance:
        for batch in _batches(recipes, tensors):
            keys = [np.array(root.fold_in(tensors[i].name).words, np.uint32) for i in batch]
            made = _program(tuple(recipes[i] for i in batch))(*keys)
            for i, array in zip(batch, jax.block_until_ready(made), strict=True):
                leaves[positions[i]] = array
            advance(sum(tensors[i].nbytes for i in batch))
    return jax.tree.unflatten(structure, leaves)

"""`aliases=`: a leaf with another tensor's name, and another order of axes."""

import re

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.nn import initializers
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from meshes import assert_in_place, mesh_of
from shardinit.jax import _leaves, _materialize

NORMAL = {"*": si.Normal()}
TRANSPOSED = {"kernel": ("weight", (1, 0))}


def leaf(*shape, spec=None):
    sharding = None if spec is None else NamedSharding(mesh_of(), spec)
    return jax.ShapeDtypeStruct(shape, "float32", sharding=sharding)


def tensor(name, shape, dist=NORMAL["*"]):
    return si.generate(si.key(0).fold_in(name), dist, shape)


def test_the_axes_that_an_error_names_give_split_heads_their_twins_fans():
    tree, aliases = {"q": leaf(64, 4, 16)}, {"q": ("weight", (2, 0, 1))}
    with pytest.raises(ValueError, match=r"in_axis=2, out_axis=\(0, 1\) for \(heads, depth, in"):
        sj.plan(tree, {"*": si.VarianceScaling(1, "fan_in", "normal")}, aliases=aliases)
    rules = {"*": si.VarianceScaling(1, "fan_in", "normal", in_axis=2, out_axis=(0, 1))}
    made = sj.materialize(tree, 0, rules, aliases=aliases)["q"]
    assert_same_bits(made.reshape(64, 64), tensor("weight", (64, 64), si.Normal(std=0.125)).T)


def test_a_rule_for_a_leafs_own_name_is_not_lost_to_a_later_glob():
    tree = {"norm.scale": leaf(4), "other.scale": leaf(4), "dense.kernel": leaf(4)}
    aliases = {"norm.scale": "norm.weight", "dense.kernel": "dense.weight"}
    rules = {"*.scale": si.Constant(1), "*.weight": si.Normal()}
    with pytest.raises(ValueError, match=r"'norm\.weight' would get the later rule '\*\.weight'"):
        sj.plan(tree, rules, aliases=aliases)
    made = sj.materialize(tree, 0, {"norm.weight": si.Constant(2), **rules}, aliases=aliases)
    assert made["norm.scale"].tolist() == [2] * 4


def test_heads_may_be_split_and_projections_fused_in_a_scan():
    tree = {"layers": {"q": leaf(8, 3, 4, 2, spec=P("x")), "both": leaf(8, 3, 2, 6, spec=P("x"))}}
    aliases = {}
    for layer in range(3):
        aliases[f"layers.{layer}.q"] = f"{layer}.q", (2, 0, 1)
        aliases[f"layers.{layer}.both.0"] = f"{layer}.gate", (1, 0)
        aliases[f"layers.{layer}.both.1"] = f"{layer}.up", (1, 0)
    options = {"stacked": {"layers": 1, "layers.both": 2}, "aliases": aliases}
    rules = {"*.up": si.Uniform(), **NORMAL}
    made = sj.materialize(tree, 0, rules, **options)["layers"]
    for layer in range(3):
        assert_same_bits(made["q"][:, layer].reshape(8, 8), tensor(f"{layer}.q", (8, 8)).T)
        assert_same_bits(made["both"][:, layer, 0], tensor(f"{layer}.gate", (6, 8)).T)
        assert_same_bits(made["both"][:, layer, 1], tensor(f"{layer}.up", (6, 8), si.Uniform()).T)
    names = [entry.name for entry in sj.plan(tree, rules, **options)]
    assert names == ["[0-2].gate", "[0-2].up", "[0-2].q"]


def test_a_scanned_linen_model_equals_the_unrolled_one():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _=None):
            return nn.Dense(8)(x), None

    class Model(nn.Module):
        is_scanned: bool

        @nn.compact
        def __call__(self, x):
            if not self.is_scanned:
                return Block(name="layers_1")(Block(name="layers_0")(x)[0])[0]
            scan = nn.scan(
                Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=2
            )
            return scan(name="layers")(x, None)[0]

    def output(model, **options):
        abstract = jax.eval_shape(model.init, jax.random.key(0), np.ones((1, 8), "f4"))
        return model.apply(sj.materialize(abstract, 0, NORMAL, **options), np.ones((1, 8), "f4"))

    scanned = output(
        Model(True),
        stacked={"params.layers": 0},
        aliases=lambda name: name.replace("layers.", "layers_"),
    )
    np.testing.assert_allclose(scanned, output(Model(False)), rtol=1e-5)


@pytest.mark.parametrize("spec", [P("x", "y"), P(None, "x", "y")])
def test_a_transposed_stack_is_written_in_place(spec):
    tree = {"layers": leaf(4, 1024, 2048, spec=spec)}
    (stack,) = _leaves.to_draw(tree, NORMAL, None, {"layers": 0}, lambda name: (name, (1, 0)))
    recipe = _materialize._recipe(stack, "philox")
    assert_in_place(
        _materialize._program((recipe,)), _materialize._key_words(stack, recipe, si.key(0))
    )


def test_a_mapping_ties_a_head_to_an_embedding():
    tree = {"embedding": leaf(16, 8), "kernel": leaf(8, 16), "other.kernel": leaf(2, 2)}
    rules = {"*kernel": si.Uniform(), **NORMAL}
    made = sj.materialize(tree, 0, rules, aliases={"kernel": ("embedding", (1, 0))})
    assert_same_bits(made["kernel"].T, tensor("embedding", (16, 8)))
    assert_same_bits(made["embedding"], made["kernel"].T)


def test_an_initializer_makes_the_aliased_tensor():
    rules = {"weight": sj.initializers.normal(0.5)}
    made = sj.materialize({"kernel": leaf(8, 16)}, 0, rules, aliases=TRANSPOSED)
    assert_same_bits(made["kernel"], tensor("weight", (16, 8), si.Normal(std=0.5)).T)


@pytest.mark.parametrize(
    "rule",
    [
        si.VarianceScaling(1, "fan_in", "normal"),
        initializers.lecun_normal(),
        sj.initializers.lecun_normal(),
    ],
)
def test_fans_that_the_transpose_would_swap_are_refused(rule):
    with pytest.raises(ValueError, match=r"wrong fans .* \(16, 8\).* in_axis=1, out_axis=0"):
        sj.materialize({"kernel": leaf(8, 16)}, 0, {"*": rule}, aliases=TRANSPOSED)


def test_a_function_is_asked_only_about_arrays_that_are_no_rng_state():
    tree = {"kernel": leaf(8, 16), "rng": jax.eval_shape(jax.random.key, 0), "act": jax.nn.relu}
    made = sj.materialize(tree, 0, NORMAL, aliases=TRANSPOSED.__getitem__)
    assert_same_bits(made["kernel"], tensor("weight", (16, 8)).T)


@pytest.mark.parametrize(
    ("aliases", "error", "words"),
    [
        ({"a.kernal": "w"}, ValueError, r"unused aliases: 'a\.kernal'"),
        ({"*.kernel": "w"}, ValueError, "unused aliases.*write each name in full"),
        ({"stack": "w"}, ValueError, "unused aliases.*a stacked layer's with its number"),
        ([("a.kernel", "w")], TypeError, "a mapping or a function"),
        ({"a.kernel": (1, 0)}, TypeError, r"'a\.kernel': aliases gives it \(1, 0\)"),
        ({"a.kernel": ("w", "T")}, TypeError, "a tuple of integers"),
        ({}.get, TypeError, "aliases gives it None"),
        ({"a.kernel": ("w", (0, 0))}, ValueError, "list each of them once"),
        ({"a.kernel": ("w", (2, 1, 0))}, ValueError, "list each of them once"),
        ({"stack.0": ("w", (1, 0))}, ValueError, "give all the same"),
        (lambda name: re.sub(r"\d", "", name), ValueError, r"both 'stack\.0' and 'stack\.1'"),
        ({"a.kernel": "b.kernel"}, ValueError, r"the shapes \(4, 8\) and \(8, 4\)"),
        ({"a.kernel": "loaded"}, ValueError, "one keeps its values"),
        ({"a.kernel": "a.weight"}, ValueError, r"'\*\.kernel' matches 'a\.kernel'.*go by aliases"),
    ],
)
def test_aliases_that_do_not_fit_are_refused(aliases, error, words):
    tree = {"a.kernel": leaf(4, 8), "b.kernel": leaf(8, 4), "stack": leaf(2, 4, 4)}
    tree["loaded"] = np.ones((4, 8), "f4")
    rules = {"*.kernel": si.Normal(), "*": si.Constant(0)}
    with pytest.raises(error, match=words):
        sj.materialize(tree, 0, rules, stacked={"stack": 0}, aliases=aliases)

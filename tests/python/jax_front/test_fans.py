"""A rule's fans are those that Flax gives the layer, or there is an error."""

import functools

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from jax.nn import initializers

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits

scaling = functools.partial(si.VarianceScaling, 1, "fan_in", "normal")


def wrapped(**axes):
    return lambda key, shape, dtype: initializers.he_normal(**axes)(key, shape, dtype) / 2**0.5


FAN_IN = [scaling, initializers.lecun_normal, sj.initializers.lecun_uniform, wrapped]


def leaves(**shapes):
    return {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}


def abstract(module, *inputs):
    return jax.eval_shape(module.init, jax.random.key(0), *inputs)["params"]


def assert_refused(words, tree, rules, **options):
    with pytest.raises(ValueError, match=words):
        sj.plan(tree, rules, **options)
    with pytest.raises(ValueError, match=words):
        sj.materialize(tree, 0, rules, **options)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(64, use_bias=False)(x), None


@pytest.mark.parametrize("rule", [*FAN_IN, initializers.orthogonal])
def test_scanned_layers_need_stacked(rule):
    scan = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=4)
    linear = nnx.vmap(lambda key: nnx.Linear(64, 64, use_bias=False, rngs=nnx.Rngs(key)))
    for layers in (
        abstract(scan(), np.ones(64, "f4"), None),
        nnx.eval_shape(lambda: linear(jax.random.split(jax.random.key(0), 4))),
    ):
        tree, rules = {"layers": layers}, {"*": rule()}
        assert_refused(r"kernel.*\(4, 64, 64\): axis 0 is not named.*stacked=", tree, rules)
        (made,) = jax.tree.leaves(sj.materialize(tree, 0, rules, stacked={"layers": 0}))
        assert np.std(np.asarray(made)) == pytest.approx(1 / 8, rel=0.03)


@pytest.mark.parametrize("rule", FAN_IN)
def test_the_errors_spellings_give_flaxs_scales(rule):
    attention = nn.MultiHeadAttention(4, qkv_features=128, use_bias=False)
    tree = abstract(attention, np.ones((1, 64), "f4")) | leaves(experts=(4, 32, 64))
    tree["conv"] = abstract(nn.Conv(64, (3, 3), use_bias=False), np.ones((1, 4, 4, 16), "f4"))
    for name, part in tree.items():
        assert_refused("is not named", {name: part}, {"*": rule()})
    rules = {
        "out.*": rule(in_axis=(0, 1), out_axis=2),
        "conv.*": rule(in_axis=2, out_axis=3),
        "experts": rule(batch_axis=0),
        "*": rule(in_axis=0, out_axis=(1, 2)),
    }
    fans = {"query": 64, "key": 64, "value": 64, "out": 128, "conv": 144, "experts": 32}
    for name, part in sj.materialize(tree, 0, rules).items():
        (made,) = jax.tree.leaves(part)
        assert np.std(np.asarray(made)) == pytest.approx(fans[name] ** -0.5, rel=0.03)


def test_orthogonal_takes_split_heads_by_its_column_axis_or_as_a_matrix():
    def as_matrix(key, shape, dtype):
        rows, *columns = jax.tree.map(int, shape)
        return initializers.orthogonal()(key, (rows, np.prod(columns)), dtype).reshape(shape)

    for rule in (initializers.orthogonal(column_axis=0), as_matrix):
        made = np.reshape(sj.materialize(leaves(q=(8, 2, 4)), 0, {"q": rule})["q"], (8, 8))
        np.testing.assert_allclose(made @ made.T, np.eye(8), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((1, 1, 4, 8), {}),
        ((4, 8), {"out_axis": 0}),
        ((8,), {"in_axis": 0, "out_axis": ()}),
        ((3, 3, 4, 8), {"in_axis": -2, "out_axis": -1}),
        ((8, 4, 3, 3), {"in_axis": 1, "out_axis": 0}),
        ((2, 3, 4, 8), {"in_axis": 2, "out_axis": 3, "batch_axis": 0}),
    ],
)
def test_axes_that_leave_no_doubt_are_taken(shape, axes):
    made = sj.materialize(leaves(w=shape), 0, {"w": scaling(**axes)})["w"]
    assert_same_bits(made, si.generate(si.key(0).fold_in("w"), scaling(**axes), shape))


def test_flaxs_own_initializers_for_embeddings_and_convolutions_are_taken():
    rules = {"table": nn.linear.default_embed_init, "conv": initializers.delta_orthogonal()}
    assert len(sj.plan(leaves(table=(16, 8), conv=(3, 3, 4, 8)), rules)) == 2


@pytest.mark.parametrize("rule", [scaling, initializers.lecun_normal])
@pytest.mark.parametrize(
    ("shape", "axes", "words"),
    [
        ((8, 2, 4), {"in_axis": 0}, "axis 1 is not named"),
        ((8, 2, 4), {"in_axis": 0, "out_axis": 2}, "axis 1 is not named"),
        ((8, 2, 4), {"in_axis": 0, "out_axis": 1}, "axis 2 is not named"),
        ((3, 8, 4), {"in_axis": -1, "out_axis": -2}, "axis 0 is not named"),
        ((3, 8, 2, 4), {"in_axis": 1, "out_axis": (2, 3)}, "axis 0 is not named"),
        ((3, 8, 2, 4), {"batch_axis": 0}, "axis 1 is not named"),
        ((8, 4), {"batch_axis": 0}, "axis 0 more than once"),
        ((8, 4), {"in_axis": 1}, "axis 1 more than once"),
    ],
)
def test_axes_of_another_kind_of_leaf_are_refused(rule, shape, axes, words):
    assert_refused(words, leaves(w=shape), {"w": rule(**axes)})


@pytest.mark.parametrize(
    ("shapes", "rule", "aliases"),
    [
        ([(3, 3, 4, 8), (8, 2, 4)], scaling(-2, -1), None),
        ([(8, 4), (3, 8, 4)], scaling(1, 0), None),
        ([(8, 2, 4), (2, 4, 8)], scaling(0, (1, 2)), None),
        ([(8, 2, 4), (2, 4, 8)], initializers.lecun_normal((0, 1), 2), None),
        ([(8, 2, 4), (2, 4, 8)], initializers.orthogonal(column_axis=0), None),
        ([(4, 8), (4, 8)], scaling(1, 0), {"a": ("weight", (1, 0))}),
    ],
)
def test_one_rule_for_two_kinds_of_leaf_is_refused(shapes, rule, aliases):
    tree = leaves(a=shapes[0], b=shapes[1])
    assert_refused("fans of both '[ab]' .* and '[ab]'", tree, {"*": rule}, aliases=aliases)


def test_one_rule_serves_leaves_of_one_kind():
    tree = leaves(up=(2, 4, 8), down=(2, 8, 4))
    assert len(sj.plan(tree, {"*": scaling(batch_axis=0)})) == 2
    assert len(sj.plan(leaves(a=(3, 3, 4, 8), b=(1, 1, 8, 4)), {"*": scaling(2, 3)})) == 2
    tied, aliases = leaves(table=(16, 8), head=(8, 16)), {"head": ("table", (1, 0))}
    assert len(sj.plan(tied, {"*": scaling(1, 0)}, aliases=aliases)) == 2
    assert_refused("'head'.*outputs would count as", tied, {"*": scaling()}, aliases=aliases)


@pytest.mark.parametrize(
    ("shape", "order", "axes"),
    [
        ((4, 8), (1, 0), (0, 1)),
        ((64, 4, 16), (2, 0, 1), (1, 0)),
        ((64, 8, 8), (2, 0, 1), (1, 0)),
        ((64, 4, 16), (2, 0, 1), (0, 1)),
        ((64, 4, 16), (2, 0, 1), (0, (1, 2))),
        ((64, 4, 16), (2, 0, 1), (-2, -1)),
        ((3, 3, 4, 8), (2, 3, 1, 0), (2, 3)),
    ],
)
def test_axes_that_do_not_fit_the_alias_are_refused(shape, order, axes):
    aliases = {"w": ("weight", order)}
    assert_refused("the alias's axes", leaves(w=shape), {"*": scaling(*axes)}, aliases=aliases)


def test_a_transposed_convolution_takes_its_twins_rule():
    aliases = {"w": ("weight", (2, 3, 0, 1))}
    (entry,) = sj.plan(leaves(w=(3, 3, 8, 4)), {"*": scaling(1, 0)}, aliases=aliases)
    assert entry.std == pytest.approx(1 / 6)

"""A rule's fans are those that Flax gives the layer, or there is an error."""

import functools
import sys

import equinox as eqx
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
    return lambda key, shape, dtype: initializers.he_normal(**axes)(key, [*shape], dtype) / 2**0.5


def jitted(**axes):
    return jax.jit(initializers.lecun_normal(**axes), static_argnums=(1, 2))


FAN_IN = [scaling, initializers.lecun_normal, sj.initializers.lecun_uniform, wrapped, jitted]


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


def test_a_debuggers_trace_function_is_put_back():
    previous, debugger = sys.gettrace(), lambda *event: None
    sys.settrace(debugger)
    try:
        assert_refused("wrong fans", leaves(w=(2, 4, 8)), {"*": wrapped()})
        with pytest.raises(ZeroDivisionError):
            sj.plan(leaves(w=(4, 8)), {"*": lambda *given: 1 / 0})
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("rule", FAN_IN)
def test_equinoxs_weights_have_their_outputs_first(rule):
    def build(key):
        return {
            "conv": eqx.nn.Conv2d(16, 64, 3, use_bias=False, key=key),
            "embed": eqx.nn.Embedding(256, 32, key=key),
            "linear": eqx.nn.Linear(256, 32, use_bias=False, key=key),
        }

    tree, cure = eqx.filter_eval_shape(build, jax.random.key(0)), "Equinox.*in_axis=1, out_axis=0"
    for layer in tree.values():
        assert_refused(cure, layer, {"*": rule()})
    assert_refused(cure, tree["conv"], {"*": rule(in_axis=2, out_axis=3)})
    made = sj.materialize(tree, 0, {"*": rule(in_axis=1, out_axis=0)})
    for name, fan in {"conv": 144, "embed": 32, "linear": 256}.items():
        assert np.std(np.asarray(made[name].weight)) == pytest.approx(fan**-0.5, rel=0.03)


def test_an_embedding_needs_named_axes_where_they_matter():
    linen = abstract(nn.Embed(256, 16), np.ones(1, int))
    for tree in (linen, nnx.eval_shape(lambda: nnx.Embed(256, 16, rngs=nnx.Rngs(0)))):
        assert_refused("embeddings.*in_axis=1, out_axis=0", tree, {"*": wrapped()})
        for rule, fan in [(scaling(1, 0), 16), (scaling(out_axis=0), 16), (scaling(0, 1), 256)]:
            assert sj.plan(tree, {"*": rule})[0].std == pytest.approx(fan**-0.5)
        for rule in (initializers.xavier_uniform(), nn.linear.default_embed_init):
            assert len(sj.plan(tree, {"*": rule})) == 1


def test_one_rule_serves_a_twins_convolutions_matrices_and_embedding():
    tree = leaves(conv=(3, 3, 4, 8), dense=(16, 10), embedding=(32, 4))
    aliases = {"conv": ("c", (2, 3, 1, 0)), "dense": ("d", (1, 0)), "embedding": "e"}
    plan = sj.plan(tree, {"*": scaling(1, 0)}, aliases=aliases)
    assert [entry.std for entry in plan] == pytest.approx([1 / 6, 1 / 4, 1 / 2])


@pytest.mark.parametrize(
    ("shape", "order", "wrong", "fan"),
    [((4, 16, 32), (1, 2, 0), (2, (0, 1)), 64), ((3, 8, 4), (2, 0, 1), (1, 0), 12)],
    ids=["output projection", "1-D transposed convolution"],
)
def test_the_error_names_axes_that_give_the_twins_fan_in(shape, order, wrong, fan):
    tree, aliases = leaves(w=shape), {"w": ("weight", order)}
    assert_refused(r"in_axis=\(1, 2\), out_axis=0", tree, {"*": scaling(*wrong)}, aliases=aliases)
    (entry,) = sj.plan(tree, {"*": scaling((1, 2), 0)}, aliases=aliases)
    assert entry.std == pytest.approx(fan**-0.5)


def test_the_error_says_that_an_initializers_axes_count_from_zero():
    assert_refused("Count from 0", leaves(w=(3, 3, 4, 8)), {"*": initializers.lecun_normal(-2, -1)})


def test_a_transposed_convolution_takes_its_twins_rule():
    aliases = {"w": ("weight", (2, 3, 0, 1))}
    (entry,) = sj.plan(leaves(w=(3, 3, 8, 4)), {"*": scaling(1, 0)}, aliases=aliases)
    assert entry.std == pytest.approx(1 / 6)

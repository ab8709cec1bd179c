"""`materialize` and `plan` on the trees that people have: ties, RNG and optimizer state, scans."""

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from meshes import assert_in_place, mesh_of
from shardinit.jax import _leaves, _materialize

pytestmark = pytest.mark.filterwarnings("error::shardinit.ShardinitWarning")

NORMAL = {"*": si.Normal()}
ZERO = si.Constant(0)
ZEROS = {"*": ZERO}


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.head = nnx.Linear(8, 8, use_bias=False, rngs=rngs)
        self.embed = nnx.Embed(8, 8, rngs=rngs)
        self.head.kernel = self.embed.embedding
        self.first = self.second = nnx.Linear(8, 4, rngs=rngs)


def test_an_nnx_tie_stays_one_variable_with_the_values_of_its_state():
    abstract = nnx.eval_shape(lambda: Tied(nnx.Rngs(0)))
    model = sj.materialize(abstract, 0, NORMAL)
    assert model.head.kernel is model.embed.embedding and model.first.bias is model.second.bias
    assert isinstance(abstract.embed.embedding.get_value(), jax.ShapeDtypeStruct)
    assert len(sj.plan(abstract, NORMAL)) == 3
    from_state = sj.materialize(nnx.state(abstract), 0, NORMAL)
    jax.tree.map(assert_same_bits, nnx.state(model), from_state)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_rng_state_gets_usable_keys_with_no_rule(impl):
    def build():
        rngs = nnx.Rngs(jax.random.key(0, impl=impl))
        dropouts = [nnx.Dropout(0.5, rngs=rngs) for _ in range(2)]
        return nnx.Sequential(nnx.Linear(64, 64, rngs=rngs), *dropouts)

    def masks(seed, rules):
        model = sj.materialize(nnx.eval_shape(build), seed, rules)
        assert model.layers[1].rngs.count[...] == 0
        return [np.asarray(each(np.ones(64))).tobytes() for each in model.layers[1:] * 2]

    first = masks(0, {"*.kernel": si.Normal(), "*.bias": si.Constant(0)})
    assert first == masks(0, NORMAL)
    assert len({*first, *masks(1, NORMAL)}) == 8


def test_an_array_of_keys_keeps_its_sharding_and_has_its_names_words():
    sharding = NamedSharding(mesh_of(), P("x"))
    tree = {"rng": jax.ShapeDtypeStruct((8,), jax.random.key(0).dtype, sharding=sharding)}
    keys = sj.materialize(tree, 3, {})["rng"]
    assert keys.sharding.is_equivalent_to(sharding, 1) and sj.plan(tree, {}).nbytes == 2 * 8
    assert_same_bits(
        jax.random.key_data(keys), si.generate(si.key(3).fold_in("rng"), si.Bits(), (8, 2))
    )


def linen_state():
    params = nn.Dense(4).init(jax.random.key(0), np.ones(4))["params"]
    return TrainState.create(apply_fn=None, params=params, tx=optax.adamw(1e-3))


def nnx_optimizer():
    return nnx.Optimizer(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), optax.adam(1e-3), wrt=nnx.Param)


@pytest.mark.parametrize(
    "abstract",
    [
        lambda: jax.eval_shape(linen_state),
        lambda: nnx.eval_shape(nnx_optimizer),
        lambda: nnx.state(nnx.eval_shape(nnx_optimizer)),
    ],
)
@pytest.mark.parametrize(
    ("rule", "moment"),
    [({"*.kernel": si.Normal()}, "kernel"), ({"*.mu.bias": si.Normal()}, "bias")],
)
def test_a_random_rule_that_reaches_optimizer_state_is_refused(abstract, rule, moment):
    rules = {**rule, "*": si.Constant(0)}
    for call in (lambda: sj.plan(abstract(), rules), lambda: sj.materialize(abstract(), 0, rules)):
        with pytest.raises(ValueError, match=rf"opt_state\.0\.mu\.{moment}.*optimizer's state"):
            call()


def test_a_weights_constant_may_not_reach_its_moments_but_their_own_may():
    abstract = jax.eval_shape(linen_state)
    with pytest.raises(ValueError, match=r"'\*\.bias' matches 'opt_state\.0\.mu\.bias'"):
        sj.materialize(abstract, 0, {"*.bias": si.Constant(1), "*": si.Constant(0)})
    state = sj.materialize(abstract, 0, {"*.nu.*": si.Constant(0.5), "opt_state.*": ZERO, **ZEROS})
    assert (state.opt_state[0].nu["bias"] == 0.5).all()


def test_a_rule_before_it_cures_that():
    rules = {"opt_state.*": si.Constant(0), "*.kernel": si.Normal(), "*": si.Constant(0)}
    state = sj.materialize(jax.eval_shape(linen_state), 0, rules)
    assert state.params["kernel"].any() and not state.opt_state[0].mu["kernel"].any()


def test_a_catch_all_is_no_rule_for_optimizer_state_nor_a_glob_for_its_hyperparameters():
    params = {"w": jax.ShapeDtypeStruct((4,), "float32")}
    with pytest.raises(ValueError, match=r"sum_of_squares\.w.*optimizer's state"):
        sj.plan(jax.eval_shape(optax.adagrad(0.1).init, params), ZEROS)
    tree = {"opt": jax.eval_shape(optax.inject_hyperparams(optax.sgd)(0.5).init, params)}
    with pytest.raises(ValueError, match=r"'opt\.hyperparams\.learning_rate'.*ends in its name"):
        sj.plan(tree, {"opt.*": ZERO})
    made = sj.materialize(tree, 0, {"*.learning_rate": si.Constant(0.5), "opt.*": ZERO})
    assert made["opt"].hyperparams["learning_rate"] == 0.5


def nnx_cache():
    return {name: nnx.Cache(jax.ShapeDtypeStruct((4,), "float32")) for name in ("index", "kv")}


def linen_cache():
    attention = nn.MultiHeadAttention(2, decode=True)
    return jax.eval_shape(attention.init, jax.random.key(0), np.ones((1, 4, 8)))


def linen_norm():
    norm = nn.BatchNorm(use_running_average=True)
    return jax.eval_shape(norm.init, jax.random.key(0), np.ones((2, 4)))


def nnx_norm():
    return nnx.eval_shape(lambda: nnx.BatchNorm(4, rngs=nnx.Rngs(0)))


def equinox_norm():
    return eqx.nn.BatchNorm(4, "batch", mode="ema")


def haiku_state():
    average = {"average": jax.ShapeDtypeStruct((4,), "float32")}
    return {"batch_norm/~/mean_ema": average, "batch_norm/~/var_ema": average}


@pytest.mark.parametrize(
    ("abstract", "name"),
    [
        (linen_norm, "batch_stats.var"),
        (lambda: {"state": linen_norm()}, "state.batch_stats.var"),
        (nnx_norm, "var"),
        (lambda: nnx.state(nnx_norm()), "var"),
        (lambda: eqx.filter_eval_shape(equinox_norm), "ema_state_index.init.1"),
        (lambda: eqx.filter_eval_shape(lambda: eqx.nn.State(equinox_norm())), "1.1"),
        (haiku_state, "batch_norm/~/var_ema.average"),
        (linen_cache, "cache.cached_key"),
        (nnx_cache, "kv"),
    ],
)
def test_a_random_rule_reaches_state_only_by_its_name_and_a_catch_all_never(abstract, name):
    rest = {"?*": si.Constant(1)}
    for rules in (ZEROS, NORMAL, {f"{name[:-1]}*": si.Normal(), **rest}):
        with pytest.raises(ValueError, match=f"'{name}'.*running statistics"):
            sj.materialize(abstract(), 0, rules)
    plan = sj.plan(abstract(), {name: si.Uniform(), **rest})
    assert [tensor.name for tensor in plan if tensor.distribution == si.Uniform()] == [name]


def test_an_untyped_key_needs_a_rule_of_its_own():
    tree = {"rng": jax.eval_shape(jax.random.PRNGKey, 0)}
    with pytest.raises(ValueError, match=r"'rng'.*Bits\(\) for a key"):
        sj.plan(tree, ZEROS)
    assert sj.materialize(tree, 0, {"rng": si.Bits()})["rng"].all()


def test_real_statistics_optimizer_state_and_rng_state_need_no_rule_of_their_own():
    norm = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    head = nnx.eval_shape(lambda: nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    model = nnx.Sequential(norm, nnx.Dropout(0.5, rngs=nnx.Rngs(3)), head)
    tree = {"model": model, "optimizer": optax.adam(1e-3).init(np.ones(4))}
    assert [tensor.name for tensor in sj.plan(tree, NORMAL)] == [
        "model.layers.2.bias",
        "model.layers.2.kernel",
    ]
    made = sj.materialize(tree, 0, NORMAL)["model"]
    assert made.layers[1].rngs.key.get_value() is model.layers[1].rngs.key.get_value()
    assert (made.layers[0].var[...] == 1).all() and np.isfinite(made(np.ones((2, 4)))).all()


LAYER = {"kernel": ((16, 24), "float32"), "scale": ((24,), "bfloat16"), "index": ((2,), "int32")}
RULES = {
    "layers.0.kernel": si.Constant(0.5),
    "layers.[23].kernel": si.Uniform(),
    "*.kernel": si.VarianceScaling(2, "fan_in", "truncated_normal"),
    "layers.5.index": si.Constant(7),
    "*.index": si.Constant(1),
    "*": si.Normal(),
}


def layer(count=None, axis=0, spec=None, kind=AxisType.Auto):
    def leaf(shape, dtype):
        shape = list(shape)
        if count is not None:
            shape.insert(axis % (len(shape) + 1), count)
        is_sharded = spec is not None and len(shape) == 3
        sharding = NamedSharding(mesh_of(kind=kind), spec if is_sharded else P())
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    return {name: leaf(*each) for name, each in LAYER.items()}


@pytest.mark.parametrize("algorithm", ["philox", "threefry"])
@pytest.mark.parametrize(
    ("axis", "spec", "kind"),
    [
        (0, P("x", None, "y"), AxisType.Auto),
        (1, P("x", "y"), AxisType.Auto),
        (-1, P(None, ("x", "y")), AxisType.Explicit),
    ],
)
def test_scanned_layers_equal_unrolled_ones(axis, spec, kind, algorithm):
    head = layer()["kernel"]
    scanned = {"layers": layer(8, axis, spec, kind), "layers_head": head}
    unrolled = {"layers": [layer()] * 8, "layers_head": head}
    made = sj.materialize(scanned, 1, RULES, stacked={"layers": axis}, algorithm=algorithm)
    expected = sj.materialize(unrolled, 1, RULES, algorithm=algorithm)
    assert_same_bits(made["layers_head"], expected["layers_head"])
    for name, array in made["layers"].items():
        assert array.sharding == scanned["layers"][name].sharding
        assert_same_bits(array, np.stack([each[name] for each in expected["layers"]], axis))


def test_scans_within_scans_equal_unrolled_ones():
    rules = {"blocks.1.experts.[01].w": si.Constant(0), "*": RULES["*.kernel"]}
    scanned = {"blocks": {"experts": {"w": jax.ShapeDtypeStruct((5, 4, 3, 6), "float32")}}}
    experts = {"experts": [{"w": jax.ShapeDtypeStruct((5, 6), "float32")}] * 4}
    made = sj.materialize(scanned, 1, rules, stacked={"blocks.experts": 1, "blocks": 2})
    blocks = sj.materialize({"blocks": [experts] * 3}, 1, rules)["blocks"]
    expected = np.array([[expert["w"] for expert in block["experts"]] for block in blocks])
    assert_same_bits(made["blocks"]["experts"]["w"], expected.transpose(2, 1, 0, 3).copy())


@pytest.mark.parametrize("rules", [NORMAL, {"layers.0.w": si.Constant(0), **NORMAL}])
@pytest.mark.parametrize("spec", [P("x", "y"), P("x", None, "y")])
def test_scanned_layers_are_written_in_place(rules, spec):
    sharding = NamedSharding(mesh_of(), spec)
    tree = {"layers": {"w": jax.ShapeDtypeStruct((1024, 8, 2048), "float32", sharding=sharding)}}
    (leaf,) = _leaves.to_draw(tree, rules, None, {"layers": 1}, None)
    recipe = _materialize._recipe(leaf, "philox")
    assert_in_place(
        _materialize._program((recipe,)), _materialize._key_words(leaf, recipe, si.key(0))
    )


def test_a_rule_for_a_stacks_own_name_is_not_lost_to_a_later_one():
    wi = jax.ShapeDtypeStruct((8, 2, 4), "float32")
    tree, stacked = {"mlp": {"wi": wi}, "moe": {"wi": wi}}, {"mlp.wi": 1}
    with pytest.raises(ValueError, match=r"'\*\.wi' matches 'mlp\.wi'.*'mlp\.wi\.0' would get"):
        sj.plan(tree, {"*.wi": ZERO, **NORMAL}, stacked=stacked)
    with pytest.raises(ValueError, match=r"unused rules: 'mlp\.wi'.*layer's number"):
        sj.plan(tree, {"mlp.wi": ZERO, **NORMAL}, stacked=stacked)
    plan = sj.plan(tree, {"*.wi.*": ZERO, "*.wi": ZERO, **NORMAL}, stacked=stacked)
    assert [tensor.distribution for tensor in plan] == [ZERO, ZERO]


def test_the_plan_shows_each_run_of_layers():
    plan = sj.plan(
        {"layers": {"kernel": layer(8)["kernel"]}},
        dict(list(RULES.items())[:3]),
        stacked={"layers": 0},
    )
    assert [each.name[13:] for each in plan] == ["[0:1]", "[1:2]", "[2:4]", "[4:8]"]
    assert plan[2].distribution == si.Uniform() and plan.nbytes == 8 * 16 * 24 * 4
    assert plan[3].std == pytest.approx((2 / 16) ** 0.5)  # from one layer's fans


@pytest.mark.parametrize(
    ("stacked", "error", "words"),
    [
        ({"layer": 0}, ValueError, "no leaf's name begins with it"),
        ({"layers": 2}, ValueError, r"'layers\.index'.* has no axis 2"),
        (["layers"], TypeError, "must map paths to axes"),
    ],
)
def test_a_stacking_that_does_not_fit_is_refused(stacked, error, words):
    with pytest.raises(error, match=words):
        sj.materialize({"layers": layer(8)}, 0, NORMAL, stacked=stacked)

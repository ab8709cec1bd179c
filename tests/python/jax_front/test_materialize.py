import contextlib
import warnings

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import golden
import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from meshes import assert_in_place, mesh_of
from shardinit.jax import _materialize
from shardinit.jax._leaves import to_draw

NORMAL = {"*": si.Normal()}


def leaf(shape, spec=None, dtype="float32"):
    return jax.ShapeDtypeStruct(
        shape, dtype, sharding=None if spec is None else NamedSharding(mesh_of(), spec)
    )


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


def test_golden_digests_hold():
    with jax.enable_x64():
        for row in golden.ROWS:
            tree = {golden.NAME: leaf(golden.SHAPE, P("x", "y"), row.dtype)}
            made = sj.materialize(tree, golden.ROOT_KEY, {"*": row.dist}, algorithm=row.algorithm)
            assert golden.digest(made[golden.NAME]) == row.near, row


def test_names_are_paths_and_the_first_rule_wins():
    tree = {
        "layers": [{"w": leaf((8, 8), P("y", "x")), "b": leaf((8,))}],
        "step": leaf((), dtype="int32"),
    }
    made = sj.materialize(
        tree, jax.random.key(4), {"*.b": si.Uniform(), "step": si.Constant(3), **NORMAL}
    )
    layer = made["layers"][0]
    assert_same_bits(layer["w"], si.generate(si.key(4).fold_in("layers.0.w"), si.Normal(), (8, 8)))
    assert_same_bits(layer["b"], si.generate(si.key(4).fold_in("layers.0.b"), si.Uniform(), 8))
    assert_same_bits(made["step"], np.int32(3))
    assert layer["w"].sharding == tree["layers"][0]["w"].sharding


def test_flax_boxes_are_no_part_of_a_name():
    init = nn.with_partitioning(nn.initializers.zeros, ("x", None))
    linen = jax.eval_shape(nn.Dense(4, kernel_init=init).init, jax.random.key(0), np.ones(4))[
        "params"
    ]
    module = nnx.eval_shape(lambda: nnx.Linear(4, 4, rngs=nnx.Rngs(0)))
    with jax.set_mesh(mesh_of()):
        for tree in (linen, nnx.state(module), module):
            assert [tensor.name for tensor in sj.plan(tree, NORMAL)] == ["bias", "kernel"]
        assert_same_bits(
            sj.materialize(module, 0, NORMAL).kernel[...],
            sj.materialize(linen, 0, NORMAL)["kernel"].value,
        )


def test_shardings_from_eval_shape_take_the_current_mesh():
    with jax.set_mesh(mesh_of(kind=AxisType.Explicit)):
        tree = jax.eval_shape(lambda: {"w": jax.numpy.zeros((8, 8), out_sharding=P("x"))})
        assert sj.materialize(tree, 0, NORMAL)["w"].addressable_shards[0].data.shape == (2, 8)


def test_neither_depth_nor_variety_costs_a_compilation_for_each_parameter():
    layer = {"w": leaf((16, 24), P("x")), "v": leaf((24, 16), P("y"))}
    tree = {"layers": [layer] * 100, "others": [leaf((8, n), P("x")) for n in range(1, 40)]}
    with compilations() as seen:
        sj.materialize(tree, 0, NORMAL)
    assert len(seen) == 2


def test_a_plan_is_printable_and_allocates_nothing():
    plan = sj.plan({"w": leaf((2**20, 2**20), P("x", "y"), "bfloat16")}, NORMAL)
    assert plan.nbytes == 2**38
    assert " ".join(str(plan).splitlines()[1].split()) == (
        "w (1048576, 1048576) (262144, 524288) bfloat16 Normal(mean=0.0, std=1.0) "
        "1 [-inf, inf] 274,877,906,944"
    )


def test_rules_must_cover_the_tree_and_all_be_used():
    tree = {"a": leaf((4,)), "b": leaf((4,))}
    with pytest.raises(ValueError, match="no rule matches 'b'"):
        sj.materialize(tree, 0, {"a": si.Normal()})
    with pytest.raises(ValueError, match=r"unused rules.*'b'"):
        sj.materialize(tree, 0, {**NORMAL, "b": si.Uniform()})
    for only_missing in (None, True, False):
        with pytest.raises(ValueError, match=r"unused rules.*'\*\.kernal'"):
            sj.plan(tree, {"*.kernal": si.Uniform(), **NORMAL}, only_missing=only_missing)
    assert len(sj.plan(tree, {"[ab]": si.Uniform(), **NORMAL})) == 2
    with pytest.raises(ValueError, match="parameter 'a': in_axis"):
        sj.materialize(tree, 0, {"*": si.VarianceScaling(1, "fan_in", "normal")})
    with pytest.raises(ValueError, match=r"several leaves are named 'a\.b'"):
        sj.materialize({"a": {"b": leaf((4,))}, "a.b": leaf((4,))}, 0, NORMAL)


def test_progress_is_shown(capsys):
    sj.materialize({"a": leaf((256,))}, 0, NORMAL, progress=True)
    assert "1.00k/1.00k" in capsys.readouterr().err


def test_large_tensors_get_a_batch_each_so_that_ctrl_c_acts_between_them():
    tree = [leaf((2**14, 2**13 + n)) for n in range(3)]
    recipes = [
        _materialize._recipe(each, "philox") for each in to_draw(tree, NORMAL, None, {}, None)
    ]
    sizes = [each.nbytes for each in sj.plan(tree, NORMAL)]
    assert list(_materialize._batches(recipes, sizes)) == [[0], [1], [2]]


@pytest.mark.parametrize("only_missing", [None, True])
@pytest.mark.parametrize("rules", [NORMAL, {"head": si.Normal()}, {"head": si.Normal(), **NORMAL}])
def test_real_leaves_are_kept_and_abstract_ones_drawn_as_in_a_full_draw(rules, only_missing):
    abstract = {"body": leaf((8, 8)), "head": leaf((8, 4), P("x"))}
    real = {
        "body": jax.numpy.ones((8, 8)),
        "host": np.ones(3),
        "scalar": np.float32(2),
        "reference": jax.new_ref(jax.numpy.ones(2)),
        "rng": jax.random.key(5),
        "step": 7,
        "act": jax.nn.relu,
    }
    mixed = abstract | real
    with warnings.catch_warnings(action="error"):
        made = sj.materialize(mixed, 1, rules, only_missing=only_missing)
        plan = sj.plan(mixed, rules, only_missing=only_missing)
    assert all(made[name] is value for name, value in real.items())
    assert_same_bits(made["head"], sj.materialize(abstract, 1, NORMAL)["head"])
    assert [tensor.name for tensor in plan] == ["head"]


def test_a_tree_with_nothing_abstract_is_refused_unless_the_call_says_what_to_do():
    real = {"body": jax.numpy.ones(4)}
    for call in (
        lambda: sj.plan(real, NORMAL),
        lambda: sj.materialize(real, 1, NORMAL),
        lambda: jax.jit(lambda tree: sj.materialize(tree, 1, NORMAL))(real),
    ):
        with pytest.raises(ValueError, match=r"nothing to write: 'body'.*only_missing=False"):
            call()
    assert sj.materialize(real, 1, NORMAL, only_missing=True)["body"] is real["body"]
    assert_same_bits(
        sj.materialize(real, 1, NORMAL, only_missing=False)["body"],
        si.generate(si.key(1).fold_in("body"), si.Normal(), 4),
    )
    assert sj.materialize({}, 1, NORMAL) == {}


def test_a_tracer_is_kept_like_the_array_that_it_stands_for():
    def with_head(body):
        return sj.materialize({"body": body, "head": leaf((4,))}, 1, NORMAL)

    jax.tree.map(
        assert_same_bits, jax.jit(with_head)(np.ones(4, "f4")), with_head(np.ones(4, "f4"))
    )


def test_a_rule_for_kept_leaves_alone_is_refused_unless_they_are_meant_to_be_kept():
    mixed = {"body": jax.numpy.ones(4), "head": leaf((4,))}
    rules = {"bod*": si.Uniform(), **NORMAL}
    with pytest.raises(ValueError, match=r"'bod\*' matches 'body'.*only_missing=True"):
        sj.materialize(mixed, 1, rules)
    assert sj.materialize(mixed, 1, rules, only_missing=True)["body"] is mixed["body"]
    assert_same_bits(
        sj.materialize(mixed, 1, rules, only_missing=False)["body"],
        si.generate(si.key(1).fold_in("body"), si.Uniform(), 4),
    )


def test_a_leaf_that_is_no_array_cannot_be_replaced():
    with pytest.raises(TypeError, match="'step' is 7"):
        sj.materialize({"w": leaf((4,)), "step": 7}, 1, NORMAL, only_missing=False)


def test_a_memory_kind_and_a_layout_are_kept():
    host = NamedSharding(mesh_of(), P("x"), memory_kind="pinned_host")
    columns = Format(Layout((1, 0)), NamedSharding(mesh_of(), P("x", "y")))
    tree = [jax.ShapeDtypeStruct((512, 256), "float32", sharding=each) for each in (host, columns)]
    made = sj.materialize(tree, 0, NORMAL)
    assert made[0].sharding == host and made[1].format.layout.major_to_minor == (1, 0)
    for name, array in enumerate(made):
        assert_same_bits(array, si.generate(si.key(0).fold_in(str(name)), si.Normal(), (512, 256)))
    recipe = _materialize._recipe(to_draw(tree, NORMAL, None, {}, None)[1], "philox")
    copy = 0 if jax.__version_info__ < (0, 12) else 512 * 256 * 4 // 8  # 0.12's XLA makes one.
    assert_in_place(_materialize._program((recipe,)), [np.zeros(2, "u4")], limit=copy + 1024)
    assert sj.normal(0, (8, 8), out_sharding=host).sharding == host


def test_a_constant_is_exact_or_refused():
    def made(value, dtype):
        return sj.materialize([leaf((8,), P("x"), dtype)], 0, {"*": si.Constant(value)})[0]

    for value, dtype in [(0.0, "f4"), (-0.0, "f4"), (2**32 - 1, "u4"), (True, "bool")]:
        assert_same_bits(made(value, dtype), np.full(8, value, dtype))
    for value, dtype in [(300, "int8"), (0.5, "int32"), (1e5, "float16")]:
        with pytest.raises(ValueError, match=f"parameter '0': {dtype} cannot hold"):
            made(value, dtype)


def test_a_traced_key_is_refused_with_a_cure():
    tree = {"w": jax.ShapeDtypeStruct((2,), "float32")}
    with pytest.raises(TypeError, match=r"the key is traced.*outside jax\.jit"):
        jax.jit(lambda key: sj.materialize(tree, key, NORMAL))(jax.random.key(0))

"""`materialize` and `plan` place Flax's leaves by their axis names, or refuse."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from flax.linen import partitioning
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit as si
import shardinit.jax as sj
from bitwise import assert_same_bits
from meshes import mesh_of

NORMAL = {"*": si.Normal()}
AXIS_RULES = (("embed", "x"), ("mlp", "x"), ("mlp", "y"), ("heads", ["x", "y"]), ("kv", None))
KERNEL = jax.ShapeDtypeStruct((16, 8), "float32")
WHOLE = si.generate(si.key(0).fold_in("kernel"), si.Normal(), (16, 8))


def dense(annotate, names, **options):
    layer = nn.Dense(8, kernel_init=annotate(nn.initializers.zeros, names, **options))
    return jax.eval_shape(layer.init, jax.random.key(0), np.ones((1, 16)))["params"]


def assert_placed(tree, sharding):
    """The plan and the array agree, and the values ignore the placement."""
    kernel = jax.tree.leaves(sj.materialize(tree, 0, NORMAL)["kernel"])[0]
    assert kernel.sharding.is_equivalent_to(sharding, 2)
    assert sj.plan(tree, NORMAL)[-1].local_shape == sharding.shard_shape((16, 8))
    assert_same_bits(kernel, WHOLE)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("annotate", "names", "spec"),
    [
        (nn.with_partitioning, ("y", "x"), P("y", "x")),
        (nn.with_partitioning, (("x", "y"),), P(("x", "y"))),
        (nn.with_partitioning, ("embed", "kv"), P("x")),
        (nn.with_logical_partitioning, ("mlp", "embed"), P("y", "x")),
        (nn.with_logical_partitioning, ("kv", "heads"), P(None, ("x", "y"))),
        (nn.with_logical_partitioning, ("heads", "embed"), P(None, "x")),
    ],
)
def test_linens_names_place_a_kernel_and_a_bias_without_any_is_replicated(
    annotate, names, spec, kind
):
    mesh, tree = mesh_of(kind=kind), dense(annotate, names)
    with jax.set_mesh(mesh), nn.logical_axis_rules(AXIS_RULES):
        assert_placed(tree, NamedSharding(mesh, spec))
        made = sj.materialize(tree, 0, NORMAL)
    assert made["kernel"].names == names
    assert made["bias"].sharding.is_equivalent_to(NamedSharding(mesh, P()), 1)


def test_the_replicated_type_that_an_explicit_mesh_gives_a_leaf_does_not_hide_its_names():
    mesh = mesh_of(kind=AxisType.Explicit)
    with jax.set_mesh(mesh):
        tree = dense(nn.with_logical_partitioning, ("embed", "mlp"))
        assert tree["kernel"].value.sharding.spec == P(None, None)
        with nn.logical_axis_rules(AXIS_RULES):
            assert_placed(tree, NamedSharding(mesh, P("x", "y")))


def test_a_boxs_own_mesh_and_rules_come_before_the_active_ones():
    own = mesh_of(order=range(7, -1, -1))
    tree = {"kernel": nn.LogicallyPartitioned(KERNEL, ("embed", None), own, [("embed", "y")])}
    assert_placed(tree, NamedSharding(own, P("y")))
    with jax.set_mesh(mesh_of()), nn.logical_axis_rules(AXIS_RULES):
        assert_placed(tree, NamedSharding(own, P("y")))


@pytest.mark.parametrize("spec", [P(), P("y")])
def test_a_leafs_own_sharding_comes_before_its_names(spec):
    sharding = NamedSharding(mesh_of(), spec)
    kernel = jax.ShapeDtypeStruct((16, 8), "float32", sharding=sharding)
    assert_placed({"kernel": nn.LogicallyPartitioned(kernel, ("embed", "mlp"))}, sharding)


def test_nnx_names_place_leaves_that_eval_shape_has_left_without_a_sharding():
    options = {"kernel_init": nnx.with_partitioning(nn.initializers.zeros, ("embed", "y"))}
    with jax.set_mesh(mesh_of()), nn.logical_axis_rules(AXIS_RULES[:1]):
        state = jax.eval_shape(lambda: nnx.state(nnx.Linear(16, 8, rngs=nnx.Rngs(0), **options)))
        bridged = nnx.bridge.to_linen(nnx.Linear, 16, 8, **options)
        params = jax.eval_shape(bridged.init, jax.random.key(0), np.ones((1, 16)))["params"]
        for tree in (state, params):
            assert_placed(tree, NamedSharding(mesh_of(), P("x", "y")))
    with jax.set_mesh(mesh_of()), pytest.raises(ValueError, match="come to 'embed'"):
        sj.plan(state, NORMAL)


def test_names_in_a_collection_of_their_own_place_their_leaves():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self):
            return partitioning.param_with_axes(
                "kernel", nn.initializers.zeros, (16, 8), axes=("mlp", "embed")
            )

    variables = jax.eval_shape(Layer().init, jax.random.key(0))
    with jax.set_mesh(mesh_of()), nn.logical_axis_rules(AXIS_RULES):
        assert sj.materialize(variables, 0, NORMAL)["params"]["kernel"].sharding.spec == P("y", "x")


def test_a_plan_needs_no_devices():
    tree = {"kernel": nn.Partitioned(jax.ShapeDtypeStruct((4096, 8), "float32"), ("fsdp", None))}
    with jax.sharding.use_abstract_mesh(AbstractMesh((1024,), ("fsdp",))):
        assert sj.plan(tree, NORMAL)[0].local_shape == (4, 8)
        with pytest.raises(ValueError, match="names no devices"):
            sj.materialize(tree, 0, NORMAL)


def test_names_place_a_leaf_under_jit_and_without_it():
    tree = {"kernel": nn.Partitioned(KERNEL, ("x", "y"))}
    sharding = NamedSharding(mesh_of(), P("x", "y"))
    with jax.set_mesh(mesh_of()):
        jitted = jax.jit(lambda: sj.materialize(tree, 0, NORMAL))()["kernel"].value
        with jax.disable_jit():
            assert_placed(tree, sharding)
    assert jitted.sharding.is_equivalent_to(sharding, 2)
    assert_same_bits(jitted, WHOLE)


@pytest.mark.parametrize(
    ("box", "words"),
    [
        (nn.LogicallyPartitioned(KERNEL, ("embd", "mlp")), r"where 'embd' .*\('embd', None\)"),
        (nn.LogicallyPartitioned(KERNEL, ("x", None)), "no logical axis rule says where 'x'"),
        (nn.LogicallyPartitioned(KERNEL, ("a", None), rules=[("a", "z")]), "come to 'z'"),
        (nn.Partitioned(KERNEL, ("z", None)), "no logical axis rule says where 'z'"),
        (nn.Partitioned(KERNEL, ("x", P.UNCONSTRAINED)), "come to UNCONSTRAINED"),
        (nn.Partitioned(KERNEL, ("x", "x")), "a mesh axis twice"),
        (nn.Partitioned(KERNEL, ("x", None, "y")), "too many"),
        (nn.Partitioned(jax.ShapeDtypeStruct((6, 8), "float32"), ("x",)), "divi"),
    ],
)
def test_names_that_come_to_no_sharding_are_refused(box, words):
    tree = {"kernel": box}
    with jax.set_mesh(mesh_of()), nn.logical_axis_rules(AXIS_RULES):
        for call in (lambda: sj.plan(tree, NORMAL), lambda: sj.materialize(tree, 0, NORMAL)):
            with pytest.raises(ValueError, match=f"(?s)parameter 'kernel': .*{words}"):
                call()


@pytest.mark.parametrize("eval_shape", [nnx.eval_shape, jax.eval_shape])
@pytest.mark.parametrize("stacked", [None, {"layers": 0}])
def test_mapped_layers_need_a_name_for_their_axis(eval_shape, stacked):
    def layer(key):
        init = nnx.with_partitioning(nn.initializers.zeros, ("x", "y"))
        return nnx.Linear(16, 8, kernel_init=init, rngs=nnx.Rngs(key))

    def layers(**options):
        keys = jax.random.split(jax.random.key(0), 8)
        return {"layers": eval_shape(lambda: nnx.vmap(layer, **options)(keys))}

    with jax.set_mesh(mesh_of()):
        with pytest.raises(ValueError, match=r"too few .*\(8, 16, 8\).*transform_metadata"):
            sj.plan(layers(), NORMAL, stacked=stacked)
        named = layers(transform_metadata={nnx.PARTITION_NAME: None})
        made = sj.materialize(named, 0, NORMAL, stacked=stacked)
    assert made["layers"].kernel[...].sharding.spec == P(None, "x", "y")


def test_stacked_must_agree_with_the_axis_that_is_named_layers():
    tree = {"scan": nn.LogicallyPartitioned(KERNEL, ("embed", "layers"))}
    with jax.set_mesh(mesh_of()), nn.logical_axis_rules((*AXIS_RULES, ("layers", None))):
        with pytest.raises(ValueError, match="layers on axis 1, and stacked= on axis 0"):
            sj.plan(tree, NORMAL, stacked={"scan": 0})
        assert len(sj.plan(tree, NORMAL, stacked={"scan": -1})) == 1


def test_names_need_a_mesh_and_rules_unless_there_is_one_device(monkeypatch):
    tree = dense(nn.with_logical_partitioning, ("embed", "mlp"))
    with jax.set_mesh(mesh_of()), pytest.raises(ValueError, match=r"nn\.logical_axis_rules"):
        sj.materialize(tree, 0, NORMAL)
    with pytest.raises(ValueError, match=r"no mesh is set: call under jax\.set_mesh"):
        sj.materialize(tree, 0, NORMAL)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    assert_same_bits(sj.materialize(tree, 0, NORMAL)["kernel"].value, WHOLE)


@pytest.mark.parametrize("place", [None, NamedSharding(mesh_of(), P())], ids=str)
def test_names_place_a_real_array_that_nothing_has_placed(place):
    def replaced(names):
        tree = {"kernel": nn.LogicallyPartitioned(real, names)}
        return sj.materialize(tree, 0, NORMAL, only_missing=False)["kernel"].value

    real = jax.device_put(np.zeros((16, 8), "f4"), place)
    with jax.set_mesh(mesh_of()), nn.logical_axis_rules(AXIS_RULES):
        made = replaced(("embed", "mlp"))
        with pytest.raises(ValueError, match="no logical axis rule says where 'typo'"):
            replaced(("embed", "typo"))
    assert made.sharding == NamedSharding(mesh_of(), P("x", "y"))
    assert_same_bits(made, WHOLE)


def test_a_leaf_that_is_kept_needs_no_placement():
    body = nn.LogicallyPartitioned(np.ones((4, 4)), ("embed", "mlp"))
    assert sj.materialize({"body": body, "kernel": KERNEL}, 0, NORMAL)["body"] is body

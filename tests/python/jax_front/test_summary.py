"""`sj.summary`. test_processes.py has it on two processes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType

import shardinit as si
import shardinit.jax as sj
from meshes import mesh_of
from processes import peak_growth

WHOLE = si.generate(0, si.Normal(), (8, 16, 24), "bfloat16")


def placed(array, *spec, kind=AxisType.Auto):
    return jax.device_put(array, jax.NamedSharding(mesh_of(kind=kind), jax.P(*spec)))


@pytest.mark.parametrize("spec", [(), ("x",), (None, "y", "x"), (("y", "x"),), ("y", None, "x")])
def test_every_mesh_has_the_digest_of_the_whole(spec):
    expected = si.summary({"a.w": WHOLE})
    report = sj.summary({"a": {"w": placed(WHOLE, *spec)}})
    assert report == expected and report.findings == []
    assert report["a.w"].std == pytest.approx(expected["a.w"].std, rel=1e-12)


def test_another_layout_is_read_in_windows_under_an_active_mesh():
    array = placed(WHOLE, "x", kind=AxisType.Explicit)
    transposed = jax.device_put(array, Format(Layout((2, 0, 1)), array.sharding))
    with jax.set_mesh(array.sharding.mesh):
        assert sj.summary({"w": transposed}) == si.summary({"w": WHOLE})


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize(("count", "rows"), [(1, 2**13), (64, 2**7)])
def test_arrays_are_not_copied(count, rows, order):
    place = Format(Layout(order), jax.sharding.SingleDeviceSharding(jax.devices()[0]))
    ones = jax.jit(lambda: jnp.ones((rows, 2**14), "bfloat16"), out_shardings=place)
    sj.summary([ones()])  # This compiles the windows.
    arrays = [ones().block_until_ready() for _ in range(count)]
    assert peak_growth(lambda: sj.summary(arrays)) < 64 * 2**20


@pytest.mark.parametrize("spec", [(), ("x", "y"), (None, "x", "y")])
def test_stacked_and_transposed_leaves_count_as_the_tensors_that_they_stand_for(spec):
    def alias(name):
        return name.replace("kernel", "weight"), (1, 0)

    tree = {"layers": {"kernel": placed(WHOLE, *spec)}}
    unrolled = {f"layers.{n}.weight": WHOLE[:, n].T for n in range(16)}
    assert sj.summary(tree, stacked={"layers": 1}, aliases=alias) == si.summary(unrolled)


def test_each_stacked_layer_is_compared_with_its_plan():
    tree = {"layers": {"w": jax.ShapeDtypeStruct((3, 64, 64), "float32")}}
    rules, stacked = {"layers.0.w": si.Normal(std=2), "*": si.Normal()}, {"layers": 0}
    plan = sj.plan(tree, rules, stacked=stacked)
    made = sj.materialize(tree, 0, rules, stacked=stacked)
    assert sj.summary(made, plan=plan, stacked=stacked).findings == []
    made["layers"]["w"] = made["layers"]["w"].at[2].mul(3)
    (finding,) = sj.summary(made, plan=plan, stacked=stacked).findings
    assert finding.startswith("not the planned spread: layers.2.w ")


def test_an_nnx_model_has_its_ties_once_and_no_generators():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first, self.second = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
            self.second.kernel, self.dropout = self.first.kernel, nnx.Dropout(0.1, rngs=rngs)

    assert list(sj.summary(Model(nnx.Rngs(0)))) == ["first.bias", "first.kernel", "second.bias"]


def test_numpy_leaves_scalars_and_narrow_integers_count_and_other_leaves_do_not():
    arrays = {"a": np.arange(3), "b": jnp.float32(2), "c": jnp.arange(-3, 3).astype("int4")}
    report = sj.summary(arrays | {"f": jax.nn.relu, "rate": 0.1, "key": jax.random.key(0)})
    assert report == si.summary(arrays) and report["c"].min == -3


def test_replicas_on_devices_of_one_process_are_compared():
    sharding = placed(np.zeros(4)).sharding
    copies = [jax.device_put(np.full(4, d.id == 5, "f4"), d) for d in sharding.mesh.devices.flat]
    array = jax.make_array_from_single_device_arrays((4,), sharding, copies)
    assert sj.summary({"w": array}).findings == [
        "replicas disagree: w (device 0, device 1, device 2 and 4 more against device 5)"
    ]


def test_a_leaf_without_values_is_named():
    with pytest.raises(ValueError, match="'w' is a ShapeDtypeStruct"):
        sj.summary({"w": jax.ShapeDtypeStruct((2,), "float32")})
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(sj.summary)({"w": jnp.ones(2)})

"""An accelerated function means what the function means."""

import collections
import dataclasses
import functools
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import random
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit.jax as sj
from bitwise import assert_same_bits
from meshes import mesh_of

KEY = random.key(9)
KEPT = []


def draw(key, shape=(8, 8)):
    return random.uniform(key, shape)


def assert_alike(ours, theirs):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert type(a) is type(b)
        assert_same_bits(a, b)
        if isinstance(a, jax.Array):
            assert (a.committed, a.weak_type) == (b.committed, b.weak_type)
            assert a.sharding.is_equivalent_to(b.sharding, a.ndim)
            assert a.sharding.memory_kind == b.sharding.memory_kind


def test_every_array_lies_where_the_plain_call_puts_it():
    devices = jax.devices("cpu")
    rows = NamedSharding(mesh_of(), P("x"))
    halves = [NamedSharding(Mesh(devices[i : i + 4], ("x",)), P("x")) for i in (0, 4)]
    explicit = NamedSharding(mesh_of(kind=AxisType.Explicit), P("y"))
    given = jax.device_put(np.ones((8, 8), "f4"), halves[1])

    def init(key):
        whole = draw(key)
        places = [rows, *halves, devices[3], explicit, rows.with_memory_kind("pinned_host")]
        placed = [jax.device_put(whole, place) for place in places]
        with jax.default_device(devices[5]):
            elsewhere = draw(key)
        return {
            "placed": placed,
            "uncommitted": [whole, elsewhere, jnp.asarray(2.0), jnp.asarray(np.arange(3.0))],
            "derived": [placed[0] * 2, placed[3] * 2, given + whole],
            "moved": [jax.device_put(placed[1], halves[1]), jax.device_put(given, rows)],
            "tree": jax.device_put((draw(key), np.zeros(8, "f4")), rows),
            "like": jax.device_put(draw(key), placed[1].sharding),
            "zeros": [
                jnp.zeros(8, device=rows),
                *map(jnp.zeros_like, (given, placed[0] * 2, whole)),
            ],
            "constrained": jax.lax.with_sharding_constraint(draw(key), rows),
        }

    assert_alike(sj.accelerate(init)(KEY), init(KEY))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_an_eager_call_may_set_a_mesh_and_make_an_optimizer(kind):
    def init(key):
        before = draw(key)
        with jax.set_mesh(mesh_of(kind=kind)):
            assert jax.sharding.get_mesh().shape == {"x": 4, "y": 2}
            split = nnx.with_partitioning(nnx.initializers.uniform(), ("x", "y"))
            layer = nnx.Linear(8, 8, kernel_init=split, rngs=nnx.Rngs(0))
            state = optax.adam(0.1).init(layer.kernel[...])
        return before, layer.kernel[...], state, draw(key)

    assert_alike(sj.accelerate(init)(KEY), init(KEY))
    with pytest.raises(ValueError, match="can only be used outside"):
        jax.jit(sj.accelerate(init))(KEY)


def test_an_eager_device_put_is_filled_shard_by_shard(monkeypatch):
    def compile_only(fn, **options):
        def call(*arguments):
            sizes.append(jit(fn, **options).lower(*arguments).compile().memory_analysis())
            raise InterruptedError

        return call if "out_shardings" in options else jit(fn, **options)

    rows, sizes, jit = NamedSharding(mesh_of(), P(("x", "y"))), [], jax.jit
    init = sj.accelerate(lambda key: jax.device_put(draw(key, (2**16, 2**16)), rows) * 2)
    monkeypatch.setattr(jax, "jit", compile_only)
    with pytest.raises(InterruptedError):
        init(KEY)
    assert sizes[0].output_size_in_bytes < 2**31 + 1024 and sizes[0].temp_size_in_bytes < 2**16


def test_an_inner_jit_keeps_its_memory_kind_and_layout():
    rows = NamedSharding(mesh_of(), P("x"))
    formats = [rows.with_memory_kind("pinned_host"), Format(Layout((1, 0)), rows)]
    inner = [jax.jit(draw, out_shardings=each) for each in formats]

    def init(key):
        return [each(random.fold_in(key, 1)) for each in inner]

    ours, theirs = sj.accelerate(init)(KEY), init(KEY)
    assert_alike(ours, theirs)
    assert [each.format for each in ours] == [each.format for each in theirs]
    philox = sj.accelerate(inner[0], algorithm="philox")(KEY)
    assert_same_bits(philox, sj.uniform(KEY, (8, 8)))


def test_an_inner_jit_donates_once_earlier_operations_have_read_the_array():
    step = jax.jit(lambda weight, key: weight + draw(key), donate_argnums=0)

    def init(given, key):
        made, zeros = draw(key), jnp.zeros((8, 8))
        earlier = [each * 2 for each in (given, made, zeros)]
        stepped = [step(each, key) for each in (given, made, zeros)]
        assert given.is_deleted() and made.is_deleted() and zeros.is_deleted()
        return earlier, stepped

    assert_alike(sj.accelerate(init)(jnp.ones((8, 8)), KEY), init(jnp.ones((8, 8)), KEY))


@pytest.mark.parametrize("wrap", [sj.accelerate, lambda fn: sj.accelerate(sj.accelerate(fn))])
def test_an_array_may_be_deleted_after_its_last_use(wrap):
    def run(wrap):
        def init(given, keys):
            made = draw(keys[0])
            narrow = [each.astype("float16") for each in (given, made, scalar)]
            later = draw(keys[1])
            for each in (given, made, scalar, keys[1]):
                each.delete()
            return narrow, later

        scalar = jnp.float32(3)
        return wrap(init)(jnp.ones(4), list(random.split(KEY)))

    assert_alike(run(wrap), run(lambda fn: fn))


@pytest.mark.parametrize("how", ["scalar", "view", "jit", "scalar in a jit", "cond"])
def test_a_numpy_array_is_read_when_it_is_used(how):
    def init(key):
        scale = np.ones(() if "scalar" in how else 8, "float32")
        seen = np.broadcast_to(scale, (8, 8)) if how == "view" else scale

        def times(x):
            return x * seen

        def branch(x):
            return jax.lax.cond(x[0, 0] < 2, jax.jit(times), jnp.negative, x)

        weight = (jax.jit(times) if "jit" in how else branch if how == "cond" else times)(draw(key))
        scale *= 5
        return weight

    assert_same_bits(sj.accelerate(init)(KEY), draw(KEY))
    assert_same_bits(jax.jit(sj.accelerate(init))(KEY), draw(KEY))


def test_the_function_may_turn_64_bit_types_on():
    def init(key):
        before = draw(key)
        with jax.enable_x64():
            wide = random.uniform(key, (4,), "float64") + np.float64(2**-40)
        return before, wide, draw(key)

    assert_alike(sj.accelerate(init)(KEY), init(KEY))


def test_a_cached_table_serves_later_calls_and_keeps_no_weight_alive():
    table = functools.lru_cache(lambda size: jnp.arange(size) * 2.0)

    def init(key):
        return draw(key) + table(8)

    made, expected = sj.accelerate(init)(KEY), draw(KEY) + np.arange(8, dtype="f4") * 2
    for each in (sj.accelerate(init), init, jax.jit(init), jax.jit(sj.accelerate(init))):
        assert_same_bits(each(KEY), expected)
    assert_same_bits(made, expected)
    made = weakref.ref(made)
    assert made() is None


def test_what_passes_through_keeps_its_identity():
    base, array = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), jnp.ones(3)
    kernel = base.kernel.get_value()
    lora = sj.accelerate(nnx.LoRA)(4, 2, 4, base_module=base, rngs=nnx.Rngs(1))
    assert lora.base_module is base and base.kernel.get_value() is kernel
    key, same, _ = sj.accelerate(lambda key, x: (key, jnp.asarray(x), draw(key)))(KEY, array)
    assert key is KEY and same is array
    first, second = sj.accelerate(lambda key: [draw(key)] * 2)(KEY)
    assert first is second


def test_edits_to_the_callers_objects_arrive_and_the_results_can_be_edited():
    def edit(net, extras):
        net.layers[0] = nnx.Linear(4, 10, rngs=rngs)
        net.layers[1].bias[...] = draw(rngs(), (4,))
        extras["new"] = (draw(rngs()),)

    states = []
    for run in (sj.accelerate(edit), edit):
        rngs, extras = nnx.Rngs(0), {}
        net = nnx.Sequential(nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs))
        run(net, extras)
        assert net.layers[0].out_features == 10
        net.layers[0].bias[...] += 1
        states.append([net.layers[0].bias[...], net.layers[1].bias[...], extras, draw(rngs())])
    assert_alike(*states)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    weight: object


@pytest.mark.parametrize(
    ("store", "load"),
    [
        (lambda x: types.SimpleNamespace(w=x), lambda held: held.w),
        (Slotted, lambda held: held.weight),
        (lambda x: collections.namedtuple("Pair", "a b")(1, (x,)), lambda held: held.b[0]),
        (lambda x: collections.deque([collections.OrderedDict(w=x)]), lambda held: held[0]["w"]),
        (lambda x: lambda: x, lambda held: held()),
        (lambda x: lambda w=x: w, lambda held: held()),
        (lambda x: functools.partial(lambda a, b: b, x, b=x), lambda held: held.args[0]),
        (lambda x: np.array([None, Slotted(x)]), lambda held: held[1].weight),
        (lambda x: type("Model", (), {"weight": x}), lambda held: held.weight),
        (lambda x: KEPT.append((x,)), lambda _: KEPT.pop()[0]),
    ],
)
def test_no_tracer_escapes_wherever_an_array_is_kept(store, load):
    init = sj.accelerate(lambda key: store(draw(key)))
    assert_alike(load(init(KEY)), draw(KEY))
    assert_alike(jax.jit(lambda key: load(init(key)))(KEY), draw(KEY))


def test_a_holder_that_cannot_be_changed_is_refused_by_name():
    with pytest.raises(TypeError, match="left a tracer in a slice"):
        sj.accelerate(lambda key: slice(draw(key)))(KEY)


def test_a_report_that_stores_a_tracer_in_the_callers_object_says_so():
    init = sj.accelerate(lambda model: setattr(model, "weight", draw(KEY)))
    with pytest.raises(TypeError, match="report computes nothing"):
        init.report(types.SimpleNamespace())


def test_after_an_error_the_arguments_hold_arrays():
    def fail(rngs, store):
        store.append(draw(rngs()))
        raise KeyError("the user's")

    rngs, store = nnx.Rngs(0), []
    with pytest.raises(KeyError, match="the user's"):
        sj.accelerate(fail)(rngs, store)
    assert_alike(store, [draw(nnx.Rngs(0)())])
    assert not isinstance(rngs.default.count[...], jax.core.Tracer)


def test_python_may_look_at_values_in_an_eager_call(capsys):
    def init(key):
        while (values := draw(key, (3,))).max() > 0.7:
            key = random.fold_in(key, 1)
        print(values, f"{values[0]:.3f}")
        jax.debug.print("{}", values[1])
        count = jnp.sum(values > 0)
        host = np.ones(3, "f4")
        total = values.block_until_ready() + host
        host[:] = 5
        return (
            np.asarray(values),
            float(values[0]),
            jnp.zeros(count),
            jnp.unique(values)[:count],
            values[values > 0.1],
            total,
        )

    ours, printed = sj.accelerate(init)(KEY), capsys.readouterr().out
    assert_alike(ours[:-1], init(KEY)[:-1])
    assert_same_bits(ours[-1], ours[0] + 1)
    assert printed == capsys.readouterr().out
    with pytest.raises(jax.errors.TracerBoolConversionError):
        jax.jit(sj.accelerate(init))(KEY)


def test_references_and_custom_derivatives_work():
    @jax.custom_vjp
    def blocked(x):
        return x

    blocked.defvjp(lambda x: (x, None), lambda _, cotangent: (0 * cotangent,))

    def loss(x):
        ref = jax.new_ref(draw(KEY))
        ref[0] += 1
        return jnp.sum(jax.nn.relu(x) * ref[...] + blocked(x))

    x = jnp.ones((8, 8))
    assert_alike(jax.grad(sj.accelerate(loss))(x), jax.grad(loss)(x))
    assert_same_bits(sj.accelerate(lambda key: jax.new_ref(draw(key)))(KEY)[...], draw(KEY))


@pytest.mark.parametrize(
    ("transform", "is_placed"), [(lambda fn: fn, False), (lambda fn: fn, True), (jax.jit, False)]
)
def test_a_jit_that_closes_over_a_reference_runs_in_its_turn(transform, is_placed):
    def run(wrap):
        ref = jax.new_ref(jnp.zeros((8, 8)))
        place = jax.sharding.SingleDeviceSharding(jax.devices()[0]) if is_placed else None

        def write(key):
            ref[...] = draw(key)

        def init(key):
            jax.jit(write, out_shardings=place)(key)
            before = jax.jit(lambda: -ref[...], out_shardings=place)()
            ref[0] = jnp.ones(8)
            return before

        return transform(wrap(init))(KEY), ref[...]

    jax.tree.map(assert_same_bits, run(sj.accelerate), run(lambda fn: fn))


def test_device_get_gives_a_numpy_array():
    def init(key):
        return jax.device_get({"w": draw(key)})["w"] * np.float64(0.1)

    made = sj.accelerate(init)(KEY)
    assert type(made) is np.ndarray
    assert_same_bits(made, init(KEY))


def test_mutable_nnx_variables_work():
    def init(key):
        with nnx.var_defaults(hijax=True):
            return nnx.Linear(4, 4, kernel_init=nnx.initializers.uniform(1), rngs=nnx.Rngs(key))

    assert_same_bits(sj.accelerate(init)(KEY).kernel[...], init(KEY).kernel[...])


def test_it_decorates_methods_and_nests():
    class Model:
        shape = (4,)

        @sj.accelerate
        def __init__(self, key):
            self.weight = self.more(key)

        @sj.accelerate
        def more(self, key):
            return draw(key, self.shape)

        @classmethod
        @sj.accelerate
        def make(cls, key):
            return cls(key)

    model = Model.make(KEY)
    assert_alike([model.weight, Model.more(model, KEY)], [draw(KEY, (4,))] * 2)
    assert_alike(jax.jit(model.more)(KEY), model.weight)
    assert len(model.more.report(KEY).replaced) == 1


def test_threads_accelerate_at_once_and_leave_jaxs_tracer_alone():
    def init(key):
        barrier.wait(timeout=60)
        assert "sharding" not in vars(tracer_type)
        return draw(key)

    def run(seed):
        return (jax.jit if seed % 2 else lambda fn: fn)(sj.accelerate(init))(random.key(seed))

    seen, barrier = [], threading.Barrier(4)
    jax.make_jaxpr(lambda x: seen.append(type(x)))(0)
    (tracer_type,) = seen
    with ThreadPoolExecutor(4) as pool:
        assert_alike(list(pool.map(run, range(4))), [draw(random.key(seed)) for seed in range(4)])


def test_a_sampler_that_jax_has_cached_is_still_replaced():
    draw(KEY)
    assert_same_bits(
        sj.accelerate(lambda: draw(KEY), algorithm="philox")(), sj.uniform(KEY, (8, 8))
    )


def test_a_read_only_view_of_a_numpy_array_is_read_when_it_is_used():
    def init(key):
        table = np.arange(6, dtype="float32")
        weight = random.uniform(key, (4, 3)) * np.lib.stride_tricks.sliding_window_view(table, 3)
        table[:] = 100
        return weight

    assert_same_bits(sj.accelerate(init)(KEY), init(KEY))

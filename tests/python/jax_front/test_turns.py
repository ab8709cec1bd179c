"""Draws that need temporary buffers are made a few at a time, and equal programs compile once."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import shardinit.jax as sj
from bitwise import assert_same_bits
from meshes import COLLECTIVE, mesh_of

KEY = random.key(5)
SHAPE = (1024, 1024)
SHARD = 1024 * 1024 * 4 // 8
SHARDING = NamedSharding(mesh_of(), P("x", "y"))


def draw(key, shape=SHAPE):
    return random.uniform(key, shape, minval=-600, maxval=600)


def quantized(weight):
    return jnp.round(weight / (jnp.abs(weight).max() / 127)).astype("int8")


def layers(layer, count=12):
    return lambda key: [layer(each) for each in random.split(key, count)]


def compiled(fn, *arguments, **options):
    options.setdefault("out_shardings", SHARDING)
    return jax.jit(fn, **options).lower(*arguments).compile()


def shards(program):
    return program.memory_analysis().temp_size_in_bytes / SHARD


def quantized_afterwards(key):
    return jax.tree.map(quantized, layers(draw, 48)(key))


def products(key):
    first, second = map(layers(draw), random.split(key))
    return [(a * b).astype("bfloat16") for a, b in zip(first, second, strict=True)]


MODELS = {
    "quantized afterwards": quantized_afterwards,
    "float8": layers(lambda key: draw(key).astype("float8_e4m3fn"), 48),
    "int4": layers(lambda key: draw(key).astype("int4")),
    "masks": layers(lambda key: draw(key) > 0),
    "pairs": products,
    "a sum": lambda key: sum(layers(draw)(key)),
    "inner jits": layers(jax.jit(lambda key: quantized(draw(key)), out_shardings=SHARDING)),
    "after inner jits": layers(lambda key: quantized(jax.jit(draw, out_shardings=SHARDING)(key))),
    "inner calls of accelerate": layers(sj.accelerate(lambda key: quantized(draw(key)))),
}


@pytest.mark.parametrize("name", MODELS)
def test_many_layers_need_a_few_shards(name):
    assert shards(compiled(sj.accelerate(MODELS[name]), KEY)) <= 4


def test_noise_on_donated_weights_needs_a_few_shards_and_no_communication():
    def perturb(weights, key):
        keys = random.split(key, len(weights))
        return [w + 0.01 * random.normal(k, w.shape) for w, k in zip(weights, keys, strict=True)]

    weights = [jax.ShapeDtypeStruct(SHAPE, "float32", sharding=SHARDING)] * 48
    program = compiled(sj.accelerate(perturb), weights, KEY, donate_argnums=0)
    assert shards(program) <= 4 and not COLLECTIVE.search(program.as_text())


@contextlib.contextmanager
def older_partitioner():
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        yield
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)


def masks(key):
    return layers(lambda key: draw(key, (256, 512)) > 0, 6)(key)


def in_shard_map(fn, manual):
    def stage(keys):
        made = fn(keys[0])
        return made if "y" in manual else jax.lax.with_sharding_constraint(made, P(None, "y"))

    mapped = jax.shard_map(stage, in_specs=P("x"), out_specs=P("x"), axis_names=manual)
    return lambda key: mapped(random.split(key, 4))


SETTINGS = {
    "one device": (contextlib.nullcontext, masks),
    "older partitioner": (
        older_partitioner,
        lambda k: jax.lax.with_sharding_constraint(masks(k), SHARDING),
    ),
    "explicit mesh": (
        lambda: jax.set_mesh(mesh_of(kind=AxisType.Explicit)),
        lambda key: jax.sharding.reshard(masks(key), P("x")),
    ),
    "full shard_map": (lambda: jax.set_mesh(mesh_of()), in_shard_map(masks, {"x", "y"})),
    "partial shard_map": (lambda: jax.set_mesh(mesh_of()), in_shard_map(masks, {"x"})),
    "vmap": (contextlib.nullcontext, lambda key: jax.vmap(masks)(key[None])),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_turns_bound_the_memory_and_change_no_value(name):
    setting, fn = SETTINGS[name]
    with setting():
        program = compiled(sj.accelerate(fn), KEY, out_shardings=None)
        made = program(KEY)
    keys = random.split(KEY, 4) if "shard_map" in name else [KEY]
    expected = map(np.concatenate, zip(*map(masks, keys), strict=True))
    for ours, theirs in zip(made, expected, strict=True):
        assert_same_bits(np.reshape(ours, theirs.shape), theirs)
    one_draw = 4 * made[0].addressable_shards[0].data.size
    assert program.memory_analysis().temp_size_in_bytes <= 2.1 * one_draw


@pytest.mark.parametrize("layer", [draw, lambda key: quantized(draw(key))], ids=["plain", "turns"])
def test_a_result_that_the_caller_drops_costs_nothing(layer):
    program = compiled(lambda key: sj.accelerate(layers(layer))(key)[-1], KEY)
    assert shards(program) < 1.1


def test_turns_can_be_differentiated_exported_and_lowered_without_kernels():
    def loss(weights):
        noise = layers(lambda key: draw(key, (8,)), 3)(KEY)
        return [(w * each).sum() for w, each in zip(weights, noise, strict=True)]

    weights, jitted = [np.ones(8, "f4")] * 3, jax.jit(sj.accelerate(loss))
    gradients = jax.grad(lambda weights: sum(jitted(weights)))(weights)
    jax.tree.map(assert_same_bits, gradients, layers(lambda key: draw(key, (8,)), 3)(KEY))
    allowed = map(
        jax.export.DisabledSafetyCheck.custom_call, ["shardinit_fill", "shardinit_fold_in"]
    )
    assert jax.export.export(jitted, disabled_checks=list(allowed))(weights)
    assert "@shardinit" not in jitted.trace(weights).lower(lowering_platforms=("tpu",)).as_text()


def test_a_report_lists_the_steps_that_need_a_buffer_with_their_bytes():
    def init(key):
        folded, in_place = draw(key).T.astype("bfloat16"), jnp.tanh(draw(key)) * 2
        stack = jax.lax.map(lambda key: draw(key).astype("int8"), random.split(key, 5))
        return folded, in_place, draw(key)[1:], stack

    report = sj.accelerate(init).report(KEY)
    steps = {(each.operation, each.nbytes) for each in report.unfolded}
    assert steps == {("slice", 2**22), ("convert_element_type", 5 * 2**22)}
    assert "1 x slice float32[1024, 1024] (4,194,304 bytes)" in str(report)


@pytest.fixture(scope="module")
def compilations():
    def note(event, *_, **__):
        if "backend_compile" in event:
            events.append(event)

    events = []
    jax.monitoring.register_event_duration_secs_listener(note)
    yield events
    jax.monitoring.unregister_event_duration_listener(note)


def chained(key):
    for _ in range(40):
        key, own = random.split(key)
        yield own


KEYS = {
    "fold_in": lambda key: (random.fold_in(key, i) for i in range(40)),
    "indexed": lambda key: map(random.split(key, 40).__getitem__, range(40)),
    "words": lambda key: map(random.split(random.key_data(key), 40).__getitem__, range(40)),
    "seeds": lambda key: map(random.key, range(40)),
    "chained": chained,
}


@pytest.mark.parametrize("name", KEYS)
def test_a_look_at_each_layer_compiles_a_few_programs(name, compilations):
    def build(key):
        weights = []
        for each in KEYS[name](key):
            weights.append(draw(each, (6, 7)))
            assert jnp.isfinite(weights[-1]).all()
        return weights

    compilations.clear()
    made = sj.accelerate(build)(KEY)
    assert len(compilations) <= 4
    jax.tree.map(assert_same_bits, made, build(KEY))


def test_a_second_call_compiles_nothing_but_any_other_number_or_place_counts(compilations):
    def init(key, factor, table, place):
        return jax.device_put(draw(key, (8,)) * factor + np.full(8, table, "f4"), place)

    accelerated, (first, second, *_) = sj.accelerate(init), jax.devices("cpu")
    accelerated(KEY, 0.0, -0.0, first)
    other_key = random.key(6)
    compilations.clear()
    accelerated(other_key, 0.0, -0.0, first)
    assert not compilations
    for given in [(-0.0, -0.0, first), (0.0, 2.0, first), (0.0, -0.0, second)]:
        ours, theirs = accelerated(KEY, *given), jax.jit(lambda k, g=given: init(k, *g))(KEY)
        assert_same_bits(ours, theirs)
        assert ours.devices() == {given[-1]}

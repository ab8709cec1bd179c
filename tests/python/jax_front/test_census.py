"""The judge of the JAX census passes a right model, and fails each kind of fault."""

import sys
import warnings
from collections import Counter

import jax
import jax.numpy as jnp
import pytest

import shardinit
import shardinit.jax as sj
from processes import ROOT

sys.path.append(str(ROOT / "tests"))

from jax_zoo import table
from jax_zoo.comparison import Outcome, compare_distributions, compare_weights
from jax_zoo.judge import judge
from jax_zoo.model import Model
from jax_zoo.sizes import Size, changes


def layer(size, eager=False):
    shape = (8, 16) if size is Size.SMALL else (1024, 1024)
    return Model(lambda key: {"kernel": jax.random.uniform(key, shape)}, eager=eager)


def followed_by(step):
    """An `accelerate` with a fault: it also applies the step to every weight."""
    return lambda init: lambda key: jax.tree.map(step, sj.accelerate(init)(key))


def passes(verdict):
    return table.Library("Library", {"layer": verdict}, Counter()).passes


@pytest.mark.parametrize("eager", [False, True])
def test_a_right_model_passes(eager):
    verdict = judge(lambda size: layer(size, eager))
    assert (verdict.outcome, verdict.warning) == (Outcome.EQUAL, "")
    assert verdict.accelerated.temporary_bytes < verdict.stock.temporary_bytes
    assert passes(verdict)


@pytest.mark.parametrize("eager", [False, True])
def test_one_wrong_value_fails(eager):
    faulty = followed_by(lambda weight: weight.at[7, 15].add(1e-5))
    verdict = judge(lambda size: layer(size, eager), faulty)
    assert verdict.outcome is Outcome.WRONG
    assert "kernel" in verdict.reason
    assert not passes(verdict)


def test_the_bytes_left_with_jax_are_those_that_reach_a_weight():
    def init(key):
        other_keys = jax.random.split(jax.random.key(0, impl="rbg"), 3)
        jax.random.bits(other_keys[0], (64,))
        stack = jax.lax.map(lambda own: jax.random.bits(own, (8,)), other_keys)
        return stack, jax.random.bits(key, (16,))

    verdict = judge(lambda size: Model(init))
    drawn = [cost.bytes_drawn_by_jax for cost in (verdict.stock, verdict.accelerated)]
    assert drawn == [3 * 8 * 4 + 16 * 4, 3 * 8 * 4]


def test_more_temporaries_than_stock_fail():
    def gather_and_restore(weight):
        everywhere = weight.ravel()
        return everywhere[jnp.argsort(jnp.argsort(everywhere))][0] * 0 + weight

    verdict = judge(layer, followed_by(gather_and_restore))
    assert verdict.outcome is Outcome.LARGER
    assert not passes(verdict)


def test_a_crash_fails_and_the_table_gives_its_warning():
    def crash(weight):
        warnings.warn("Take care", shardinit.NotAcceleratedWarning, stacklevel=1)
        raise KeyError("lost")

    verdict = judge(layer, followed_by(crash))
    assert not passes(verdict)
    printed = table.render([table.Library("Library", {"layer": verdict}, Counter())])
    assert "| Library: `layer` | crashed | KeyError: 'lost' | Take care |" in printed


def test_a_model_that_plain_jax_cannot_build_fails_as_such():
    verdict = judge(lambda size: Model(lambda key: jax.random.normal(key, (-1,))))
    assert verdict.outcome is Outcome.NOT_BUILT_BY_PLAIN_JAX
    assert not passes(verdict)


def next_up(weight):
    return jnp.nextafter(weight, jnp.full_like(weight, jnp.inf))


@pytest.mark.parametrize(
    ("dtype", "change", "outcome"),
    [
        ("float32", next_up, Outcome.ROUNDED),
        ("float32", lambda weight: weight * 1.000002, Outcome.WRONG),
        ("float32", lambda weight: weight.at[0].set(jnp.nan), Outcome.WRONG),
        ("float32", lambda weight: weight[::-1], Outcome.WRONG),
        ("float32", lambda weight: weight.reshape(2, -1), Outcome.WRONG),
        ("float32", lambda weight: jax.device_put(weight, jax.devices()[1]), Outcome.WRONG),
        ("float32", lambda weight: None, Outcome.WRONG),
        ("bfloat16", next_up, Outcome.WRONG),
        ("bfloat16", lambda weight: weight.astype("float32"), Outcome.WRONG),
    ],
)
def test_only_the_last_digit_of_a_float32_counts_as_rounding(dtype, change, outcome):
    weight = jnp.linspace(-1, 1, 16, dtype=dtype)
    assert compare_weights([weight, weight], [weight, change(weight)]).outcome is outcome


def test_keys_are_compared():
    assert compare_weights(jax.random.key(0), jax.random.key(0)).outcome is Outcome.EQUAL
    assert compare_weights(jax.random.key(0), jax.random.key(1)).outcome is Outcome.WRONG


@pytest.mark.parametrize(
    ("change", "outcome"),
    [
        (lambda weight: weight, Outcome.REDRAWN),
        (lambda weight: weight * 1.2, Outcome.WRONG),
        (lambda weight: weight.at[1].set(weight[0]), Outcome.WRONG),
        (lambda weight: weight.at[0, 0].set(jnp.nan), Outcome.WRONG),
    ],
)
def test_new_values_must_have_the_same_distribution(change, outcome):
    first, second = (sj.normal(seed, (2, 16384)) for seed in (0, 1))
    assert compare_weights(first, change(second), compare_distributions).outcome is outcome


def test_a_constant_may_not_be_redrawn():
    ones = jnp.ones(1024)
    assert compare_weights(ones, ones.at[0].set(0), compare_distributions).outcome is Outcome.WRONG


def test_only_unrolled_layers_are_cut_from_a_shallow_model():
    fields = {"num_layers": 32, "hidden_dim": 4096, "layer_types": ["local"] * 31 + ["global"]}
    two_layers = {"num_layers": 2, "layer_types": ("local", "global")}
    assert changes(fields, Size.SMALL.limits(scanned=True)) == two_layers | {"hidden_dim": 128}
    assert changes(fields, Size.SHALLOW.limits()) == two_layers
    assert changes(fields, Size.SHALLOW.limits(scanned=True)) == {}
    assert changes(fields, Size.FULL.limits()) == {}

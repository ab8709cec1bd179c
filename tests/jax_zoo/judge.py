"""Builds a model with plain JAX and through `accelerate`, and says how the two compare."""

import enum
import time
import warnings
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np

import shardinit
import shardinit.jax as sj

# What docs/migration.md gives for normal and uniform draws against jitted JAX.
ROUNDING_IN_SIGMAS = 4e-7


class Outcome(enum.IntEnum):
    """From the best to the worst."""

    EQUAL = enum.auto()
    ROUNDED = enum.auto()
    LARGER = enum.auto()
    NOT_BUILT_BY_PLAIN_JAX = enum.auto()
    CRASHED = enum.auto()
    WRONG = enum.auto()

    def __str__(self):
        return self.name.lower().replace("_", " ").replace("jax", "JAX")


@dataclass(frozen=True)
class Cost:
    """Of one program at full size: XLA's temporaries on each device, and the processor's time."""

    temporary_bytes: int
    compile_seconds: float


@dataclass
class Verdict:
    outcome: Outcome = Outcome.EQUAL
    reason: str = ""
    warning: str = ""
    parameters: int = 0
    stock: Cost | None = None
    accelerated: Cost | None = None
    seconds: float = field(default=0, compare=False)

    @property
    def passes(self):
        return self.outcome <= Outcome.ROUNDED

    def worsen(self, outcome, reason):
        if outcome > self.outcome:
            self.outcome, self.reason = outcome, reason


def compare_arrays(expected, actual):
    """The outcome for one weight, and the reason for it."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return Outcome.WRONG, f"is {jax.typeof(actual)}, not {jax.typeof(expected)}"
    if not actual.sharding.is_equivalent_to(expected.sharding, expected.ndim):
        return Outcome.WRONG, f"is on {actual.sharding}, not {expected.sharding}"
    if jax.dtypes.issubdtype(expected.dtype, jax.dtypes.prng_key):
        expected, actual = jax.random.key_data(expected), jax.random.key_data(actual)
    expected, actual = np.asarray(expected), np.asarray(actual)
    if actual.tobytes() == expected.tobytes():
        return Outcome.EQUAL, ""
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return Outcome.WRONG, f"differs in {np.sum(actual != expected)} of {expected.size} values"
    last_digit = np.abs(np.spacing(expected)).astype(np.float64)
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    difference, sigma = np.abs(actual - expected), expected.std()
    is_rounding = np.all(difference <= np.maximum(last_digit, ROUNDING_IN_SIGMAS * sigma))
    reason = f"differs by up to {difference.max():.1e}, where sigma is {sigma:.1e}"
    return Outcome.ROUNDED if is_rounding else Outcome.WRONG, reason


def compare_weights(expected, actual):
    """The outcome for the worst weight, and the reason for it."""
    expected, actual = (
        {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (expected, actual)
    )
    if unmatched := expected.keys() ^ actual.keys():
        return Outcome.WRONG, f"only one of the two has {min(unmatched)}"
    compared = {name: compare_arrays(expected[name], actual[name]) for name in expected}
    worst = max(compared, key=lambda name: compared[name][0])
    outcome, reason = compared[worst]
    return outcome, f"`{worst}` {reason}"


def abstract_weights(model):
    return jax.eval_shape(lambda key: model.weights(model.init(key)), jax.random.key(0))


def sharded(model, init, shardings):
    return jax.jit(lambda key: model.weights(init(key)), out_shardings=shardings)


def build(model, init, shardings):
    key = jax.random.key(0)
    weights = model.weights(init(key)) if model.eager else sharded(model, init, shardings)(key)
    return jax.block_until_ready(weights)


def cost_of(model, init, shardings):
    start = time.process_time()
    compiled = sharded(model, init, shardings).lower(jax.random.key(0)).compile()
    return Cost(compiled.memory_analysis().temp_size_in_bytes, time.process_time() - start)


def describe(error):
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"


def judge(make_model, accelerate=sj.accelerate):
    """The verdict on the architecture that `make_model(small=...)` makes."""
    verdict, start = Verdict(), time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", shardinit.ShardinitWarning)
        for step in (judge_values, judge_cost):
            try:
                step(make_model, accelerate, verdict)
            except AcceleratedError as error:
                verdict.worsen(Outcome.CRASHED, describe(error.__cause__))
            except Exception as error:
                import os, traceback
                if os.getenv("TB"): traceback.print_exception(error.__cause__ or error, limit=-6)
                verdict.worsen(Outcome.NOT_BUILT_BY_PLAIN_JAX, describe(error))
    verdict.warning = " ".join(str(caught[0].message).split()) if caught else ""
    verdict.seconds = time.process_time() - start
    return verdict


class AcceleratedError(Exception):
    """Its cause was raised through `accelerate`, by a model that plain JAX builds."""


def both_ways(measure, model, accelerate, shardings):
    stock = measure(model, model.init, shardings)
    try:
        return stock, measure(model, accelerate(model.init, **model.options), shardings)
    except Exception as error:
        import os, traceback
        if os.getenv("TB"): traceback.print_exception(error, limit=-12)
        raise AcceleratedError from error


def judge_values(make_model, accelerate, verdict):
    model = make_model(small=True)
    with model.context():
        shardings = None if model.eager else model.shardings(abstract_weights(model))
        verdict.worsen(*compare_weights(*both_ways(build, model, accelerate, shardings)))


def judge_cost(make_model, accelerate, verdict):
    model = make_model(small=False)
    with model.context():
        weights = abstract_weights(model)
        verdict.parameters = sum(weight.size for weight in jax.tree.leaves(weights))
        stock, ours = both_ways(cost_of, model, accelerate, model.shardings(weights))
    verdict.stock, verdict.accelerated = stock, ours
    if ours.temporary_bytes > stock.temporary_bytes:
        reason = f"{ours.temporary_bytes:,} bytes of temporaries, to {stock.temporary_bytes:,}"
        verdict.worsen(Outcome.LARGER, reason)

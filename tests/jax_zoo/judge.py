"""Builds a model with plain JAX and through `accelerate`, and says how the two compare."""

import time
import traceback
import warnings
from dataclasses import dataclass

import jax
from jax_zoo.comparison import Outcome, compare_weights
from jax_zoo.sizes import Size

import shardinit
import shardinit.jax as sj
from shardinit.jax import _jaxprs

JAXS_GENERATORS = {"random_bits", "random_gamma", "rng_bit_generator", "rng_uniform"}


@dataclass(frozen=True)
class Cost:
    """Of one program at full size: XLA's temporaries on each device, the processor's time, and the
    random bits that JAX itself makes, over all devices."""

    temporary_bytes: int
    compile_seconds: float
    bytes_drawn_by_jax: int


@dataclass
class Verdict:
    outcome: Outcome = Outcome.EQUAL
    reason: str = ""
    sigmas: float = 0
    warning: str = ""
    parameters: int = 0
    stock: Cost | None = None
    accelerated: Cost | None = None
    seconds: float = 0

    @property
    def passes(self):
        return self.outcome <= Outcome.REDRAWN

    def worsen(self, outcome, reason):
        if outcome > self.outcome:
            self.outcome, self.reason = outcome, reason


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
    traced = sharded(model, init, shardings).trace(jax.random.key(0))
    compiled = traced.lower().compile()
    seconds = time.process_time() - start
    return Cost(compiled.memory_analysis().temp_size_in_bytes, seconds, drawn_by_jax(traced.jaxpr))


def drawn_by_jax(program):
    """The bytes of the bits that reach a result, read from the program and not from a report."""
    used = _jaxprs.pruned(program, [True] * len(program.out_avals))
    return sum(
        times * _jaxprs.nbytes(equation.outvars[-1])
        for body, times in _jaxprs.bodies(_jaxprs.body_of(used))
        for equation in body.eqns
        if equation.primitive.name in JAXS_GENERATORS
    )


def describe(error):
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


class AcceleratedError(Exception):
    """Its cause was raised through `accelerate`, by a model that plain JAX builds."""


def both_ways(measure, model, accelerate, shardings):
    stock = measure(model, model.init, shardings)
    try:
        return stock, measure(model, accelerate(model.init, **model.options), shardings)
    except Exception as error:
        raise AcceleratedError from error


def judge_values(model, accelerate, verdict):
    with model.context():
        shardings = None if model.eager else model.shardings(abstract_weights(model))
        stock, ours = both_ways(build, model, accelerate, shardings)
    difference = compare_weights(stock, ours, model.compare)
    verdict.sigmas = difference.sigmas
    verdict.worsen(difference.outcome, difference.reason)


def judge_cost(model, accelerate, verdict):
    with model.context():
        weights = abstract_weights(model)
        verdict.parameters = sum(weight.size for weight in jax.tree.leaves(weights))
        stock, ours = both_ways(cost_of, model, accelerate, model.shardings(weights))
    verdict.stock, verdict.accelerated = stock, ours
    if ours.temporary_bytes > stock.temporary_bytes:
        reason = f"{ours.temporary_bytes:,} bytes of temporaries, to {stock.temporary_bytes:,}"
        verdict.worsen(Outcome.LARGER, reason)


def judge(make_model, accelerate=sj.accelerate, compiled_size=Size.SHALLOW):
    """The verdict on the architecture that `make_model(size)` makes."""
    verdict, start = Verdict(), time.process_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", shardinit.ShardinitWarning)
        for step, size in ((judge_values, Size.SMALL), (judge_cost, compiled_size)):
            try:
                step(make_model(size), accelerate, verdict)
            except AcceleratedError as error:
                traceback.print_exception(error.__cause__)
                verdict.worsen(Outcome.CRASHED, describe(error.__cause__))
            except Exception as error:
                traceback.print_exception(error)
                verdict.worsen(Outcome.NOT_BUILT_BY_PLAIN_JAX, describe(error))
    verdict.warning = " ".join(str(caught[0].message).split()) if caught else ""
    verdict.seconds = time.process_time() - start
    return verdict

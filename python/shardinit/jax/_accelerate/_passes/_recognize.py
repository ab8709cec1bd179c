"""Tells which equations are JAX's samplers, and which draw each one makes."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from shardinit import Distribution, Normal, TruncatedNormal, Uniform, _core
from shardinit.jax import _jaxprs, _keys
from shardinit.jax._accelerate._options import Options
from shardinit.jax._accelerate._passes._constants import Constants
from shardinit.jax._jaxprs import Equation, Program
from shardinit.jax._primitive._fill_spec import FillSpec


class KeptError(Exception):
    """The reason why an operation stays with JAX, and what the user can do about it."""

    def __init__(self, reason: str, cure: str = "use shardinit.jax's samplers for it") -> None:
        super().__init__(reason)
        self.cure = cure


class KeptByEnvironmentError(KeptError):
    """Under other settings or another release of JAX, the same program's draw would be replaced."""


_ANY_KEY = 'pass algorithm="philox", any_key=True to accelerate, which gives other values'


class Sampler(NamedTuple):
    name: str
    distribution: Callable[..., Distribution]
    bounds: int
    arithmetic: str


_UNIFORM = "random_bits shift_right_logical or bitcast_convert_type sub sub mul add max"

# By the name of the jitted function. A name alone proves nothing: a user may have taken it,
# partial evaluation leaves keyless fragments under it, and JAX may change what it computes.
SAMPLERS = {
    "_uniform": Sampler("uniform", Uniform, 2, _UNIFORM),
    "_normal": Sampler("normal", Normal, 0, f"{_UNIFORM} erf_inv mul"),
    "_truncated_normal": Sampler(
        "truncated_normal",
        lambda lower, upper: TruncatedNormal(lower=lower, upper=upper),
        2,
        f"div erf div erf {_UNIFORM} erf_inv mul nextafter nextafter max min",
    ),
}

_PLUMBING = _jaxprs.TRANSPARENT | {
    "broadcast_in_dim",
    "convert_element_type",
    "reshape",
    "stop_gradient",
}


def check_key(equation: Equation) -> None:
    """Raises KeptError unless the first operand is a key whose numbers the kernels have."""
    dtype = _jaxprs.aval(equation.invars[0]).dtype
    if not _keys.is_threefry(dtype):
        raise KeptByEnvironmentError(
            f"its key is {dtype}, not threefry2x32", f"use a threefry2x32 key, or {_ANY_KEY}"
        )
    with equation.ctx.manager:  # the settings under which it was traced
        if not jax.threefry_partitionable.value:
            raise KeptByEnvironmentError(
                "jax_threefry_partitionable is off", f"turn it on, or {_ANY_KEY}"
            )


@functools.lru_cache(maxsize=256)
def _outline(program: Program) -> tuple[str, tuple[int, ...]]:
    """A sampler's arithmetic, and the shape of the bits that it draws for each key."""
    leaves = (leaf for each in _jaxprs.body_of(program).eqns for leaf in _jaxprs.leaves(each))
    steps = [step for step in leaves if step.primitive.name not in _PLUMBING]
    shapes = (step.params["shape"] for step in steps if step.primitive.name == "random_bits")
    return " ".join(step.primitive.name for step in steps), next(shapes, ())


def spec_of(
    equation: Equation, sampler: Sampler, constants: Constants, options: Options
) -> FillSpec:
    """The draw that a sampler's call makes for each key. Raises KeptError if the kernels cannot."""
    if len(equation.invars) != 1 + sampler.bounds or len(equation.outvars) != 1:
        raise KeptError("it is a fragment of a sampler")
    keys, out = _jaxprs.aval(equation.invars[0]), _jaxprs.aval(equation.outvars[0])
    if not options.gives_every_draw_new_values:
        check_key(equation)
    elif (words := keys.dtype.itemsize // 4) not in (1, 2, 4):
        raise KeptError(f"its key has {words} words", "use one of JAX's own kinds of key")
    algorithms = _core.float_dtypes.get(out.dtype.name)
    if algorithms is None:
        raise KeptError(f"its dtype is {out.dtype}", "draw in float32 and convert the result")
    if "threefry" not in algorithms and not options.gives_every_draw_new_values:
        raise KeptError(f"its dtype is {out.dtype}", f"draw in float32, or {_ANY_KEY}")

    arithmetic, shape = _outline(equation.params["jaxpr"])
    if arithmetic != sampler.arithmetic:
        raise KeptByEnvironmentError("this JAX computes it in a way that the kernels do not")
    bounds = list(filter(None, map(constants.get, equation.invars[1:])))
    if len(bounds) < sampler.bounds:
        raise KeptError("its bounds are traced or array-valued", "give them as Python numbers")
    # By default, only a draw with plain bounds may get other values than JAX's.
    is_free = options.gives_every_draw_new_values or all(bound.is_plain for bound in bounds)
    algorithm = options.algorithm if is_free else "threefry"
    if out.shape != (*keys.shape, *shape):
        raise KeptError("its batch dimensions are not the leading ones")
    try:
        return FillSpec.of(
            sampler.distribution(*(bound.value for bound in bounds)), shape, out.dtype, algorithm
        )
    except (TypeError, ValueError) as error:
        raise KeptError(str(error), "change its bounds or shape") from None


def as_normal(spec: FillSpec) -> FillSpec | None:
    """The normal that is erf_inv of this uniform draw, if it is the draw that JAX makes for one.

    In newer JAX releases the normal initializers spell that out instead of calling the sampler.
    """
    least = -1 + float(jnp.finfo(spec.dtype).epsneg)
    if spec.resolved != FillSpec.of(Uniform(least, 1), (), spec.dtype, spec.algorithm).resolved:
        return None
    return FillSpec.of(Normal(std=math.sqrt(0.5)), spec.shape, spec.dtype, spec.algorithm)

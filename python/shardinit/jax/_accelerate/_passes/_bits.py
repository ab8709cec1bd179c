"""Makes JAX's random bits with fills.

Every sampler of JAX is arithmetic on the primitive `random_bits`. Where no kernel makes a whole
draw, a fill makes those bits and the arithmetic stays as it is, so the values are JAX's own.
"""

import jax
import numpy as np
from jax.extend.core import Var

from shardinit import Bits
from shardinit.jax import _jaxprs
from shardinit.jax._accelerate._passes import _recognize
from shardinit.jax._accelerate._passes._recognize import KeptByEnvironmentError, KeptError
from shardinit.jax._jaxprs import Equation
from shardinit.jax._primitive._fill import fill_equation
from shardinit.jax._primitive._fill_spec import FillSpec
from shardinit.jax._primitive._filling import Filling


def as_fills(equation: Equation) -> list[Equation]:
    """Equations with the result of a `random_bits`. Raises KeptError if the kernels cannot."""
    spec = _spec_of(equation)
    (keys,), (result,) = equation.invars, equation.outvars
    width = equation.params["bit_width"]
    whole = Filling.of(spec, _jaxprs.aval(keys).shape)

    def fill(words: Var, *, takes_first_word: bool = False) -> Equation:
        piece = whole.pieces[0]._replace(only_on_cpu=True, takes_first_word=takes_first_word)
        return fill_equation(equation, whole._replace(pieces=(piece,)), [keys], words)

    def to_width(xor: jax.Array, first: jax.Array | None = None) -> jax.Array:
        """Up to 32 bits are the low ones of the XOR of a block's two words; 64 are both words."""
        dtype = _jaxprs.aval(result).dtype
        if first is None:
            return xor.astype(dtype)
        # This is 32. In a shard_map it varies over the same axes as the words, unlike a literal.
        shift = jax.lax.clz(first ^ first).astype(dtype)
        return first.astype(dtype) << shift | (first ^ xor).astype(dtype)

    if width == 32:
        return [fill(result)]
    xor, first = (Var(_jaxprs.aval(result).update(dtype=spec.dtype)) for _ in range(2))
    fills = [fill(xor), fill(first, takes_first_word=True)] if width == 64 else [fill(xor)]
    with jax.enable_x64(True):
        (*steps, last), _ = _jaxprs.traced(to_width, [xor, first][: len(fills)], equation)
    return [*fills, *steps, last.replace(outvars=[result])]


def _spec_of(equation: Equation) -> FillSpec:
    try:
        _recognize.check_key(equation)
    except KeptByEnvironmentError as kept:
        # These bits have JAX's values under either algorithm, so `philox` has nothing to refuse.
        raise KeptError(
            str(kept), "use a threefry2x32 key, with jax_threefry_partitionable on"
        ) from None
    options = equation.params.keys() - {"bit_width", "shape", "out_sharding", "num_streams"}
    if options or equation.params.get("num_streams", 1) != 1:
        raise KeptError("this JAX gives its bits options that the kernels do not have")
    try:
        return FillSpec.of(Bits(), equation.params["shape"], np.uint32, "threefry")
    except (TypeError, ValueError) as error:
        raise KeptError(str(error), "change its shape") from None

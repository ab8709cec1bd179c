"""Replaces the draws and key derivations in a jaxpr, and in those nested in it.

Equations are swapped where they stand and keep their types. So scan, remat, shard_map and any
other construct need no rule of their own: their bodies are parameters, rewritten in turn.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
from jax.extend.core import Var
from jax.extend.core.primitives import copy_p

from shardinit.jax import _jaxprs, _keys
from shardinit.jax._accelerate import _hooks
from shardinit.jax._accelerate._options import Options
from shardinit.jax._accelerate._passes import _bits, _recognize
from shardinit.jax._accelerate._passes._constants import Constants, Known
from shardinit.jax._accelerate._passes._recognize import KeptByEnvironmentError, KeptError
from shardinit.jax._accelerate._report import KEY_OPERATIONS, Call, call_of, in_a_scan
from shardinit.jax._jaxprs import Equation, Program
from shardinit.jax._primitive._child_keys import fold_in_p, split_p
from shardinit.jax._primitive._fill import fill_equation, fill_p
from shardinit.jax._primitive._fill_spec import FillSpec
from shardinit.jax._primitive._filling import Filling

_CHILD_KEYS = {"random_fold_in": ("fold_in", fold_in_p), "random_split": ("split", split_p)}

_OPAQUE_DRAWS = frozenset({"random_gamma", "random_poisson", "rng_bit_generator", "rng_uniform"})


class Rewriter:
    """With `only_bits` it replaces no sampler whole: a sampler's inner draws keep JAX's values."""

    def __init__(self, options: Options, *, only_bits: bool = False) -> None:
        self.calls: list[Call] = []
        self._options = options
        self._only_bits = only_bits
        # A body that was shared stays shared, so JAX still lowers it once.
        self._done: dict[tuple[Program, str], tuple[Program, list[Call]]] = {}
        self._kept: dict[Var, Call] = {}  # by the draw's result

    @functools.cached_property
    def _within_samplers(self) -> "Rewriter":
        return Rewriter(self._options, only_bits=True)

    def rewrite(self, program: Program, arguments: Sequence[Known | None] = ()) -> Program:
        identity = (program, repr(arguments))
        if identity in self._done:
            rewritten, calls = self._done[identity]
            self.calls += calls
            return rewritten
        first = len(self.calls)
        scope = _Scope(program, arguments)
        equations = [
            new for each in _jaxprs.body_of(program).eqns for new in self._equation(each, scope)
        ]
        changed = any(call.reason is None for call in self.calls[first:])
        rewritten = (
            _jaxprs.with_equations(program, scope.with_copies(equations)) if changed else program
        )
        self._done[identity] = rewritten, self.calls[first:]
        return rewritten

    def draws_left_in(self, program: Program) -> list[Call]:
        """JAX's own draws in a program that was rewritten here, and perhaps pruned since."""
        if not self._kept:
            return []
        left = []
        for body, times in _jaxprs.bodies(_jaxprs.body_of(program)):
            results = (
                x for each in body.eqns if each.primitive is not fill_p for x in each.outvars
            )
            left += [in_a_scan(self._kept[each], times) for each in results if each in self._kept]
        return left

    def _equation(self, equation: Equation, scope: "_Scope") -> list[Equation]:
        name = equation.primitive.name
        try:
            if name in _CHILD_KEYS:
                name, primitive = _CHILD_KEYS[name]
                _recognize.check_key(equation)
                if self._only_bits and _jaxprs.aval(equation.invars[0]).ndim:
                    raise KeptError("the kernel would gather a sampler's keys, if they are sharded")
                if jax.debug_key_reuse.value:
                    raise KeptError("jax_debug_key_reuse follows only JAX's own keys")
                if not equation.params.keys() <= {"shape", "out_sharding"}:
                    raise KeptError("this JAX gives it options that the kernels do not have")
                self.calls.append(call_of(name, equation.outvars[0]))
                return [equation.replace(primitive=primitive)]
            if not self._only_bits and _hooks.is_from_jax_random(equation):
                name = equation.params["name"].lstrip("_")
                return self._sampler(name, equation, scope)
            if name == "random_bits":
                if _hooks.is_jit_disabled():
                    raise KeptError("jax_disable_jit hides which sampler draws it", "turn that off")
                fills = _bits.as_fills(equation)
                self._note_bits("bits", equation)
                return fills
            if name == "pallas_call" and not equation.params.get("interpret"):
                raise KeptError("a Pallas kernel cannot call others", "draw it outside that kernel")
            if name in _OPAQUE_DRAWS:
                raise KeptError(
                    f"the primitive {name} makes its own bits", "draw it outside accelerate"
                )
        except KeptError as kept:
            self._keep(name, equation, kept)
            return [equation]

        def rewritten(program: Program) -> Program:
            if not _jaxprs.is_random(equation):
                return program
            return self.rewrite(program, scope.constants.arguments(equation, program))

        first = len(self.calls)
        equation = _jaxprs.with_programs(equation, rewritten)
        if (times := _jaxprs.iterations(equation)) != 1:
            self.calls[first:] = [in_a_scan(call, times) for call in self.calls[first:]]
        return [equation]

    def _sampler(self, name: str, equation: Equation, scope: "_Scope") -> list[Equation]:
        """A call of one of `jax.random`'s functions: replaced whole, or else only its bits."""
        not_whole = None
        if sampler := _recognize.SAMPLERS.get(equation.params["name"]):
            try:
                return self._whole(name, sampler, equation, scope)
            except KeptError as kept:
                if isinstance(kept, KeptByEnvironmentError) and self._options.algorithm == "philox":
                    raise
                not_whole = kept
        inner = self._within_samplers
        first = len(inner.calls)
        rewritten = _jaxprs.with_programs(equation, inner.rewrite)
        draws = [call for call in inner.calls[first:] if call.operation not in KEY_OPERATIONS]
        if left := next((call for call in draws if call.reason), None):
            raise not_whole or KeptError(str(left.reason), str(left.cure))
        if draws:
            self._note_bits(name, equation)
        return [rewritten]

    def _note_bits(self, name: str, equation: Equation) -> None:
        self.calls.append(call_of(name, equation.outvars[-1], algorithm="threefry", only_bits=True))

    def _whole(
        self, name: str, sampler: _recognize.Sampler, equation: Equation, scope: "_Scope"
    ) -> list[Equation]:
        spec = _recognize.spec_of(equation, sampler, scope.constants, self._options)
        keys, (out,) = equation.invars[:1], equation.outvars
        self.calls.append(call_of(name, out, algorithm=spec.algorithm))
        filling = Filling.of(scope.absorb_scale(spec, out), _jaxprs.aval(keys[0]).shape)
        conversion: list[Equation] = []
        if not _keys.is_threefry(_jaxprs.aval(keys[0]).dtype):
            conversion, keys = _jaxprs.traced(_as_threefry, keys, equation)
        return [*conversion, fill_equation(equation, filling, keys, out)]

    def _keep(self, name: str, equation: Equation, kept: KeptError) -> None:
        # A keyless fragment, which partial evaluation can leave, draws nothing.
        if not equation.outvars or not _jaxprs.is_random(equation):
            return
        result = equation.outvars[-1]
        self.calls.append(
            call_of(
                name,
                result,
                reason=str(kept),
                cure=kept.cure,
                depends_on_environment=isinstance(kept, KeptByEnvironmentError),
            )
        )
        if not _jaxprs.is_key(result):
            self._kept[result] = self.calls[-1]


def _as_threefry(keys: jax.Array) -> jax.Array:
    return _keys.from_words(jax.random.key_data(keys), fold_in_p.bind)


class _Scope:
    """One program being rewritten: its constants, and the equations that kernels have absorbed."""

    def __init__(self, program: Program, arguments: Sequence[Known | None]) -> None:
        self.constants = Constants(program, arguments)
        self._users = _jaxprs.sole_users(_jaxprs.body_of(program))
        self._absorbed: dict[Var, Var] = {}  # an absorbed equation's result -> its operand

    def absorb_scale(self, spec: FillSpec, value: Var) -> FillSpec:
        """The draw with the constant factor that follows it, where nothing else reads it first."""
        value, user = self._next_use(value)
        if user is not None and user.primitive.name == "erf_inv" and spec.algorithm == "philox":
            if (normal := _recognize.as_normal(spec)) is None:
                return spec
            self._absorbed[user.outvars[0]] = value
            spec = normal
            value, user = self._next_use(user.outvars[0])
        if user is None or user.primitive.name != "mul" or user.outvars[0].aval != value.aval:
            return spec
        factor = self.constants.plain(next(atom for atom in user.invars if atom is not value))
        if factor is None or not 0 < float(factor) < math.inf:
            return spec
        try:
            resolved = spec.resolved._replace(scale=spec.resolved.scale * float(factor))
            spec = dataclasses.replace(spec, resolved=resolved)
        except ValueError:
            return spec  # beyond the kernels' range, so JAX multiplies
        self._absorbed[user.outvars[0]] = value
        return spec

    def with_copies(self, equations: list[Equation]) -> list[Equation]:
        """Turns each absorbed equation into a copy, which lowers to nothing."""
        return [
            each.replace(primitive=copy_p, invars=[self._absorbed[each.outvars[0]]], params={})
            if each.outvars and each.outvars[0] in self._absorbed
            else each
            for each in equations
        ]

    def _next_use(self, value: Var) -> tuple[Var, Equation | None]:
        user = self._users.get(value)
        while user is not None and user.primitive.name in _jaxprs.TRANSPARENT:
            value = user.outvars[0]
            user = self._users.get(value)
        return value, user

"""Defers a function's JAX operations, so that they can be rewritten and run together.

The function itself is called once, on the caller's own objects. Its operations return placeholders,
which get their values when Python looks at one, or when the function returns.
"""

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import (
    Literal,
    Var,
    jaxpr_as_fun,
    jaxprs_in_params,
    new_jaxpr_eqn,
    set_current_trace,
)
from jax.sharding import NamedSharding, make_single_device_sharding

from shardinit.jax import _jaxprs
from shardinit.jax._accelerate import _hooks
from shardinit.jax._accelerate._passes._constants import MOST_STEPS, is_cheap
from shardinit.jax._accelerate._trace._deferred import Deferred
from shardinit.jax._accelerate._trace._placement import Placement


class Recorder(_hooks.Interceptor):
    """`rewrite` is given all that was recorded, and `prepare` each pruned part that will run.

    The values of `inputs` are data: they never become constants of a kernel.
    """

    def __init__(
        self,
        parent: Any,
        inputs: Iterable[Any],
        rewrite: Callable[[Any], Any],
        prepare: Callable[[Any], Any],
    ) -> None:
        super().__init__(parent)
        self.thread: int | None = threading.get_ident()
        self.placement = Placement()
        self._rewrite, self._prepare = rewrite, prepare
        self._inputs = {id(each): each for each in inputs}
        self._lock = threading.RLock()
        self._pending: list[Any] = []
        self._values: dict[Any, Any] = {}
        self._variables: dict[int, Any] = {}  # by the id of a value that came from outside
        self._constants: set[Any] = set()  # values from outside that a kernel may take in
        self._depths: dict[Any, int] = {}  # of what is cheaply made from those and literals
        self._placeholders: weakref.WeakValueDictionary[Any, Deferred]
        self._placeholders = weakref.WeakValueDictionary()

    def placeholders(self) -> list[Deferred]:
        """Those that are still held somewhere."""
        return list(self._placeholders.values())

    def placeholder_for(self, value: Any) -> Any:
        return self._result(self._atom(value))

    def value_of(self, placeholder: Deferred) -> Any:
        with self._lock:
            if placeholder.variable not in self._values:
                self.compute([placeholder])
            return self._values[placeholder.variable]

    def compute(self, placeholders: Iterable[Deferred], *, drop_rest: bool = False) -> None:
        """Gives these placeholders their values. What they do not need waits, or is dropped."""
        with self._lock:
            missing = [each for each in placeholders if each.variable not in self._values]
            followers = {x.variable: x.model for x in missing if x.model is not None}
            first = dict.fromkeys((x if x.model is None else x.model).variable for x in missing)
            wanted = [variable for variable in first if variable not in self._values]
            if drop_rest and self._pending:
                self._run(self._pending, wanted)
            elif wanted:
                self._run_needed(wanted, [])
            for variable, model in followers.items():
                self.placement.shardings[variable] = self._values[model.variable].sharding
            if followers:
                self._run_needed(followers, [])
            if drop_rest:
                self._pending = []
                self._constants.update(each for each in self._depths if each.aval.ndim == 0)

    def intercept(self, primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        with self._lock:
            if self.is_eager and (context := _hooks.device_context()) != self.placement.context:
                self.compute(self.placeholders(), drop_rest=True)
                self.placement.context = context
            if primitive.name == "device_put" and self.is_eager:
                return self._put(primitive, operands, params)
            is_jit = primitive.name == "jit"
            if is_jit and _hooks.is_inlined_jit(params):
                with set_current_trace(self):
                    return jaxpr_as_fun(params["jaxpr"])(*operands)
            results = self._record(primitive, operands, params)
            if primitive.name == "broadcast_in_dim" and self.is_eager:
                return self._placed_as_asked(results[0])
            return results if primitive.multiple_results else results[0]

    def _placed_as_asked(self, array: Any) -> Any:
        sharding, model = _hooks.placement_of_full()
        if sharding is None and self.owns(model) and not model.aval.sharding.mesh.explicit_axes:
            sharding = self.placement.shardings.get(model.variable)
            if sharding is None and self.placement.is_committed(model.variable):
                array.model = model if model.model is None else model.model
                self.placement.note_alike(array.variable, model.variable)
        with set_current_trace(self):
            return array if sharding is None else jax.device_put(array, sharding)

    def _record(self, primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        given = [jax.typeof(operand) for operand in operands]
        avals, effects = _hooks.abstract_eval(primitive, given, params)
        is_pure = not effects and all(
            isinstance(each, jax.core.ShapedArray) for each in given + avals
        )
        if not is_pure and not any(jaxprs_in_params(params)):
            results = self._pass_on(primitive, operands, params)
            return results if primitive.multiple_results else [results]

        atoms, outs = [self._atom(each) for each in operands], [Var(aval) for aval in avals]
        source = source_info_util.current()
        equation = new_jaxpr_eqn(atoms, outs, primitive, params, effects, source)
        results = [self._result(out) for out in outs]
        if self.is_eager:
            self.placement.note_equation(equation)
        if is_pure:
            self._pending.append(equation)
            self._note_if_constant(equation)
        else:
            self._run_needed([], [equation])  # Effects happen at once, and so in order.
        return results

    def _note_if_constant(self, equation: Any) -> None:
        depths = [self._depths.get(each, MOST_STEPS) for each in _jaxprs.variables(equation.invars)]
        depth = 1 + max(depths, default=0)
        places = equation.primitive.name in ("device_put", "sharding_constraint", "reshard")
        if depth <= MOST_STEPS and not places and is_cheap(equation):
            self._depths.update(dict.fromkeys(equation.outvars, depth))

    def _is_constant(self, equation: Any) -> bool:
        return any(out in self._depths for out in equation.outvars)

    def _pass_on(self, primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
        self.compute(filter(self.owns, operands))
        values = [self.value_of(each) if self.owns(each) else each for each in operands]
        with set_current_trace(self.parent_trace):
            return primitive.bind(*values, **params)

    def _put(self, primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
        """A value that is yet to be made is made where it is put. Any other is moved for real."""
        results = []
        for i, operand in enumerate(operands):
            own = {name: value[i : i + 1] for name, value in params.items()}
            (device,) = own["devices"]
            sharding = (
                make_single_device_sharding(device) if isinstance(device, jax.Device) else device
            )
            is_pending = self.owns(operand) and operand.variable not in self._values
            if is_pending and self.placement.can_make_in(operand.variable, sharding):
                operand = self._make_in(
                    sharding.with_memory_kind("device"), primitive, operand, own
                )
                if sharding.memory_kind == "device":
                    results.append(operand)
                    continue
            results += self._pass_on(primitive, [operand], own)
        return results

    def _make_in(self, sharding: Any, put: Any, operand: Any, params: dict[str, Any]) -> Any:
        if isinstance(sharding, NamedSharding) and not sharding.mesh.explicit_axes:
            # Within a program `device_put` itself says nothing to the partitioner.
            with set_current_trace(self):
                result = jax.lax.with_sharding_constraint(operand, sharding)
        else:
            (result,) = self._record(put, [operand], {**params, "devices": (sharding,)})
        self.placement.shardings[result.variable] = sharding
        return result

    def owns(self, value: Any) -> bool:
        return type(value) is Deferred and value.interceptor is self

    def _result(self, variable: Any) -> Deferred:
        if (placeholder := self._placeholders.get(variable)) is None:
            placeholder = self._placeholders[variable] = Deferred(self, variable)
        return placeholder

    def _atom(self, value: Any) -> Any:
        if self.owns(value):
            return value.variable
        if _hooks.is_literal(value):
            return Literal(value, jax.typeof(value))
        if id(value) in self._variables:
            return self._variables[id(value)]
        variable = Var(jax.typeof(value))
        if isinstance(value, jax.Array):
            self._variables[id(value)] = variable
            is_constant = not isinstance(value, jax.core.Tracer) and id(value) not in self._inputs
            is_constant = is_constant and value.ndim == 0 and isinstance(value.dtype, np.dtype)
        else:
            is_constant = isinstance(value, np.ndarray)
            value = _hooks.snapshot(value)
        if is_constant:
            self._constants.add(variable)
            self._depths[variable] = 0
        self._store(variable, value)
        return variable

    def _store(self, variable: Any, value: Any) -> None:
        self._values[variable] = value
        if self.is_eager:
            self.placement.note_array(variable, value)

    def _run_needed(self, wanted: Collection[Any], last: list[Any]) -> None:
        """Runs what `wanted` and `last` depend on, and keeps each result that may yet be read.

        A constant's equations go on waiting, so that a look at it changes no later draw.
        """
        needed = {*wanted, *_jaxprs.variables(x for each in last for x in each.invars)}
        read = set(self._placeholders)
        now, later = list(last), []
        for equation in reversed(self._pending):
            if is_needed := not needed.isdisjoint(equation.outvars):
                now.append(equation)
                needed.update(_jaxprs.variables(equation.invars))
            if (not is_needed or self._is_constant(equation)) and read.intersection(
                equation.outvars
            ):
                later.append(equation)
                read.update(_jaxprs.variables(equation.invars))
        made = (out for each in now for out in each.outvars if out not in self._values)
        outputs = [out for out in made if out in (wanted if out in self._depths else read)]
        self._run(now[::-1], outputs)
        self._pending = later[::-1]
        self._values = {name: value for name, value in self._values.items() if name in read}
        self._variables = {i: name for i, name in self._variables.items() if name in read}

    def _run(self, equations: list[Any], outputs: Sequence[Any]) -> None:
        operands = dict.fromkeys(_jaxprs.variables(x for each in equations for x in each.invars))
        made = {out for each in equations for out in each.outvars}
        given = {name: self._values[name] for name in operands if name not in made}
        constants = {name: value for name, value in given.items() if name in self._constants}
        inputs = {name: value for name, value in given.items() if name not in constants}
        recorded = _jaxprs.closed(constants, list(inputs), outputs, equations)
        with set_current_trace(self.parent_trace):
            if self.is_eager:
                with _hooks.in_device_context(self.placement.context):
                    values = self._run_eagerly(recorded, list(inputs.values()))
            else:
                pruned = _jaxprs.pruned(self._rewrite(recorded), [True] * len(outputs))
                run = jaxpr_as_fun(self._prepare(pruned))
                # A fill must share a program with the sharding that follows it.
                values = (run if self.is_staged else jax.jit(run, inline=True))(*inputs.values())
        for variable, value in zip(outputs, values, strict=True):
            self._store(variable, value)

    def _run_eagerly(self, program: Any, arguments: list[Any]) -> Any:
        body = _jaxprs.body_of(program)
        if all(
            is_cheap(each) and all(x.aval.ndim == 0 for x in each.outvars) for each in body.eqns
        ):
            return jaxpr_as_fun(program)(*arguments)  # JAX has these operations compiled already.
        return self.placement.run(self._rewrite(program), arguments, self._prepare)

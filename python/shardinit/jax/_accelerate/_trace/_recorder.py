"""Defers a function's JAX operations, so that they can be rewritten and run together.

The function itself is called once, on the caller's own objects. Its operations return placeholders,
which get their values when Python looks at one, or when the function returns.
"""

import itertools
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.extend import source_info_util
from jax.extend.core import (
    Literal,
    Primitive,
    Var,
    jaxpr_as_fun,
    jaxprs_in_params,
    new_jaxpr_eqn,
    set_current_trace,
)
from jax.sharding import NamedSharding, Sharding, make_single_device_sharding

from shardinit.jax import _jaxprs
from shardinit.jax._accelerate import _hooks
from shardinit.jax._accelerate._hooks import Operand, Trace
from shardinit.jax._accelerate._passes._constants import CheapValues, is_worth_knowing
from shardinit.jax._accelerate._trace import _snapshots
from shardinit.jax._accelerate._trace._deferred import Deferred
from shardinit.jax._accelerate._trace._placement import Placement
from shardinit.jax._accelerate._trace._runner import Runner
from shardinit.jax._jaxprs import Atom, Equation, Params

_PLACING = frozenset({"device_put", "sharding_constraint", "reshard"})


class Recorder(_hooks.Interceptor):
    """The values of `inputs` are data: they never become constants of a kernel."""

    def __init__(self, parent: Trace, inputs: Iterable[object], runner: Runner) -> None:
        super().__init__(parent)
        self.thread: int | None = threading.get_ident()
        self.placement = Placement()
        self._runner = runner
        self._inputs = {id(each): each for each in inputs}
        self._lock = threading.RLock()
        self._pending: list[Equation] = []
        self._has_x64 = jax.enable_x64.value  # when the pending equations were recorded
        self._values: dict[Var, Operand] = {}
        self._variables: dict[int, Var] = {}  # by the id of a value that came from outside
        self._constants: set[Var] = set()  # values that a kernel may take in
        self._cheap = CheapValues()  # those, and what is cheaply made from them and literals
        self._placeholders: weakref.WeakValueDictionary[Var, Deferred]
        self._placeholders = weakref.WeakValueDictionary()

    def owns(self, value: object) -> TypeGuard[Deferred]:
        return type(value) is Deferred and value.interceptor is self

    def placeholders(self) -> list[Deferred]:
        """Those that are still held somewhere."""
        return list(self._placeholders.values())

    def placeholder_for(self, array: jax.Array) -> Deferred:
        (variable,) = _jaxprs.variables([self._atom(array)])
        return self._placeholder(variable)

    def value_of(self, placeholder: Deferred) -> Operand:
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
                self._run_needed(wanted)
            for variable, model in followers.items():
                self.placement.shardings[variable] = self._values[model.variable].sharding
            if followers:
                self._run_needed(followers)
            if drop_rest:
                self._drop(self._pending)

    def release(self, array: Operand) -> None:
        with self._lock:
            buffer = _hooks.buffer_of(array)
            affected = {name for name, x in self._values.items() if _hooks.buffer_of(x) is buffer}
            if not affected:
                return
            for equation in self._pending:
                if not affected.isdisjoint(_jaxprs.variables(equation.invars)):
                    affected.update(equation.outvars)
            self.compute(each for each in self.placeholders() if each.variable in affected)
            self._drop([each for each in self._pending if not affected.isdisjoint(each.outvars)])

    def close(self) -> None:
        """A placeholder that a cache still holds must not keep the whole model alive."""
        with self._lock:
            self.thread, self._inputs = None, {}
            self._forget_unread()

    def intercept(self, primitive: Primitive, operands: Sequence[Operand], params: Params) -> Any:
        with self._lock:
            self._follow_settings()
            if primitive.name == "random_bits" and _hooks.is_jit_disabled():
                self._runner.note_draw_without_jit()
            if primitive.name == "device_put" and self.is_eager:
                return self._put(primitive, operands, params)
            if primitive.name in _jaxprs.CONSTRAINTS and params.get("layout") and self.is_eager:
                return self._laid_out(primitive, operands[0], params)
            if primitive.name == "jit":
                has_reference = _hooks.closes_over_a_reference(params)
                if has_reference and not _hooks.is_unconstrained_jit(params):
                    return self._pass_on(primitive, operands, params)
                if self.is_eager and not has_reference and _hooks.needs_its_own_call(params):
                    return self._call_at_once(primitive, operands, params)
                if has_reference or _hooks.is_inlined_jit(params):
                    with set_current_trace(self):
                        return jaxpr_as_fun(params["jaxpr"])(*operands)
            results = self._record(primitive, operands, params)
            if primitive.name == "broadcast_in_dim" and self.is_eager:
                return self._placed_as_asked(results[0])
            if primitive.name == "device_put" and not self.is_staged:
                return list(map(self._held_in, params["devices"], results))
            return results if primitive.multiple_results else results[0]

    def _follow_settings(self) -> None:
        """One program runs under one set of them, so a change ends the program."""
        context = _hooks.device_context() if self.is_eager else self.placement.context
        if context != self.placement.context or jax.enable_x64.value != self._has_x64:
            self.compute(self.placeholders(), drop_rest=True)
            self.placement.context, self._has_x64 = context, jax.enable_x64.value

    def _record(
        self,
        primitive: Primitive,
        operands: Sequence[Operand],
        params: Params,
        *,
        is_one_call: bool = False,
    ) -> list[Operand]:
        given = [jax.typeof(operand) for operand in operands]
        avals, effects = _hooks.abstract_eval(primitive, given, params)
        are_arrays = all(isinstance(each, jax.core.ShapedArray) for each in given + avals)
        is_pure = are_arrays and not effects
        if not is_pure and not any(jaxprs_in_params(params)):
            return self._pass_on(primitive, operands, params)

        atoms, outs = [self._atom(each) for each in operands], [Var(aval) for aval in avals]
        source = source_info_util.current()
        equation = new_jaxpr_eqn(atoms, outs, primitive, dict(params), effects, source)
        equation = _snapshots.of_equation(equation)
        results = [self._placeholder(out) for out in outs]
        if self.is_eager:
            self.placement.note_equation(equation)
        if is_one_call or not is_pure:  # Effects happen at once, and so in order.
            self._run_needed(outs, last=[equation], is_one_call=is_one_call)
        else:
            self._pending.append(equation)
            if primitive.name not in _PLACING:
                self._cheap.follow(equation)
        return results

    def _call_at_once(
        self, jit: Primitive, operands: Sequence[Operand], params: Params
    ) -> list[Operand]:
        """Inside another program a jit would lose its donations, layouts and memory kinds."""
        donated = list(itertools.compress(operands, params["donated_invars"]))
        own = list(filter(self.owns, operands))
        self.compute(each for each in own if each.variable not in self._cheap)
        for operand in donated:
            self.release(self.value_of(operand) if self.owns(operand) else operand)
        return self._record(jit, operands, params, is_one_call=True)

    def _pass_on(
        self, primitive: Primitive, operands: Sequence[Operand], params: Params
    ) -> list[Operand]:
        self.compute(filter(self.owns, operands))
        values = [self.value_of(each) if self.owns(each) else each for each in operands]
        if primitive.name == "device_put" and _hooks.is_donating_put(params):
            self.release(values[0])
        with set_current_trace(self.parent_trace):
            results = primitive.bind(*values, **params)
        return list(results) if primitive.multiple_results else [results]

    def _placed_as_asked(self, array: Deferred) -> Operand:
        sharding, model = _hooks.placement_of_full()
        if (
            sharding is None
            and self.owns(model)
            and not jax.typeof(model).sharding.mesh.explicit_axes
        ):
            sharding = self.placement.shardings.get(model.variable)
            if sharding is None and self.placement.is_committed(model.variable):
                array.model = model if model.model is None else model.model
                self.placement.note_alike(array.variable, model.variable)
        with set_current_trace(self):
            return array if sharding is None else jax.device_put(array, sharding)

    def _put(self, put: Primitive, operands: Sequence[Operand], params: Params) -> list[Operand]:
        """A value that is yet to be made is made where it is put. Any other is moved for real."""
        results = []
        for i, operand in enumerate(operands):
            own = {name: value[i : i + 1] for name, value in params.items()}
            (device,) = own["devices"]
            layout, sharding = None, device
            if isinstance(device, jax.Device):
                sharding = make_single_device_sharding(device)
            elif isinstance(device, Format) and isinstance(device.layout, Layout):
                layout, sharding = device.layout, device.sharding
            is_pending = self.owns(operand) and operand.variable not in self._values
            if is_pending and self.placement.can_make_in(operand.variable, sharding):
                if layout is None and self.placement.shardings.get(operand.variable) == sharding:
                    layout = self.placement.layouts.get(operand.variable)  # Nothing moves.
                operand = self._make_in(sharding.with_memory_kind("device"), put, operand, own)
                if sharding.memory_kind == "device":
                    if layout is not None:
                        self.placement.layouts[operand.variable] = layout
                    results.append(operand)
                    continue
            results += self._pass_on(put, [operand], own)
        return results

    def _held_in(self, place: object, array: Operand) -> Operand:
        """Under an eager `vmap` or `grad`, JAX moves what is put. In our program it would not."""
        if not isinstance(place, NamedSharding) or place.memory_kind != "device":
            return array
        if not place.mesh.are_all_axes_auto:  # The array's type then says where it lies.
            return array
        with set_current_trace(self):
            return jax.lax.with_sharding_constraint(array, place)

    def _laid_out(self, constraint: Primitive, operand: Operand, params: Params) -> Operand:
        """Within a program, a constraint's layout would gather the array and miss the result."""
        known = self.placement.shardings.get(operand.variable) if self.owns(operand) else None
        sharding = params.get("sharding", known)
        if not self.owns(operand) or not self.placement.can_make_in(operand.variable, sharding):
            return self._pass_on(constraint, [operand], params)[0]
        with set_current_trace(self):
            return jax.device_put(operand, Format(params["layout"], sharding))

    def _make_in(
        self, sharding: Sharding, put: Primitive, operand: Deferred, params: Params
    ) -> Deferred:
        result: Deferred
        if isinstance(sharding, NamedSharding) and not sharding.mesh.explicit_axes:
            # Within a program `device_put` itself says nothing to the partitioner.
            with set_current_trace(self):
                result = jax.lax.with_sharding_constraint(operand, sharding)
        else:
            (result,) = self._record(put, [operand], {**params, "devices": (sharding,)})
        self.placement.note_sharding(result.variable, sharding)
        return result

    def _placeholder(self, variable: Var) -> Deferred:
        if (placeholder := self._placeholders.get(variable)) is None:
            placeholder = self._placeholders[variable] = Deferred(self, variable)
        return placeholder

    def _atom(self, value: Operand) -> Atom:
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
            is_constant = isinstance(value, np.ndarray) and is_worth_knowing(value)
            value = _snapshots.of_value(value)
        if is_constant:
            self._constants.add(variable)
            self._cheap.add(variable)
        self._store(variable, value)
        return variable

    def _store(self, variable: Var, value: Operand) -> None:
        self._values[variable] = value
        if self.is_eager:
            self.placement.note_array(variable, value)

    def _drop(self, equations: Collection[Equation]) -> None:
        """They will not run again. A cheap scalar that they have made stays a constant."""
        made = {out for each in equations for out in each.outvars}
        self._constants.update(x for x in made if x in self._cheap and _jaxprs.aval(x).ndim == 0)
        self._pending = [each for each in self._pending if made.isdisjoint(each.outvars)]

    def _run_needed(
        self, wanted: Collection[Var], *, last: Sequence[Equation] = (), is_one_call: bool = False
    ) -> None:
        """Runs what `wanted` and `last` depend on, and keeps each result that may yet be read.

        A constant's equations go on waiting, so that a look at it changes no later draw.
        """
        now = [*_jaxprs.needed(self._pending, [*wanted, *_jaxprs.operands_of(last)]), *last]
        finished = {each for each in now if not any(x in self._cheap for x in each.outvars)}
        held = list(self._placeholders)
        later = _jaxprs.needed([each for each in self._pending if each not in finished], held)
        read = {*held, *_jaxprs.operands_of(later)}

        def is_kept(result: Var) -> bool:
            return result in wanted if result in self._cheap else result in read

        made = (out for each in now for out in each.outvars if out not in self._values)
        self._run(now, list(filter(is_kept, made)), is_one_call=is_one_call)
        self._pending = later
        self._forget_unread()

    def _forget_unread(self) -> None:
        read = {*self._placeholders, *_jaxprs.operands_of(self._pending)}
        self._values = {name: value for name, value in self._values.items() if name in read}
        self._variables = {i: name for i, name in self._variables.items() if name in read}

    def _run(
        self, equations: Sequence[Equation], outputs: Sequence[Var], *, is_one_call: bool = False
    ) -> None:
        made = {out for each in equations for out in each.outvars}
        given = {x: self._values[x] for x in _jaxprs.operands_of(equations) if x not in made}
        constants = {name: value for name, value in given.items() if name in self._constants}
        inputs = {name: value for name, value in given.items() if name not in constants}
        program = _jaxprs.closed(constants, list(inputs), outputs, equations)
        arguments = list(inputs.values())
        with set_current_trace(self.parent_trace), jax.enable_x64(self._has_x64):
            if self.is_eager:
                destinations = list(map(self.placement.destination, outputs))
                with _hooks.in_device_context(self.placement.context):
                    values = self._runner.run_eagerly(
                        program, arguments, destinations, is_one_call=is_one_call
                    )
            else:
                values = self._runner.run_transformed(program, arguments, is_staged=self.is_staged)
        for variable, value in zip(outputs, values, strict=True):
            self._store(variable, value)

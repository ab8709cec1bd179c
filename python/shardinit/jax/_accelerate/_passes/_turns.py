"""Makes the draws that need a temporary buffer a few at a time.

XLA fuses nothing into a fill, and starts every fill as soon as its key is there. So a model's draws
would all be alive before the first is consumed. Here they are divided into turns, and the keys of
each turn wait until the turn before has been consumed.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive, Var

from shardinit.jax import _jaxprs
from shardinit.jax._accelerate._passes import _temporaries
from shardinit.jax._jaxprs import Atom, Equation
from shardinit.jax._primitive._fill import fill_p
from shardinit.jax._primitive._waiting import done_p, wait_p


def in_turns(
    equations: Sequence[Equation], results: Sequence[Atom]
) -> tuple[list[list[Equation]], list[Atom]]:
    """A pruned program's equations, reordered and cut into turns, and its results.

    A turn draws at most as many bytes as the largest draw has, unless ending it would free nothing.
    """
    sources = _temporaries.bytes_by_source(equations, results)
    if not sources:
        return [list(equations)], list(results)
    order = _Order(equations, set(sources))
    turns = _Turns(equations, results, first=order.ready())
    largest = max(sources.values())
    for source in order.sources_by_demand():
        if turns.drawn + sources[source] > largest and turns.has_freed_memory():
            turns.end_turn()
        turns.add_source(source, sources[source])
        for equation in order.ready(after=source):
            turns.add(equation)
    turns.end_turn()
    return turns.ended, _jaxprs.renamed(results, turns.names)


class _Order:
    """Hands out every equation as early as it can run, but for the sources."""

    def __init__(self, equations: Sequence[Equation], sources: set[Equation]) -> None:
        self._equations, self._sources = equations, sources
        self._before: dict[Equation, list[Equation]] = {}
        self._after: dict[Equation, list[int]] = defaultdict(list)
        makers: dict[Var, Equation] = {}
        last_effect: list[Equation] = []
        for position, equation in enumerate(equations):
            before = [makers[x] for x in _jaxprs.variables(equation.invars) if x in makers]
            if equation.effects:
                before, last_effect = before + last_effect, [equation]
            self._before[equation] = before
            for each in before:
                self._after[each].append(position)
            makers.update(dict.fromkeys(equation.outvars, equation))
        self._missing = [len(self._before[each]) for each in equations]

    def sources_by_demand(self) -> Iterator[Equation]:
        """Depth first, so that draws which one step combines follow each other."""
        seen: set[Equation] = set()
        last_steps = [each for each in self._equations if not self._after[each]]
        stack = [(each, False) for each in reversed(last_steps)]
        while stack:
            equation, has_operands = stack.pop()
            if has_operands and equation in self._sources:
                yield equation
            elif equation not in seen:
                seen.add(equation)
                stack.append((equation, True))
                stack += [(each, False) for each in reversed(self._before[equation])]

    def ready(self, after: Equation | None = None) -> list[Equation]:
        """What can run once this source has, or else before any has."""
        if after is None:
            waiting = [i for i, count in enumerate(self._missing) if count == 0]
        else:
            waiting = self._freed_by(after)
        found = []
        while waiting:
            equation = self._equations[heapq.heappop(waiting)]
            if equation not in self._sources:
                found.append(equation)
                for position in self._freed_by(equation):
                    heapq.heappush(waiting, position)
        return found

    def _freed_by(self, equation: Equation) -> list[int]:
        freed = []
        for position in self._after[equation]:
            self._missing[position] -= 1
            if self._missing[position] == 0:
                freed.append(position)
        return freed


class _Turns:
    """The turns so far, and the temporary values that they have left alive."""

    def __init__(
        self, equations: Sequence[Equation], results: Sequence[Atom], first: list[Equation]
    ) -> None:
        self.ended = [first]
        self.names: dict[Var, Atom] = {}
        """What later turns read in place of a value that was marked as done."""
        self.drawn = 0
        """The bytes that this turn has drawn."""
        self._results = set(_jaxprs.variables(results))
        self._uses_left = Counter(_jaxprs.operands_of(equations))
        self._alive: dict[Var, int] = {}
        self._growth = 0  # of the bytes alive, in this turn
        self._turn: list[Equation] = []
        self._waited: dict[Var, Atom] = {}

    def has_freed_memory(self) -> bool:
        return self._growth < self.drawn

    def add_source(self, source: Equation, nbytes: int) -> None:
        self.drawn += nbytes
        for operand in _jaxprs.variables(source.invars):
            if _may_be_key(operand) and operand not in self._waited:
                self._waited[operand] = self._through(wait_p, operand, source)
        self.add(source, is_source=True)

    def add(self, equation: Equation, *, is_source: bool = False) -> None:
        for operand in _jaxprs.variables(equation.invars):
            self._uses_left[operand] -= 1
            if self._uses_left[operand] == 0:
                self._growth -= self._alive.pop(operand, 0)
        for out in equation.outvars:
            if self._uses_left[out] and out not in self._results:
                self._alive[out] = _jaxprs.nbytes(out)
                self._growth += self._alive[out]
        operands = _jaxprs.renamed(equation.invars, self._waited if is_source else {})
        self._turn.append(equation.replace(invars=_jaxprs.renamed(operands, self.names)))

    def end_turn(self) -> None:
        """Every step of the turn leads to a value that outlives it, so those are waited for."""
        fills = (step for step in _jaxprs.walk(self._turn) if step.primitive is fill_p)
        only_on_cpu = all(made.only_on_cpu for fill in fills for made in fill.params["fillings"])
        for step in [each for each in self._turn if each.primitive is not fill_p]:
            for out in step.outvars:
                if (out in self._alive or out in self._results) and _can_be_operand(out):
                    self.names[out] = self._through(done_p, out, step, only_on_cpu=only_on_cpu)
        self.ended.append(self._turn)
        self._turn, self._waited, self.drawn, self._growth = [], {}, 0, 0

    def _through(self, identity: Primitive, value: Var, beside: Equation, **params: bool) -> Var:
        result, operands = Var(value.aval), _jaxprs.renamed([value], self.names)
        self._turn.append(
            beside.replace(
                primitive=identity,
                invars=operands,
                outvars=[result],
                params=params,
                effects=frozenset(),
            )
        )
        return result


def _may_be_key(value: Var) -> bool:
    """Typed, or as the words that `jax.random.PRNGKey` gives."""
    if not _can_be_operand(value):
        return _jaxprs.is_key(value)
    aval = _jaxprs.aval(value)
    return aval.dtype == np.uint32 and aval.shape[-1:] in ((2,), (4,))


def _can_be_operand(value: Var) -> bool:
    """Of a custom call."""
    aval = value.aval
    return (
        isinstance(aval, ShapedArray)
        and isinstance(aval.dtype, np.dtype)
        and aval.memory_space == jax.memory.Space.Device
        and _jaxprs.nbytes(value) > 0
    )

"""The passes in their order, and what they have found in one call of a function."""

import jax
from jax.extend.core import ClosedJaxpr

from shardinit.jax import _jaxprs
from shardinit.jax._accelerate._options import Options
from shardinit.jax._accelerate._passes import _fold
from shardinit.jax._accelerate._passes._rewrite import Rewriter
from shardinit.jax._accelerate._report import Call
from shardinit.jax._jaxprs import Program


class Rewritten:
    """A recorded program with its draws replaced, from which parts can be taken to run.

    What a draw's kernel absorbs depends on all the recorded users of the draw, and decides `philox`
    values. So the program is rewritten first, and pruned afterwards.
    """

    def __init__(self, recorded: ClosedJaxpr, options: Options) -> None:
        self._rewriter = Rewriter(options)
        self._program = self._rewriter.rewrite(recorded)
        self.left: list[Call] = []
        """The draws that JAX makes in the parts that have been taken."""

    @property
    def calls(self) -> list[Call]:
        """Every random operation, used or not."""
        return self._rewriter.calls

    def part(self, used: list[bool], *, keeps_calls: bool = False) -> Program:
        """The program for some of the results. With `keeps_calls` no outermost `jit` is opened."""
        pruned = _jaxprs.pruned(self._program, used)
        self.left += self._rewriter.draws_left_in(pruned)
        if jax.debug_key_reuse.value:  # JAX's check would take a regrouped key for a reused one.
            return pruned
        return _fold.fold_bodies(pruned) if keeps_calls else _fold.fold(pruned)

"""Takes recorded programs through the passes, runs them, and keeps what the passes have found."""

from collections.abc import Sequence

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from shardinit.jax import _jaxprs
from shardinit.jax._accelerate._options import Options
from shardinit.jax._accelerate._passes._pipeline import Rewritten
from shardinit.jax._accelerate._report import Call, with_cures
from shardinit.jax._accelerate._trace import _eager
from shardinit.jax._accelerate._trace._placement import Destination, places_named_in
from shardinit.jax._jaxprs import Program


class Runner:
    """For one call of a function."""

    def __init__(self, options: Options, *, refuses: bool) -> None:
        self.refuses = refuses
        """Whether to raise for a draw that the options do not allow to stay with JAX."""
        self.left: list[Call] = []
        """The draws that JAX makes, without those whose results nothing uses."""
        self.calls: list[Call] = []
        """Under a transformation: every random operation."""
        self.programs: list[Program] = []
        """Under a transformation: what it was handed."""
        self._options = options

    def run_eagerly(
        self,
        program: ClosedJaxpr,
        arguments: Sequence[object],
        destinations: Sequence[Destination],
        *,
        is_one_call: bool,
    ) -> Sequence[jax.Array]:
        run, left = _eager.prepare(
            program, arguments, destinations, self._options, is_one_call=is_one_call
        )
        self._note_left(left)
        return run()

    def run_transformed(
        self, program: ClosedJaxpr, arguments: Sequence[object], *, is_staged: bool
    ) -> Sequence[jax.Array]:
        rewritten = Rewritten(program, self._options)
        folded = rewritten.part([True] * len(_jaxprs.body_of(program).outvars))
        self._note_left(rewritten.left)
        self.calls += rewritten.calls
        self.programs.append(folded)
        run = jaxpr_as_fun(folded)
        if not is_staged:  # A fill must share a program with the sharding that follows it.
            places = places_named_in(_jaxprs.body_of(folded).eqns)
            meshes = list(dict.fromkeys(place.mesh for place in places if place.mesh))
            if len(meshes) > 1:
                run = _eager.jit_on_mesh(run, meshes[0])
            else:
                run = jax.jit(run, inline=True)
        values: Sequence[jax.Array] = run(*arguments)
        return values

    def note_draw_without_jit(self) -> None:
        """The function itself has turned jit off, which hides the sampler that draws."""
        if self.refuses and self._options.algorithm == "philox":
            raise ValueError(
                "there are no philox values for a draw under the function's own jax.disable_jit: "
                'take that out of the function, or pass algorithm="threefry" for JAX\'s values'
            )

    def _note_left(self, left: Sequence[Call]) -> None:
        if self.refuses and self._options.strict and left:
            raise ValueError(
                f"strict=True, but these draws would stay with JAX:\n{with_cures(left)}"
            )
        unsteady = [draw for draw in left if draw.depends_on_environment]
        if self.refuses and self._options.algorithm == "philox" and unsteady:
            raise ValueError(
                'there are no philox values for these draws (algorithm="threefry" leaves them '
                f"JAX's):\n{with_cures(unsteady)}"
            )
        self.left += left

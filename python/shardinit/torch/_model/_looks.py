"""Gives values to the draws that `build` looks at, before the key is known."""

import shardinit
from shardinit import _callers
from shardinit.torch._model import _hugging_face
from shardinit.torch._record._session import Session
from shardinit.torch._record._too_early import NotMaterializedError
from shardinit.torch._tape import _labels
from shardinit.torch._tape._faults import Doubt
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import OWN_KEYS, Keys
from shardinit.torch._tape._steps import Draw

# The n-th draw that a constructor looks at has this key with n folded in.
_FIXED_KEY = shardinit.key(0).fold_in("deferred")


class Looks:
    def __init__(self, session: Session) -> None:
        self._start, self._outside_numbers = session.start, session.outside_numbers
        self._count = 0

    def keys_for(self, recipe: Recipe) -> Keys:
        unkeyed = [step for step in recipe.random if step.key is None]
        if unkeyed:
            _hugging_face.refuse_resizing_by_the_mean()
        if any(step.time < self._start for step in unkeyed):
            raise NotMaterializedError(recipe)
        for step in unkeyed:
            step.key, step.is_settled = _FIXED_KEY.fold_in(self._count), True
            step.numbering = _labels.own_numbering(step)
            if isinstance(step, Draw):
                step.algorithm = "philox"
            self._count += 1
            self._outside_numbers.doubt = _looked_at()
            step.doubt = step.doubt or self._outside_numbers.doubt
        return OWN_KEYS

    def refuse_draw_into_real_tensor(self, recipe: Recipe) -> None:
        if any(step.key is None or step.is_settled for step in recipe.random):
            raise ValueError(
                f"build writes random values to a real tensor of shape {recipe.view.layout.shape}, "
                "and they could not follow the key: make that tensor inside build, or write it in "
                "materialize's init_fn, with only_missing=False"
            )


def _looked_at() -> Doubt:
    _, frame = _callers.first_outside("torch", "shardinit")
    place = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown place"
    return Doubt(
        f"may be the same for every key, because build needed random values at {place} before the "
        "key was known: do that step in materialize's init_fn",
        is_unkeyed=True,
    )

"""What the user has asked of `accelerate`."""

from typing import NamedTuple

from shardinit import Algorithm


class Options(NamedTuple):
    algorithm: Algorithm = "threefry"
    strict: bool = False
    any_key: bool = False

    @property
    def gives_every_draw_new_values(self) -> bool:
        """`philox` alone gives new values only to the draws that `threefry` could make too."""
        return self.algorithm == "philox" and (self.strict or self.any_key)

"""The kinds of warning that shardinit gives."""

import warnings
from typing import NamedTuple

from shardinit import _callers


class ShardinitWarning(UserWarning):
    """The base of every warning of shardinit's.

    `warnings.simplefilter("error", ShardinitWarning)` makes them all errors.
    """


class CastOverflowWarning(ShardinitWarning):
    """A cast to float8 has given NaN or infinity."""


class ExistingValuesWarning(ShardinitWarning):
    """Tensors that have values are kept, or overwritten, and that may not be meant."""


class GuessedInitializationWarning(ShardinitWarning):
    """The values may not be those that the model's own code would give."""


class JaxVersionWarning(ShardinitWarning, RuntimeWarning):
    """This release of JAX has changed something that shardinit needs."""


class KernelMismatchWarning(ShardinitWarning):
    """A GPU gave other values than the CPU. The weights were drawn again, and are right."""


class LostWriteWarning(ShardinitWarning):
    """Code wrote to a tensor, and the model will not have those values."""


class NoKernelsWarning(ShardinitWarning):
    """The CUDA kernels are missing from this build, or cannot run on this GPU."""


class NotAcceleratedWarning(ShardinitWarning):
    """A draw stays with JAX. Its values are right, but it costs JAX's time and memory."""


class OptimizerStateWarning(ShardinitWarning):
    """A rule that is meant for weights gives an optimizer's state random values."""


class PartedCopyWarning(ShardinitWarning):
    """A rule or an `init_fn` makes a tensor differ from one that it was a copy of."""


class QuantizationWarning(ShardinitWarning):
    """A quantized checkpoint follows its format, but a loader is known to misread it."""


class RandomSourceWarning(ShardinitWarning):
    """Random values do not come from the key alone, or the code's own seed is ignored."""


class ShardingWarning(ShardinitWarning):
    """The weights may depend on how the model is split, or be equal on several ranks."""


class UninitializedWarning(ShardinitWarning):
    """A tensor stays on meta, or nothing gives it values."""


class UnusedRuleWarning(ShardinitWarning):
    """A rule or an alias matches no tensor."""


class WholeTensorWarning(ShardinitWarning):
    """Each rank computes a large tensor whole. The values are right, but cost time and memory."""


class Note(NamedTuple):
    """A warning that is yet to be given."""

    kind: type[ShardinitWarning]
    text: str


def warn(kind: type[ShardinitWarning], text: str) -> None:
    """Warns at the user's call, however deep in this package we are."""
    level, _ = _callers.first_outside("shardinit", "contextlib")
    warnings.warn(text, kind, stacklevel=level)

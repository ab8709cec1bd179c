"""The kinds of warning that shardinit gives."""

import warnings

from shardinit import _callers


class ShardinitWarning(UserWarning):
    """The base of every warning of shardinit's. The weights are right in spite of it."""


class JaxVersionWarning(ShardinitWarning):
    """This release of JAX has changed something that shardinit needs."""


class KernelMismatchWarning(ShardinitWarning):
    """A GPU gave other values than the CPU. The weights were drawn again, and are right."""


class NoKernelsWarning(ShardinitWarning):
    """The CUDA kernels are missing from this build, or cannot run on this GPU."""


class NotAcceleratedWarning(ShardinitWarning):
    """A draw stays with JAX. Its values are right, but it costs JAX's time and memory."""


class QuantizationWarning(ShardinitWarning):
    """A quantized checkpoint follows its format, but a loader is known to misread it."""


class WholeTensorWarning(ShardinitWarning):
    """Each rank computes a large tensor whole. The values are right, but cost time and memory."""


def warn(kind: type[ShardinitWarning], text: str) -> None:
    """Warns at the user's call, however deep in this package we are."""
    level, _ = _callers.first_outside("shardinit", "contextlib")
    warnings.warn(text, kind, stacklevel=level)

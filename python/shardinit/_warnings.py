"""The kinds of warning that shardinit gives."""


class ShardinitWarning(UserWarning):
    """The base of shardinit's named kinds of warning."""


class NoKernelsWarning(ShardinitWarning):
    """This machine has a GPU driver, but the build found no toolkit for the CUDA kernels."""

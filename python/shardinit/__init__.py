"""Random weights written straight into each shard, the same on every mesh and in every framework.

`shardinit.jax` and `shardinit.torch` are imported on their own: this package imports neither
framework.
"""

from shardinit import _info
from shardinit._core import version as __version__
from shardinit._distributions import (
    Bits,
    Constant,
    Distribution,
    Normal,
    TruncatedNormal,
    Uniform,
    VarianceScaling,
)
from shardinit._fill import Algorithm, Fill, fill, fill_batch, generate
from shardinit._info import info
from shardinit._key import Key, key
from shardinit._model_plan import ModelPlan, TensorPlan
from shardinit._summary.arrays import summary
from shardinit._summary.report import Summary
from shardinit._summary.tensor import TensorSummary
from shardinit._warnings import (
    JaxVersionWarning,
    KernelMismatchWarning,
    NoKernelsWarning,
    NotAcceleratedWarning,
    QuantizationWarning,
    ShardinitWarning,
    WholeTensorWarning,
)

__all__ = [
    "Algorithm",
    "Bits",
    "Constant",
    "Distribution",
    "Fill",
    "JaxVersionWarning",
    "KernelMismatchWarning",
    "Key",
    "ModelPlan",
    "NoKernelsWarning",
    "Normal",
    "NotAcceleratedWarning",
    "QuantizationWarning",
    "ShardinitWarning",
    "Summary",
    "TensorPlan",
    "TensorSummary",
    "TruncatedNormal",
    "Uniform",
    "VarianceScaling",
    "WholeTensorWarning",
    "__version__",
    "fill",
    "fill_batch",
    "generate",
    "info",
    "key",
    "summary",
]

_info.warn_of_missing_kernels()

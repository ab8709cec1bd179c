"""JAX samplers and initializers that write each device's shard in place."""

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("shardinit.jax needs JAX: pip install 'shardinit[jax]'") from error

from shardinit.jax import initializers
from shardinit.jax._accelerate._accelerated import Accelerated, accelerate
from shardinit.jax._accelerate._report import Call, Report
from shardinit.jax._materialize import materialize, plan
from shardinit.jax._samplers import bits, normal, truncated_normal, uniform
from shardinit.jax._summary import summary

__all__ = [
    "Accelerated",
    "Call",
    "Report",
    "accelerate",
    "bits",
    "initializers",
    "materialize",
    "normal",
    "plan",
    "summary",
    "truncated_normal",
    "uniform",
]

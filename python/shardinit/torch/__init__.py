"""In-place initialization of PyTorch tensors, DTensors and whole meta-device models."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "shardinit.torch needs PyTorch: pip install 'shardinit[torch]'"
    ) from error

from shardinit.torch._checkpoint._save import save_checkpoint
from shardinit.torch._checkpoint._weights import initial_weights
from shardinit.torch._fill._init import (
    fill_,
    kaiming_normal_,
    kaiming_uniform_,
    normal_,
    trunc_normal_,
    uniform_,
    xavier_normal_,
    xavier_uniform_,
)
from shardinit.torch._model._deferred import deferred
from shardinit.torch._model._materialize import materialize, plan
from shardinit.torch._record._session import ignore_generators
from shardinit.torch._sharding._shards import mark_shard
from shardinit.torch._summary import summary

__all__ = [
    "deferred",
    "fill_",
    "ignore_generators",
    "initial_weights",
    "kaiming_normal_",
    "kaiming_uniform_",
    "mark_shard",
    "materialize",
    "normal_",
    "plan",
    "save_checkpoint",
    "summary",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
]

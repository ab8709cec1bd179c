"""`shardinit.summary`, for whole arrays in one process and for checkpoints."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shardinit._model_plan import ModelPlan
from shardinit._summary.combining import combine
from shardinit._summary.reading import Block, Held
from shardinit._summary.report import Summary


def summary(
    arrays: Mapping[str, Any] | str | os.PathLike[str], *, plan: ModelPlan | None = None
) -> Summary:
    """The statistics and the digest of a model that this process has whole.

    Args:
        arrays: Arrays of NumPy or JAX by name; or the path of a safetensors checkpoint, which is a
            folder, its index or one file.
        plan: If given, each spread is compared with the planned one.

    Raises:
        TypeError: A name is no string, or a value is not a plain array of numbers.
        ValueError: There is no array, or the checkpoint is incomplete or damaged.
        OSError: A file cannot be read.

    Examples:
        >>> import shardinit as si
        >>> weight = si.generate(0, si.Normal(std=0.02), (256, 256))
        >>> report = si.summary({"weight": weight})
        >>> round(report["weight"].std, 3)
        0.02
        >>> report == si.summary({"weight": weight.copy(order="F")})
        True
    """
    if isinstance(arrays, str | os.PathLike):
        from shardinit._summary.folder import tensors_at

        return combine(tensors_at(Path(arrays)), plan)
    if not isinstance(arrays, Mapping):
        raise TypeError(
            f"summary takes a dict of arrays or a checkpoint's path, not {type(arrays).__name__}: "
            "use shardinit.torch.summary for a module, and shardinit.jax.summary for a tree"
        )
    return combine(_holdings(arrays), plan)


def _holdings(arrays: Mapping[str, Any]) -> Iterator[Held]:
    for name, array in arrays.items():
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name must be a string, not {name!r}")
        is_array = isinstance(getattr(array, "dtype", None), np.dtype)
        if not is_array or not getattr(array, "is_fully_addressable", True):
            raise TypeError(
                f"{name!r} is a {type(array).__name__}, and no plain array whose values are all "
                "here: use shardinit.torch.summary for PyTorch's tensors, and "
                "shardinit.jax.summary for JAX's shards and trees"
            )
        yield Held(name, array.dtype.name, tuple(array.shape), [Block.whole(array)])

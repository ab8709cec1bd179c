"""The function mode's handlers for the calls that reach values where no dispatch mode sees it."""

from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch

from shardinit import _arrays
from shardinit.torch._compat import _aten, _frames, _modes
from shardinit.torch._fill import _init
from shardinit.torch._record import _places
from shardinit.torch._record._function_mode import FunctionMode, T, handles
from shardinit.torch._record._places import CPU, META
from shardinit.torch._sharding import _wrappers
from shardinit.torch._tape import _operators


@handles(*_aten.SOBOL_FUNCTIONS)
def _on_exported(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    with _modes.without_modes():
        real_args = _operators.replace(args, torch.Tensor, self.storages.export)
        result = func(*real_args, **kwargs)
        if result is real_args[0]:
            return args[0]
        return _operators.replace(result, torch.Tensor, lambda t: self.storages.constant(t.clone()))


@handles(torch.tensor_split, T.tensor_split)
def _split_at(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """PyTorch reads the positions where no mode sees it."""
    rest, kwargs = _operators.replace(
        (args[1:], kwargs), torch.Tensor, lambda tensor: self.values(tensor).tolist()
    )
    return func(args[0], *rest, **kwargs)


@handles(
    torch.sparse_coo_tensor, torch.sparse_csr_tensor, torch.sparse_csc_tensor,
    torch.sparse_bsr_tensor, torch.sparse_bsc_tensor, torch.sparse_compressed_tensor,
)  # fmt: skip
def _on_values(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """A sparse tensor is real, since its parts are tensors whose storages we never meet."""
    place = _places.of_result(
        (tensor, self.place_of(tensor)) for tensor in _operators.tensors_in(args)
    )
    device = kwargs.get("device") or place.device or _modes.default_device() or CPU
    args, kwargs = _operators.replace((args, kwargs), torch.Tensor, self.values)
    with _modes.without_modes():
        return func(*args, **kwargs).to(CPU if device == META else device)


@handles(
    T.matmul, T.__matmul__, T.mm, T.bmm, T.addmm, torch.matmul, torch.mm, torch.bmm, torch.addmm,
    torch.nn.functional.linear, in_plain_code=True,
)  # fmt: skip
def _product(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """Autocast passes meta tensors by, so its casts are made here. Other steps are refused."""
    device = self.device_of(_operators.tensors_in([*args, *kwargs.values()])[0]).type
    if (
        self.operators.is_autocasting
        and torch.is_autocast_enabled(device)
        and kwargs.get("out") is None
    ):

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            is_cast = tensor.is_floating_point() and tensor.dtype != torch.float64
            return tensor.to(torch.get_autocast_dtype(device)) if is_cast else tensor

        args, kwargs = _operators.replace((args, kwargs), torch.Tensor, cast)
    self.operators.is_autocasting = False
    return func(*args, **kwargs)


@handles(
    T.tolist, T.item, T.__bool__, T.__int__, T.__float__, T.__complex__, T.__index__,
    T.__repr__, T.__format__, T.__reduce_ex__,
)  # fmt: skip
def _look(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    values = self.values(args[0])
    if _wrappers.has_inner_tensors(values):
        return func(*args, **kwargs)
    with _modes.without_modes():
        return func(values, *args[1:], **kwargs)


@handles(T.numpy, T.__array__, T.__dlpack__, T.__dlpack_device__, _arrays.export_own_memory)
def _export(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    with _modes.without_modes():
        return func(self.storages.export(args[0]), *args[1:], **kwargs)


@handles(T.untyped_storage)
def _storage(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """Most callers only compare storages, but one that is being saved needs its bytes."""
    return _export(self, func, args, kwargs) if _frames.is_saving_a_tensor() else func(*args)


@handles(T.apply_, T.map_, T.map2_)
def _run_python(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    _export(self, func, (args[0], *_operators.replace(args[1:], torch.Tensor, self.values)), kwargs)
    return args[0]


@handles(_init.fill_now, in_plain_code=True)
def _fill(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> None:
    self.operators.fill(*args)


@handles(T.__getitem__, T.__setitem__, in_plain_code=True)
def _subscript(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    """A list of indices would go to meta with the tensor, and lose its values."""

    def as_tensor(entry: Any) -> Any:
        if not isinstance(entry, list | range | tuple | np.ndarray):
            return entry
        indices = torch.tensor(_operators.replace(entry, torch.Tensor, self.values), device=CPU)
        return indices if indices.dtype in (torch.bool, torch.uint8) else indices.long()

    index = args[1]
    # PyTorch reads a short list that has such entries as a tuple.
    spans_dimensions = (slice, list, tuple, torch.Tensor, EllipsisType, NoneType)
    if isinstance(index, list) and len(index) < 32:
        index = (
            tuple(index) if any(isinstance(entry, spans_dimensions) for entry in index) else index
        )
    index = tuple(map(as_tensor, index)) if isinstance(index, tuple) else as_tensor(index)
    return func(args[0], index, *args[2:])

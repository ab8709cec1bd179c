"""A stand-in accelerator, "remote", with two devices. Only PyTorch's operators reach its memory.

Importing this makes it the accelerator of the whole process, so its tests have one of their own.
"""

import collections

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

aten = torch.ops.aten

calls = collections.Counter()
"""The operators that have run on it, by name. Views do not count."""
uploads = []
"""The bytes of each copy from the host."""


class Backend(_DummyBackendModule):
    index = 0

    def device_count(self):
        return 2

    def current_device(self):
        return self.index

    def set_device(self, index):
        self.index = index


backend = Backend()
_setup_privateuseone_for_python_backend("remote", backend)


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held, device):
        index = backend.index if device.index is None else device.index
        layout = held.shape, held.stride(), held.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, *layout, dtype=held.dtype, device=f"remote:{index}"
        )
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"Remote({self.held}, {self.device})"

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        devices = {each.device for each in tensors if each.dim() or not each.is_cpu}
        if op is aten.copy_.default:
            if args[1].is_cpu:
                uploads.append(args[0].nbytes)
        elif len(devices) > 1 and op is not aten._has_compatible_shallow_copy_type.default:
            raise RuntimeError(f"{op} expects all tensors on one device, not {devices}")
        if not op.is_view:
            calls[op.overloadpacket.__name__] += 1

        device = kwargs.get("device") or next(t.device for t in tensors if isinstance(t, Remote))
        held_args, held_kwargs = tree_map_only(Remote, lambda each: each.held, (args, kwargs))
        if device.type == "remote" and "device" in kwargs:
            held_kwargs["device"] = torch.device("cpu")
        with torch._C.DisableTorchFunction():
            result = op(*held_args, **held_kwargs)
        if op._schema.is_mutable and torch.Tag.inplace_view not in op.tags:
            return None if result is None else kwargs.get("out", args[0])
        if device.type != "remote":
            return result
        wrapped = tree_map_only(torch.Tensor, lambda each: Remote(each, device), result)
        return return_and_correct_aliasing(op, args, kwargs, wrapped)


def _empty(size, *, dtype=None, device, memory_format=None, **_):
    return Remote(torch.empty(size, dtype=dtype, device="cpu", memory_format=memory_format), device)


def _empty_strided(size, stride, *, dtype=None, device, **_):
    return Remote(torch.empty_strided(size, stride, dtype=dtype, device="cpu"), device)


_library = torch.library.Library("aten", "IMPL")
_library.impl("empty.memory_format", _empty, "PrivateUse1")
_library.impl("empty_strided", _empty_strided, "PrivateUse1")

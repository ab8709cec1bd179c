"""Finds an array's memory and, on a GPU, the stream to write it on."""

import sys
from typing import Any

import numpy as np

_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's kDLCUDA and kDLCUDAManaged
_LEGACY_DEFAULT_STREAM = 1  # the same number in DLPack and in the CUDA runtime


def export(out: Any) -> tuple[object, int]:
    """A NumPy array or a DLPack capsule on the memory of `out`, and a CUDA stream."""
    if isinstance(out, np.ndarray):
        return out, 0
    # Neither framework is imported here: an array of theirs shows that it has been.
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if torch is not None and isinstance(out, torch.Tensor):
        return _export_tensor(out)
    if jax is not None and isinstance(out, jax.Array):
        raise ValueError("out is a JAX array, which is read-only: use shardinit.jax for a new one")
    if hasattr(out, "__dlpack__"):
        return _export_dlpack(out)
    try:
        return np.asarray(memoryview(out)), 0
    except TypeError:
        raise TypeError(
            f"out must be a writable array (buffer protocol or DLPack), not {type(out).__name__}"
        ) from None


def _export_tensor(tensor: Any) -> tuple[object, int]:
    torch = sys.modules["torch"]
    if torch.overrides.has_torch_function_unary(tensor):
        # While an initializer is recorded, the recording decides which memory is written.
        exported: tuple[object, int] = torch.overrides.handle_torch_function(
            export_own_memory, (tensor,), tensor
        )
        return exported
    return export_own_memory(tensor)


def export_own_memory(tensor: Any) -> tuple[object, int]:
    torch = sys.modules["torch"]
    if tensor.is_meta:
        raise ValueError(
            "the tensor is on the meta device and has no storage: call "
            "shardinit.torch.materialize(model, key) first, or fill it in that call's init_fn"
        )
    if not ((is_cpu := tensor.is_cpu) or (tensor.is_cuda and torch.version.hip is None)):
        raise ValueError(
            f"shardinit.fill writes CPU and NVIDIA memory, and this tensor is on {tensor.device}: "
            "use shardinit.torch.fill_, which reaches any device"
        )
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(
            f"a {type(tensor).__name__} has no memory of its own to fill; "
            "shardinit.torch.fill_ takes tensors, parameters and DTensors"
        )
    check_dense(tensor)
    stream = 0 if is_cpu else torch.cuda.current_stream(tensor.device).cuda_stream
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    # Autograd must learn of a write that it cannot see.
    torch.autograd.graph.increment_version(tensor)
    return capsule, stream


def check_dense(tensor: Any) -> None:
    """That a PyTorch tensor has plain memory for each of its elements."""
    if tensor.layout != sys.modules["torch"].strided or tensor.is_neg():
        raise TypeError("the tensor is sparse or lazily negated: fill a plain dense tensor")
    if (span := tensor.numel()) and not tensor.is_contiguous():
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((extent - 1) * stride for extent, stride in steps)
    end = (tensor.storage_offset() + span) * tensor.itemsize
    if span and end > tensor.untyped_storage().nbytes():
        raise ValueError("the tensor's storage has shrunk or been freed, as FSDP does between uses")


def _export_dlpack(out: Any) -> tuple[object, int]:
    stream = 0
    request: dict[str, Any] = {}
    if out.__dlpack_device__()[0] in _CUDA_DEVICE_TYPES:
        # Writing on the producer's own stream orders us after its earlier work and before its
        # later work. DLPack alone does only the first.
        interface = getattr(out, "__cuda_array_interface__", {})
        if interface.get("data", (0, False))[1]:
            raise ValueError("out is read-only: pass a writable array")
        stream = request["stream"] = interface.get("stream") or _LEGACY_DEFAULT_STREAM
    try:
        return out.__dlpack__(**request, max_version=(1, 0), copy=False), stream
    except TypeError:  # a producer older than DLPack 1.0
        return out.__dlpack__(**request), stream

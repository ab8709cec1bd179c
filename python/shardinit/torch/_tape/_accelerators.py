"""What replay leaves to a device other than the CPU, and how values get there from the host."""

import torch

from shardinit.torch._fill import _pieces

CPU = torch.device("cpu")

# A piece stays in a CPU's cache, and keeps a GPU busy for longer than its launch takes.
_HOST_PIECE, _DEVICE_PIECE = 2**19, 2**24
_HOST_SCRATCH_BYTES, _DEVICE_SCRATCH_BYTES = 2**25, 2**29

_UP_TO_FLOAT32 = frozenset({torch.float16, torch.bfloat16, torch.float32})
FLOATS = _UP_TO_FLOAT32 | {torch.float64}
INTEGERS = frozenset({torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})


def casts_like_the_cpu(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether one of NVIDIA's GPUs gives this cast the CPU's bits.

    Casts to float8 use CUDA's own in some releases of PyTorch, float64 may reach 16 bits in one
    rounding or two, and a float out of an integer's range is undefined.
    """
    if source in INTEGERS:
        return target in INTEGERS or target in FLOATS
    if source is torch.float64:
        return target in (torch.float32, torch.float64)
    return source in _UP_TO_FLOAT32 and target in FLOATS


def piece_size(device: torch.device, scratch_bytes_an_element: int) -> int:
    if device.type == "cpu":
        return min(_HOST_PIECE, _HOST_SCRATCH_BYTES // scratch_bytes_an_element)
    return min(_DEVICE_PIECE, _DEVICE_SCRATCH_BYTES // scratch_bytes_an_element)


def fill(out: torch.Tensor, value: torch.Tensor) -> None:
    """From one element of the same dtype. A copy from the host would be expanded there."""
    number = value.item()
    if number == number:
        out.fill_(number)
    else:  # A Python number loses a NaN's bits.
        on_device = torch.empty((), dtype=value.dtype, device=out.device)
        _pieces.upload(on_device, value.reshape(()))
        out.copy_(on_device)

"""The check through PyTorch."""

import functools
import warnings
from typing import Any

import torch
from torch import nn

import shardinit.torch as st
from shardinit import ShardinitWarning
from shardinit._check import golden
from shardinit._check.library import (
    CPU,
    ZEROING,
    Check,
    Contenders,
    InPlaceLibrary,
    compare_digests,
    gpu,
)

MODEL_DIGESTS = {torch.float32: "7d8f4d5c338e00e8", torch.bfloat16: "e31ae9118ae41f75"}


class Model(nn.Module):
    """It has each kind of draw, a tie, a write to a slice, and arithmetic after a draw."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(100, 48, padding_idx=0)
        self.norm = nn.LayerNorm(48)
        self.up, self.down = nn.Linear(48, 96), nn.Linear(96, 48)
        self.head = nn.Linear(48, 100, bias=False)
        self.head.weight = self.embed.weight
        self.positions = nn.Parameter(torch.randn(16, 48) * 0.02)
        nn.init.trunc_normal_(self.down.weight, std=0.02, a=-0.04, b=0.04)


class Checker(InPlaceLibrary):
    version = str(torch.__version__)

    def devices(self) -> dict[str, str]:
        has_cuda = torch.version.cuda and torch.cuda.is_available()  # ROCm calls itself CUDA too.
        count = torch.cuda.device_count() if has_cuda else 0
        return {CPU: ""} | {gpu(i): torch.cuda.get_device_name(i) for i in range(count)}

    def zeros(self, device: str, shape: tuple[int, ...], dtype: str) -> Any:
        # PyTorch cannot zero every dtype on every device, but it can zero bytes.
        kind = getattr(torch, dtype)
        in_bytes = (*shape[:-1], shape[-1] * kind.itemsize)
        return torch.zeros(in_bytes, dtype=torch.uint8, device=device).view(kind)

    def bytes_of(self, array: Any) -> bytes:
        return bytes(array.detach().contiguous().view(torch.uint8).cpu().numpy())

    def checks(self, device: str) -> dict[str, Check]:
        model_check = functools.partial(self._check_model, device)
        return super().checks(device) | {"recorded model": model_check}

    def _check_model(self, device: str) -> str:
        cases = []
        for dtype, frozen in MODEL_DIGESTS.items():
            # With a warning, `materialize` would take the CPU's values for a kernel that fails.
            with warnings.catch_warnings(action="error", category=ShardinitWarning):
                model = st.materialize(st.deferred(Model).to(dtype), golden.ROOT_KEY, device=device)
            data = b"".join(map(self.bytes_of, model.parameters()))
            cases.append((f"the model in {dtype}", data, frozen))
        return compare_digests(cases)

    def contenders(self, device: str, elements: int) -> Contenders:
        tensor = self.zeros(device, (elements,), "float32")
        return {
            ZEROING: tensor.zero_,
            **self.our_contenders(tensor),
            ("torch.nn.init", "uniform"): lambda: nn.init.uniform_(tensor),
            ("torch.nn.init", "normal"): lambda: nn.init.normal_(tensor),
            ("torch.nn.init", "truncated"): lambda: nn.init.trunc_normal_(tensor),
        }

    def wait(self, device: str, result: object) -> None:
        if device != CPU:
            torch.cuda.synchronize(device)

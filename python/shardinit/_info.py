"""What this build and this machine offer."""

import ast
import contextlib
import ctypes
import os
import subprocess
import sys
import warnings
from typing import TypedDict

from shardinit import _core
from shardinit._warnings import NoKernelsWarning

# Loads the extension alone, which takes a fraction of the time that NumPy does.
_ASK_FOR_GPUS = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("_core", sys.argv[1])
core = importlib.util.module_from_spec(spec)
spec.loader.exec_module(core)
print(ascii((core.cuda_device_count(), core.why_no_cuda_devices())))
"""


class Info(TypedDict):
    version: str
    instruction_set: str
    threads: int
    cuda: bool
    cuda_devices: int
    cuda_problem: str | None


def has_gpu_driver() -> bool:
    """Loading the driver does not initialize it, so a fork may follow."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def warn_of_missing_kernels() -> None:
    """pip hides the build's own warning, and a login node may have built for the GPU nodes."""
    if _core.cuda_fallback_reason and has_gpu_driver():
        warnings.warn(
            f"This machine has an NVIDIA driver, but {_core.cuda_build_advice}. They were left out "
            f"because {_core.cuda_fallback_reason}. If CPUs are all that you need, build with "
            "SHARDINIT_CUDA=OFF, which does not warn.",
            NoKernelsWarning,
            stacklevel=2,
        )


def _find_gpus() -> tuple[int, str]:
    """Counting GPUs initializes CUDA, and then no forked child can use it. So another process
    counts them, unless this is a frozen or embedding program, which cannot start one."""
    if not _core.cuda_is_built():
        no_gpu = "" if has_gpu_driver() else "there is no GPU, and "
        return 0, no_gpu + _core.cuda_build_advice
    if os.path.basename(sys.executable or "").startswith("python"):
        command = [sys.executable, "-P", "-S", "-c", _ASK_FOR_GPUS, _core.__file__]
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            output = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True)
            count, problem = ast.literal_eval(output.splitlines()[-1])
            return count, problem
    return _core.cuda_device_count(), _core.why_no_cuda_devices()


def info() -> Info:
    """Describes this build and this machine. It leaves CUDA uninitialized, so a fork may follow.

    `SHARDINIT_ISA=scalar|neon|avx2|avx512`, set before the first fill, caps the instruction set.

    Returns:
        A dict of the `version`, the `instruction_set` in use, the default number of `threads`,
        whether the build has the `cuda` kernels, how many `cuda_devices` they can use, and the
        `cuda_problem`: why they can use none, or None.
    """
    devices, problem = _find_gpus()
    return {
        "version": _core.version,
        "instruction_set": _core.instruction_set(),
        "threads": _core.default_threads(),
        "cuda": _core.cuda_is_built(),
        "cuda_devices": devices,
        "cuda_problem": problem or None,
    }

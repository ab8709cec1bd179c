"""Registers the extension's handlers with XLA, and decides where a program uses them."""

from collections.abc import Callable
from typing import Any

import jax
import jaxlib
from jax.extend.core import Primitive
from jax.interpreters import mlir

from shardinit import _core
from shardinit._warnings import NoKernelsWarning, warn
from shardinit.jax._primitive import _hooks
from shardinit.jax._primitive._hooks import Context, Value


def register_lowering(
    primitive: Primitive, rule: Callable[..., Any], portable: Callable[..., Any], cacheable: bool
) -> None:
    """Lowers with `rule` where there are kernels, and elsewhere as the JAX function `portable`."""

    by_jax = mlir.lower_fun(portable, multiple_results=primitive.multiple_results)

    def for_cuda(ctx: Context, *args: Value, **params: Any) -> Any:
        problem = _cuda_problem(runs_here=not _hooks.is_exporting(ctx))
        if not problem:
            return rule(ctx, *args, **params)
        fillings = [each for each in params.get("fillings", ()) if not each.only_on_cpu]
        algorithms = {piece.spec.algorithm for filling in fillings for piece in filling.keyed}
        if "philox" in algorithms:  # JAX's operations would not give its bits.
            raise RuntimeError(f"{problem}; or use algorithm 'threefry'")
        if algorithms:
            warn(NoKernelsWarning, f"JAX itself makes these draws on the GPU, because {problem}")
        return by_jax(ctx, *args, **params)

    for platform, lowering in {None: by_jax, "cpu": rule, "cuda": for_cuda}.items():
        mlir.register_lowering(primitive, lowering, platform=platform, cacheable=cacheable)


def _cuda_problem(runs_here: bool) -> str:
    """Why a program cannot use the CUDA kernels, with the cure; or nothing.

    The first call loads and checks them on each GPU, before any program that uses them runs. JAX
    may run one lowering on any of its GPUs, so all of them must pass.
    """
    if not _core.cuda_is_built():
        return _core.cuda_build_advice
    problems = map(_core.problem_of_gpu, _local_gpus() if runs_here else ())
    return next(filter(None, problems), "")


def _local_gpus() -> list[int]:
    """CUDA's numbers for the GPUs that JAX uses in this process."""
    try:
        return [device.local_hardware_id for device in jax.local_devices(backend="cuda")]
    except RuntimeError:  # There are none, so the program is being compiled for another machine.
        return []


def check_jaxlib(installed: str, built_on: str) -> None:
    """An older jaxlib refuses, or crashes on, handlers that were built on newer headers."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:3] if part.isdigit()]

    if numbers(installed) < numbers(built_on):
        raise ImportError(
            f"this build of shardinit needs jaxlib {built_on} or later, but {installed} is "
            f"installed: pip install 'jax>={built_on}'"
        )


def _check_ffi_version(handler: object) -> None:
    """XLA keeps each version of its FFI for a year. JAX would find that ours has gone only as it
    starts a back end, and that back end would then fail for every program."""
    if refusal := _hooks.refusal_of_handler(handler):
        raise ImportError(
            f"jaxlib {jaxlib.__version__} no longer takes the FFI of jaxlib "
            f"{_core.jaxlib_version}, which this shardinit was built on: install a newer shardinit "
            "or an older JAX, or build it here with pip's --no-build-isolation. XLA says: "
            + refusal
        )


def _register_handlers() -> None:
    check_jaxlib(jaxlib.__version__, _core.jaxlib_version)
    platforms = {"cpu": _core.cpu_handlers()}
    _check_ffi_version(platforms["cpu"]["fold_in"])
    if _core.cuda_is_built():
        platforms["CUDA"] = _core.cuda_handlers()
    for platform, handlers in platforms.items():
        for name, stages in handlers.items():
            jax.ffi.register_ffi_target(f"shardinit_{name}", stages, platform=platform)


_register_handlers()

"""Registers the extension's handlers with XLA, and emits calls to them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jaxlib
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from shardinit import _core
from shardinit._warnings import NoKernelsWarning, warn

FILL = "shardinit_fill"
FILL_MANY = "shardinit_fill_many"  # It has no handler: the partitioner always replaces it.
FILL_SHARD = "shardinit_fill_shard"
FOLD_IN = "shardinit_fold_in"

# FILL_SHARD writes into its third operand.
IN_PLACE = (
    "[#stablehlo.output_operand_alias<output_tuple_indices = [], operand_index = 2, "
    "operand_tuple_indices = []>]"
)

with ir.Context():  # The partitioner, which needs these, runs without one.
    ELEMENT_TYPES = {
        name: str(mlir.dtype_to_ir_type(jax.numpy.dtype(name)))
        for name in (*_core.float_dtypes, "uint32")
    }
    """MLIR's text for each dtype that the handlers write."""


def check_jaxlib(installed: str, built_on: str) -> None:
    """An older jaxlib refuses, or crashes on, handlers that were built on newer headers."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:3] if part.isdigit()]

    if numbers(installed) < numbers(built_on):
        raise ImportError(
            f"this build of shardinit needs jaxlib {built_on} or later, but {installed} is "
            f"installed: pip install 'jax>={built_on}'"
        )


def register_lowering(
    primitive: Primitive, rule: Callable[..., Any], portable: Callable[..., Any], cacheable: bool
) -> None:
    """Lowers with `rule` where there are kernels, and elsewhere as the JAX function `portable`."""

    by_jax = mlir.lower_fun(portable, multiple_results=primitive.multiple_results)

    def without_cuda_kernels(ctx: Any, *args: Any, **params: Any) -> Any:
        fillings = params.get("fillings", ())
        algorithms = {piece.spec.algorithm for each in fillings for piece in each.keyed}
        if "philox" in algorithms:  # JAX's operations would not give its bits.
            raise RuntimeError(f"{_core.cuda_build_advice}, or use algorithm 'threefry'")
        if algorithms:
            warn(
                NoKernelsWarning,
                f"JAX itself makes these draws on the GPU, because {_core.cuda_build_advice}",
            )
        return by_jax(ctx, *args, **params)

    rules = {
        None: by_jax,
        "cpu": rule,
        "cuda": rule if _core.cuda_is_built() else without_cuda_kernels,
    }
    for platform, each in rules.items():
        mlir.register_lowering(primitive, each, platform=platform, cacheable=cacheable)


def row_major(rank: int) -> str:
    """XLA's text for the layout that the handlers expect."""
    return f"dense<{list(reversed(range(rank))) or ''}> : tensor<{rank}xindex>"


def tensor_type(shape: Sequence[int], dtype: Any) -> Any:
    return ir.RankedTensorType.get(list(shape), mlir.dtype_to_ir_type(jax.numpy.dtype(dtype)))


def _dictionary(attributes: dict[str, Any]) -> Any:
    return ir.DictAttr.get({name: mlir.ir_attribute(each) for name, each in attributes.items()})


def attributes_text(attributes: dict[str, Any]) -> str:
    """The entries of a call's `backend_config`."""
    return str(_dictionary(attributes))[1:-1]


def call(
    call_name: str,
    results: Sequence[Any],
    operands: Sequence[Any],
    attributes: dict[str, Any] | str,
) -> Any:
    """A custom call: of the typed FFI, or with a text for the partitioner. Unlike `jax.ffi`, this
    takes key arrays and gives back the op."""

    def layouts(types: Sequence[Any]) -> Any:
        return ir.Attribute.parse(f"[{', '.join(row_major(each.rank) for each in types)}]")

    if isinstance(attributes, str):
        text = ir.StringAttr.get(attributes)
        return stablehlo.CustomCallOp(results, operands, call_name, backend_config=text)
    return stablehlo.CustomCallOp(
        results,
        operands,
        call_name,
        api_version=mlir.i32_attr(4),
        backend_config=_dictionary(attributes),
        operand_layouts=layouts([operand.type for operand in operands]),
        result_layouts=layouts(results),
    )


def _register_handlers() -> None:
    check_jaxlib(jaxlib.__version__, _core.jaxlib_version)
    platforms = {"cpu": _core.cpu_handlers()}
    if _core.cuda_is_built():
        platforms["CUDA"] = _core.cuda_handlers()
    for platform, handlers in platforms.items():
        for name, handler in handlers.items():
            jax.ffi.register_ffi_target(f"shardinit_{name}", handler, platform=platform)


_register_handlers()

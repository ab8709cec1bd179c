"""Registers the extension's handlers with XLA, and emits calls to them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jaxlib
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from numpy.typing import ArrayLike, DTypeLike

from shardinit import _core
from shardinit._warnings import NoKernelsWarning, warn
from shardinit.jax._primitive._hooks import Context, Value

FILL = "shardinit_fill"
FILL_SHARD = "shardinit_fill_shard"
FOLD_IN = "shardinit_fold_in"

# These have no handler: the partitioner always replaces them.
FILL_MANY = "shardinit_fill_many"
WAIT = "shardinit_wait"

Attributes = dict[str, object]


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

    def without_cuda_kernels(ctx: Context, *args: Value, **params: Any) -> Any:
        fillings = [each for each in params.get("fillings", ()) if not each.only_on_cpu]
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


def tensor_type(shape: Sequence[int], dtype: DTypeLike) -> ir.RankedTensorType:
    return ir.RankedTensorType.get(list(shape), mlir.dtype_to_ir_type(jax.numpy.dtype(dtype)))


def shape_of(value: Value) -> list[int]:
    return list(ir.RankedTensorType(value.type).shape)


def constant(array: ArrayLike) -> Value:
    value: Value = mlir.ir_constant(array)
    return value


def _dictionary(attributes: Mapping[str, object]) -> ir.DictAttr:
    return ir.DictAttr.get({name: mlir.ir_attribute(each) for name, each in attributes.items()})


def attributes_text(attributes: Attributes) -> str:
    """A call's `backend_config`, as the partitioner is handed it."""
    return str(_dictionary(attributes))


def parse_attributes(text: str) -> Attributes:
    dictionary = ir.DictAttr(ir.Attribute.parse(text))
    entries = (dictionary[i] for i in range(len(dictionary)))
    return {entry.name: entry.attr for entry in entries}


def _row_major(types: Sequence[ir.Type]) -> ir.Attribute:
    """The layouts that the handlers expect."""
    ranks = [ir.RankedTensorType(each).rank for each in types]
    layouts = [f"dense<{list(reversed(range(n))) or ''}> : tensor<{n}xindex>" for n in ranks]
    return ir.Attribute.parse(f"[{', '.join(layouts)}]")


def call(
    call_name: str,
    results: Sequence[ir.Type],
    operands: Sequence[Value],
    attributes: Attributes | str,
    *,
    any_layout: bool = False,
    extras: Mapping[str, str] | None = None,
) -> list[Value]:
    """A custom call: of the typed FFI, or with a text for the partitioner.

    Unlike `jax.ffi`, this takes key arrays. `extras` are attributes of the operation itself, in
    MLIR's syntax.
    """
    operation = stablehlo.CustomCallOp(results, operands, call_name)
    if isinstance(attributes, str):
        operation.attributes["backend_config"] = ir.StringAttr.get(attributes)
    else:
        operation.attributes["api_version"] = mlir.i32_attr(4)
        operation.attributes["backend_config"] = _dictionary(attributes)
        if not any_layout:
            operation.attributes["operand_layouts"] = _row_major([each.type for each in operands])
            operation.attributes["result_layouts"] = _row_major(results)
    for name, text in (extras or {}).items():
        operation.attributes[name] = ir.Attribute.parse(text)
    return list(operation.results)


def fill_shard(
    results: Sequence[ir.Type],
    keys: Value,
    origin: Value,
    written: Sequence[Value],
    attributes: Attributes,
) -> list[Value]:
    """Writes into the one buffer in `written`, or else into new ones."""
    alias = "output_tuple_indices = [], operand_index = 2, operand_tuple_indices = []"
    in_place = {"output_operand_aliases": f"[#stablehlo.output_operand_alias<{alias}>]"}
    operands = [keys, origin, *written]
    return call(FILL_SHARD, results, operands, attributes, extras=in_place if written else None)


def _register_handlers() -> None:
    check_jaxlib(jaxlib.__version__, _core.jaxlib_version)
    platforms = {"cpu": _core.cpu_handlers()}
    if _core.cuda_is_built():
        platforms["CUDA"] = _core.cuda_handlers()
    for platform, handlers in platforms.items():
        for name, handler in handlers.items():
            jax.ffi.register_ffi_target(f"shardinit_{name}", handler, platform=platform)


_register_handlers()

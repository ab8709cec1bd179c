"""Emits calls to the extension's handlers."""

from collections.abc import Mapping, Sequence

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir
from numpy.typing import ArrayLike, DTypeLike

from shardinit.jax._primitive._hooks import Value

FILL = "shardinit_fill"
FILL_SHARD = "shardinit_fill_shard"
FOLD_IN = "shardinit_fold_in"

# These have no handler: the partitioner always replaces them.
FILL_MANY = "shardinit_fill_many"
WAIT = "shardinit_wait"

Attributes = dict[str, object]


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

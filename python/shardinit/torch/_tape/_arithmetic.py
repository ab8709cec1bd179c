"""An exact step on parts of its operands, with the bits that the whole has on the CPU."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardinit.torch._compat._aten import aten
from shardinit.torch._tape import _accelerators, _operators
from shardinit.torch._tape._steps import Call, View

# CUDA's kernels for these are IEEE's operations, once each number is a tensor on the device. Those
# for `minimum` and `maximum` may choose the other zero.
_PORTABLE = frozenset({
    "add", "sub", "rsub", "mul", "div", "neg", "abs", "sign", "round", "floor", "ceil", "trunc",
    "where", "masked_fill", "eq", "ne", "lt", "le", "gt", "ge",
    "logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "bitwise_not",
})  # fmt: skip
CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max"})
_HAVE_A_FORM_IN_PLACE = CLAMPS | {"add", "sub", "mul", "div", "neg", "round", "floor", "ceil"}


class Unary(NamedTuple):
    """A step whose operands are constants, but for one that has the result's dtype."""

    step: Call
    operand: View
    constants: dict[View, torch.Tensor]  # each of one element, on the CPU

    def compute(self, values: torch.Tensor) -> torch.Tensor:
        """It may overwrite the values."""
        return compute(self.step, self.constants | {self.operand: values}, self.operand)


Tail = tuple[Unary | torch.dtype, ...]
"""The steps and casts that some values have still to go through, in order."""


def varying_operand(step: Call) -> View | None:
    """The one operand that is no constant, if the step is `Unary`."""
    result = step.writes[0]
    operands = {*step.reads, result} if step.updates else set(step.reads)
    if any(view.layout.shape and view.dtype != result.dtype for view in operands):
        return None
    varying = [view for view in operands if view.layout.without_repeats().count > 1]
    return varying[0] if len(varying) == 1 else None


def as_the_cpu_takes(
    constant: Any, name: str, parameter: str, dtype: torch.dtype
) -> int | float | bool:
    """A number or a tensor of one element, as an argument of an operator that computes in `dtype`.

    PyTorch rounds it to that dtype. Only a 16-bit tensor's factor or divisor stays in float32.
    """
    if not isinstance(constant, torch.Tensor):
        kind = torch.float64 if isinstance(constant, float) else torch.int64
        kind = torch.uint64 if kind is torch.int64 and constant >= 2**63 else kind
        constant = torch.tensor(constant, dtype=kind, device=_accelerators.CPU)
    number: int | float | bool = constant.to(_dtype_of_constant(name, parameter, dtype)).item()
    return number


def _dtype_of_constant(name: str, parameter: str, dtype: torch.dtype) -> torch.dtype:
    if parameter in ("condition", "mask"):
        return torch.bool
    is_factor = name in ("mul", "div") and parameter == "other"
    return torch.float32 if is_factor and dtype in (torch.float16, torch.bfloat16) else dtype


def can_run(stage: Call | Unary | torch.dtype, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the CPU or NVIDIA GPU gives the CPU's bits. A cast starts from `dtype`."""
    if device.type == "cpu":
        return True
    if isinstance(stage, torch.dtype):
        return _accelerators.casts_like_the_cpu(dtype, stage)
    return _is_portable(stage.step if isinstance(stage, Unary) else stage)


def _dtypes_of(step: Call) -> set[torch.dtype]:
    views = (*step.writes, *step.reads)
    return {view.dtype for view in views if view.layout.shape} - {torch.bool} or {torch.bool}


def _is_portable(step: Call) -> bool:
    name, operands = _operators.operands_of(step)
    constants = [e for e in operands.values() if not isinstance(e, View) or not e.layout.shape]
    if name in CLAMPS:
        bounds = [bound for key, bound in operands.items() if key != "self"]
        if any(isinstance(bound, View) or math.isnan(bound) for bound in bounds):
            return False
    elif name not in _PORTABLE:
        return False
    dtypes = _dtypes_of(step)
    if len(dtypes) > 1:
        return not constants and dtypes <= _accelerators.FLOATS - {torch.float64}
    if dtypes <= _accelerators.FLOATS:
        return True
    # A constant may be too large for a narrower integer, and a float changes the dtype.
    is_whole = all(
        value.dtype in _accelerators.INTEGERS if isinstance(value, View) else isinstance(value, int)
        for value in constants
    )
    return dtypes <= _accelerators.INTEGERS and (
        not constants or (is_whole and torch.int64 in dtypes)
    )


def compute(
    step: Call, tensors: Mapping[View, torch.Tensor], spare: View | None = None
) -> torch.Tensor:
    """Operands of one element may be on the CPU while the others are on a device that `can_run`
    the step. A step in place may or may not write its operand. Any step may write the `spare` one,
    which has the result's shape: that keeps a piece in the processor's cache."""
    if not all(tensor.is_cpu for tensor in tensors.values()):
        return _on_device(step, tensors)
    invocation = step.invocation
    if spare is not None and spare == invocation.args[0] and spare.dtype == step.writes[0].dtype:
        invocation = invocation._replace(operator=_in_place(invocation.operator))
    result: torch.Tensor = _operators.invoke(invocation, tensors.__getitem__)
    return result


@functools.cache
def _in_place(operator: Any) -> Any:
    """Its form that writes the first operand, or else itself."""
    name = _operators.describe(operator).name
    if operator.namespace != "aten" or name not in _HAVE_A_FORM_IN_PLACE:
        return operator
    packet, overload = getattr(aten, f"{name}_"), operator.__name__.partition(".")[2]
    return getattr(packet, overload) if overload in packet.overloads() else operator


def _on_device(step: Call, tensors: Mapping[View, torch.Tensor]) -> torch.Tensor:
    """Given a number, CUDA would divide through its reciprocal, and would not first round it to a
    narrow dtype. So each constant is rounded here, and is filled into a tensor there."""
    name, operands = _operators.operands_of(step)
    device = next(tensor.device for tensor in tensors.values() if not tensor.is_cpu)
    dtypes = _dtypes_of(step)
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    given: dict[str, Any] = {}
    for parameter, operand in operands.items():
        value = tensors[operand] if isinstance(operand, View) else operand
        if not isinstance(value, torch.Tensor) or value.is_cpu:
            value = number = as_the_cpu_takes(value, name, parameter, dtype)
            if parameter != "value":  # `masked_fill` would wait to read a tensor's number.
                kind = _dtype_of_constant(name, parameter, dtype)
                value = torch.empty((), dtype=kind, device=device).fill_(number)
                if kind not in (dtype, torch.bool):
                    given["self"] = given["self"].to(kind)
        given[parameter] = value

    result: torch.Tensor
    if name in CLAMPS:  # CUDA's own has changed the sign of a zero in some releases.
        result = given["self"]
        for bound, is_beyond in (("min", torch.lt), ("max", torch.gt)):
            if bound in given:
                result = torch.where(is_beyond(result, given[bound]), given[bound], result)
    else:
        result = getattr(torch, name)(*given.values())
    return result.to(step.writes[0].dtype)

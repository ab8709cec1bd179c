"""What we know of PyTorch's operators: which are exact, what they write, and how to run them."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from shardinit.torch._compat import _aten
from shardinit.torch._compat._aten import aten
from shardinit.torch._tape._steps import Call, Invocation, Step, View

# Each result is correctly rounded, so vector and scalar code agree on it. `sqrt` is absent
# because PyTorch takes it from MKL, which does not promise that.
_EXACT = frozenset({
    "add", "sub", "rsub", "mul", "div", "neg", "abs", "sign", "round", "floor", "ceil", "trunc",
    "clamp", "clamp_min", "clamp_max", "minimum", "maximum", "where", "masked_fill",
    "eq", "ne", "lt", "le", "gt", "ge",
    "logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or", "bitwise_not",
})  # fmt: skip

# These overwrite their first argument without reading it.
_RANDOM_FILLS = frozenset({
    "uniform_", "normal_", "random_", "bernoulli_", "exponential_", "cauchy_", "geometric_",
    "log_normal_",
})  # fmt: skip

_REDUCTIONS = frozenset({
    "sum", "mean", "prod", "std", "var", "amax", "amin", "max", "min", "norm", "linalg_vector_norm",
    "logsumexp", "aminmax", "argmax", "argmin", "std_mean", "var_mean", "any", "all",
})  # fmt: skip

# These work along `dim`, and keep it.
_ALONG_A_DIMENSION = frozenset({"cumsum", "cumprod", "logcumsumexp", "sort", *_aten.SOFTMAXES})

_SIMPLE = frozenset({int, float, bool, str, type(None), torch.dtype, torch.layout, torch.Size})


class Operator(NamedTuple):
    name: str
    signature: _aten.Signature
    is_view: bool  # It changes no value, and its result has an argument's storage.
    is_random: bool
    is_pointwise: bool
    is_composite: bool
    needs_values: bool  # Its result is a Python number, or it talks to other ranks.
    ignores_first: bool
    returns_written: bool

    def arguments(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """By name. The dispatcher leaves out those that have their default."""
        return (
            self.signature.defaults | dict(zip(self.signature.names, args, strict=False)) | kwargs
        )

    def written(self, arguments: dict[str, Any]) -> list[torch.Tensor]:
        names = self.signature.written
        updates_statistics = arguments.get("training") or self.name == "batch_norm_update_stats"
        if "running_mean" in arguments and updates_statistics:
            names += ("running_mean", "running_var")  # Batch norm's schemas do not admit it.
        return tensors_in([arguments.get(name) for name in dict.fromkeys(names)])


@functools.cache
def describe(operator: Any) -> Operator:
    name = operator.overloadpacket.__name__
    return Operator(
        name,
        _aten.signature(operator),
        is_view=operator.is_view
        or torch.Tag.inplace_view in operator.tags
        or operator.overloadpacket is _aten.UNSAFE_VIEW,
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_pointwise=torch.Tag.pointwise in operator.tags or name.rstrip("_") in _EXACT,
        is_composite=_aten.is_composite(operator),
        needs_values=torch.Tag.data_dependent_output in operator.tags or is_collective(operator),
        ignores_first=name in _RANDOM_FILLS or name.endswith("_like") or name.startswith("new_"),
        returns_written=_aten.returns_written(operator),
    )


def is_collective(operator: Any) -> bool:
    return "c10d" in operator.namespace


def tensors_in(values: Any) -> list[torch.Tensor]:
    """Of a value, or of lists and tuples of values."""
    found = []
    for value in values if isinstance(values, (list, tuple)) else (values,):
        if type(value) in _SIMPLE:  # as most arguments are, and this test is the quicker
            continue
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


def replace(value: Any, kind: type, by: Callable[[Any], Any]) -> Any:
    """An argument, with `by` applied to whatever in it is of this kind."""
    container = type(value)
    if container is list or container is tuple:
        return container([x if type(x) in _SIMPLE else replace(x, kind, by) for x in value])
    if container is dict:
        items = value.items()
        return {name: x if type(x) in _SIMPLE else replace(x, kind, by) for name, x in items}
    return by(value) if isinstance(value, kind) else value


def is_exact(name: str, arguments: dict[str, Any], result: View, reads: Sequence[View]) -> bool:
    """Whether any part of the result can be computed alone, with the bits that the whole has."""
    if name.rstrip("_") not in _EXACT or "out" in arguments or not result.layout.shape:
        return False
    # With `alpha` the vector code fuses the multiplication, and the scalar code may not.
    if arguments.get("alpha", 1) != 1 or arguments.get("rounding_mode") is not None:
        return False
    if "decimals" in arguments or any(view.dtype.is_complex for view in (result, *reads)):
        return False
    # Arithmetic in a narrow type takes an operand of one element, as a part may be, without first
    # rounding it to that type.
    dtypes = {view.dtype for view in (result, *reads) if view.layout.shape} - {torch.bool}
    return len(dtypes) <= 1 or torch.float32 in dtypes or torch.float64 in dtypes


def operands_of(step: Call) -> tuple[str, dict[str, Any]]:
    """For an exact step: its name, which is the same for its form in place, and in order the
    tensors and numbers that it computes from."""
    operator, args, kwargs, _ = step.invocation
    described = describe(operator)
    given = described.arguments(args, kwargs)
    names = (name for name in described.signature.names if name != "alpha")
    return described.name.rstrip("_"), {
        name: given[name] for name in names if given[name] is not None
    }


def reduced_dimensions(step: Step) -> list[int]:
    """Empty unless the step is a reduction along some dimensions."""
    return _dimensions_of(step, _REDUCTIONS)


def row_dimensions(step: Call) -> list[int]:
    """The only dimensions along which its elements affect one another, if we know them."""
    operator, args, kwargs, _ = step.invocation
    if operator is _aten.WEIGHT_NORM and describe(operator).arguments(args, kwargs)["dim"] == 0:
        return list(range(1, len(step.reads[0].layout.shape)))
    return _dimensions_of(step, _REDUCTIONS | _ALONG_A_DIMENSION)


def _dimensions_of(step: Step, names: frozenset[str]) -> list[int]:
    if not isinstance(step, Call):
        return []
    operator, args, kwargs, _ = step.invocation
    described = describe(operator)
    if operator.namespace != "aten" or described.name.rstrip("_") not in names:
        return []
    dims = described.arguments(args, kwargs).get("dim")
    if dims is None or not (rank := len(step.reads[0].layout.shape)):
        return []
    return [dim % rank for dim in ([dims] if isinstance(dims, int) else dims)]


_default_generator = threading.Lock()


def invoke(
    invocation: Invocation,
    tensor_of: Callable[[View], torch.Tensor],
    generator: torch.Generator | None = None,
) -> Any:
    operator = invocation.operator
    args, kwargs = replace((invocation.args, invocation.kwargs), View, tensor_of)
    described = describe(operator)
    if described.is_pointwise and invocation.results and (result := invocation.results[0]):
        args = _promoted(described.name, args, result.dtype)
    if generator is None:
        return operator(*args, **kwargs)
    if "generator" in described.signature.names:
        position = described.signature.names.index("generator")
        return operator(*args[:position], **kwargs | {"generator": generator})
    if (twin := _with_generator(operator)) is not None:
        return twin(*args, **kwargs, generator=generator)
    with _default_generator, torch.random.fork_rng(devices=[]):
        torch.default_generator.set_state(generator.get_state())
        return operator(*args, **kwargs)


def _promoted(name: str, args: tuple[Any, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    """Integers that give a float take the default dtype, which may have changed since."""
    if not dtype.is_floating_point or dtype == torch.get_default_dtype():
        return args
    if any(tensor.is_floating_point() or tensor.is_complex() for tensor in tensors_in(args)):
        return args
    conditions = 1 if name == "where" else 0
    return (*args[:conditions], *replace(args[conditions:], torch.Tensor, lambda t: t.to(dtype)))


@functools.cache
def _with_generator(operator: Any) -> Any:
    """The overload that differs from this one only in taking a generator."""
    wanted = {*describe(operator).signature.names, "generator"}
    packet = operator.overloadpacket
    for overload in (getattr(packet, name) for name in packet.overloads()):
        names = _aten.signature(overload).names
        if set(names) == wanted and packet is not aten.randint_like:  # whose twins are ambiguous
            return overload
    return None

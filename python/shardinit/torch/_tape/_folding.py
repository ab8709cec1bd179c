"""Has a draw's kernel do the casts and the steps with constants that follow the draw."""

import functools
import math
from collections.abc import Callable

import torch

from shardinit import Algorithm, Distribution
from shardinit._finish import Finish
from shardinit.torch._fill._kernels import dtype_name
from shardinit.torch._tape import _arithmetic, _operators
from shardinit.torch._tape._arithmetic import Tail, Unary
from shardinit.torch._tape._steps import View

# A method of `Finish` and its arguments. Numbers are in hexadecimal, which tells -0.0 from 0.0.
_Extension = tuple[Callable[..., Finish | None], tuple[str, ...]]


def fold(
    dist: Distribution, shape: tuple[int, ...], dtype: torch.dtype, algorithm: Algorithm, tail: Tail
) -> tuple[Finish | None, Tail]:
    """The longest start of the tail that the kernels give PyTorch's bits for, and the rest."""
    stages = []
    for stage in tail:
        if not (extensions := _extensions(stage)):
            break
        stages.append(extensions)
    if not stages:
        return None, tail
    finish, count = _longest(dist, shape, dtype, algorithm, tuple(stages))
    return finish, tail[count:]


@functools.lru_cache(maxsize=1024)
def _longest(
    dist: Distribution,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    algorithm: Algorithm,
    stages: tuple[tuple[_Extension, ...], ...],
) -> tuple[Finish | None, int]:
    finishes: list[Finish] = []
    finish: Finish | None = Finish(dtype_name(dtype))
    for extensions in stages:
        for method, words in extensions:
            arguments = words if method is Finish.cast else map(float.fromhex, words)
            finish = finish and method(finish, *arguments)
        if finish is None:
            break
        finishes.append(finish)
    while finishes and not finishes[-1].is_safe_for(dist, shape, algorithm):
        finishes.pop()
    return finishes[-1] if finishes else None, len(finishes)


def _extensions(stage: Unary | torch.dtype) -> tuple[_Extension, ...]:
    """The finish's steps for a stage, or nothing if it has none for it."""
    if isinstance(stage, torch.dtype):
        return ((Finish.cast, (dtype_name(stage),)),)
    name, operands = _operators.operands_of(stage.step)
    dtype = stage.operand.dtype
    if not dtype.is_floating_point:
        return ()
    numbers = {
        parameter: _arithmetic.as_the_cpu_takes(
            stage.constants[operand] if isinstance(operand, View) else operand,
            name,
            parameter,
            dtype,
        )
        for parameter, operand in operands.items()
        if operand != stage.operand
    }

    def step(method: Callable[..., Finish | None], *constants: float) -> _Extension:
        return method, tuple(float(number).hex() for number in constants)

    if name == "neg":
        return (step(Finish.times, -1),)
    if name in _arithmetic.CLAMPS and numbers.keys() == operands.keys() - {"self"}:
        return (step(Finish.clamped, numbers.get("min", -math.inf), numbers.get("max", math.inf)),)
    if len(numbers) != 1:
        return ()
    ((parameter, number),) = numbers.items()
    match name, parameter:
        case "mul", _:
            return (step(Finish.times, number),)
        case "div", "other":
            return (step(Finish.divided_by, number),)
        case "add", _:
            return (step(Finish.plus, number),)
        case ("sub", "other") | ("rsub", "self"):
            return (step(Finish.plus, -number),)
        case ("sub", "self") | ("rsub", "other"):
            return step(Finish.times, -1), step(Finish.plus, number)
    return ()

"""Recognizes the truncated normal that timm, and many after it, build from five operations."""

import math
from typing import Any

from shardinit import Uniform
from shardinit.torch._fill import _init
from shardinit.torch._tape import _operators
from shardinit.torch._tape._steps import Call, Draw, Numbering

_CHAIN = ["erfinv_", "mul_", "add_", "clamp_"]
_ROOT_TWO = math.sqrt(2.0)


def fuse(last: Call) -> bool:
    """Turns `uniform_`, `erfinv_`, `mul_`, `add_` and this `clamp_` into one draw, if they are one.

    The draw takes the uniform's place on the tape, and this step is then not to be recorded.
    """
    if _operators.describe(last.invocation.operator).name != "clamp_":
        return False
    (view,) = last.writes
    memory = view.memory
    if len(memory.writes) < 4 or memory.ignored_writes is not None:
        return False
    draw, *steps = [*(write.step for write in memory.writes[-4:]), last]
    calls = [step for step in steps if isinstance(step, Call) and not step.reads]
    if (
        not isinstance(draw, Draw)
        or not isinstance(draw.dist, Uniform)
        or draw.key is not None
        or (draw.label is not None and draw.numbering != Numbering.of(view.layout))
        or draw.is_settled
        or memory.last_read > draw.time
        or [_operators.describe(call.invocation.operator).name for call in calls] != _CHAIN
        or any(step.writes[0] != view for step in (draw, *calls))
    ):
        return False
    _, times, plus, bounds = (_arguments(call) for call in calls)
    std, mean, a, b = _std_from(times["other"]), plus["other"], bounds["min"], bounds["max"]
    if plus["alpha"] != 1 or a is None or b is None or not (std > 0 and a < b):
        return False
    ends = [math.erf((bound - mean) / std / _ROOT_TWO) for bound in (a, b)]
    if math.dist(ends, (draw.dist.low, draw.dist.high)) > 1e-12 or ends[1] - ends[0] < 1e-9:
        return False

    draw.dist = _init.truncated_at(mean, std, a, b)
    memory.keep_first(len(memory.writes) - 3)
    return True


def _arguments(call: Call) -> dict[str, Any]:
    operator, args, kwargs, _ = call.invocation
    return _operators.describe(operator).arguments(args, kwargs)


def _std_from(product: float) -> float:
    """The std that was multiplied by the root of two. An ulp's error would move a bound of 2
    sigma across the edge between two of the kernels' formulas."""
    near = product / _ROOT_TWO
    candidates = (near, math.nextafter(near, 0), math.nextafter(near, math.inf))
    exact = [std for std in candidates if std * _ROOT_TWO == product]
    return min(exact, key=lambda std: len(repr(std)), default=near)

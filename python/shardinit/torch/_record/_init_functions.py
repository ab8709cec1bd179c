"""The function mode's handler for the draws of `torch.nn.init` that it sees as one call.

A model repeats its layers, and so these calls. The first of each kind runs PyTorch's code. If that
makes one draw, later ones record the same draw without it and the dispatcher.
"""

from types import NoneType
from typing import Any

import torch
from torch.autograd.graph import increment_version
from torch.nn import init

from shardinit.torch._compat import _modes
from shardinit.torch._record._function_mode import STOCK_CLASSES, FunctionMode, handles
from shardinit.torch._record._published import view_in
from shardinit.torch._tape._steps import Draw, Fans

_PLAIN_OPTIONS = frozenset({int, float, str, NoneType})

# A library's patch may decide otherwise for each call, or by a tensor's attributes.
_UNPATCHED = dict(vars(init))


@handles(init.uniform_, init.normal_, init.kaiming_uniform_)
def _draw(self: FunctionMode, func: Any, args: Any, kwargs: Any) -> Any:
    options = dict(kwargs)
    tensor: torch.Tensor = options.pop("tensor", None)
    if (
        args
        or type(tensor) not in STOCK_CLASSES
        or vars(tensor)
        or vars(init) != _UNPATCHED
        or not _PLAIN_OPTIONS.issuperset(map(type, options.values()))
        or not _modes.is_only_mode(self.operators)
        or (memory := self.storages.find(tensor)) is None
        or self.storages.may_compute(memory)
    ):
        return func(*args, **kwargs)

    call = func, tensor.shape, tensor.dtype, *options.items()
    if (first := self.first_draws.get(call)) is not None:
        dist, fan_modes = first
        if fan_modes:
            _modes.thread.fans = Fans(memory, tuple(tensor.shape), fan_modes)
        self.operators.draw(self.storages.view(tensor, is_write=True), lambda: dist, None)
        increment_version(tensor)
        return tensor

    count, earlier_fans = len(memory.writes), _modes.thread.fans
    result = func(**kwargs)
    if len(memory.writes) == count + 1 and result is tensor:
        step, view = memory.writes[-1]
        if isinstance(step, Draw) and step.key is None and view == view_in(memory, tensor):
            fans = None if step.fans is earlier_fans else step.fans
            has_own_fans = fans is not None and fans.memory is memory
            self.first_draws[call] = step.dist, fans.modes if fans and has_own_fans else ()
    return result

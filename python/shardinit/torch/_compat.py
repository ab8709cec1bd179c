"""Every private name of PyTorch that this package uses."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch.nn import Module
from torch.utils import _device, _python_dispatch, _pytree

from shardinit import _callers

Function = TypeVar("Function", bound=Callable[..., Any])

aten = torch.ops.aten

TO_COPY = aten._to_copy
UNSAFE_VIEW = aten._unsafe_view

without_subclass_functions: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
without_function_hooks: Callable[[], Any] = torch._C.DisableTorchFunction
tree_leaves = _pytree.tree_leaves
tree_map_only: Callable[..., Any] = _pytree.tree_map_only

# Activation checkpointing, torch.compile and FSDP1 hold the module that they wrap under these.
WRAPPER_ATTRIBUTES = frozenset({"_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module"})

MODULE_STORES = ("_parameters", "_buffers", "_modules")
MODULE_FIELDS = frozenset(vars(Module()))
"""What every module has in its `__dict__`."""


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """PyTorch's own `__enter__` sets flags that all threads share, which keep the others from
    compiling. Older releases need them, to know that they must not compile under a mode."""

    if hasattr(_python_dispatch, "any_torch_dispatch_mode_on_stack"):

        def __enter__(self) -> Self:
            _python_dispatch._push_mode(self)
            return self

        def __exit__(self, *error: object) -> None:
            _python_dispatch._pop_mode()


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """PyTorch with no mode, default device, autocast, autograd or compiler."""
    compiler = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        with (
            without_function_hooks(),
            _python_dispatch._disable_current_modes(),
            torch._C._DisableAutocast(),
            torch.no_grad(),
        ):
            yield
    finally:
        torch._C._dynamo.eval_frame.set_eval_frame(compiler)


def is_faking() -> bool:
    """DTensor works shapes out on fake tensors, which are none of our business."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


class Signature(NamedTuple):
    names: tuple[str, ...]
    written: tuple[str, ...]
    defaults: dict[str, Any]


def signature(operator: Any) -> Signature:
    arguments = operator._schema.arguments
    return Signature(
        tuple(each.name for each in arguments),
        tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write),
        {each.name: each.default_value for each in arguments if each.has_default_value()},
    )


def returns_written(operator: Any) -> bool:
    return any(each.alias_info is not None for each in operator._schema.returns)


def is_default_generator(generator: torch.Generator) -> bool:
    """The dispatcher hands on another Python object for the same generator."""
    return bool(generator._cdata == torch.default_generator._cdata)  # type: ignore[attr-defined]


def is_composite(operator: Any) -> bool:
    """Whether it is made of other operators. Only inference mode lets a mode see such a one."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def decompose(operator: Any, args: Any, kwargs: Any) -> Any:
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def negated_view(tensor: torch.Tensor) -> torch.Tensor:
    return torch._neg_view(tensor)


def version(tensor: torch.Tensor) -> int:
    """How many in-place operations autograd has seen."""
    return 0 if tensor.is_inference() else tensor._version


def is_held_by_pytorch(tensor: torch.Tensor) -> bool:
    """As the base of a view is, or what autograd has saved."""
    return tensor._use_count() > 1


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """What a view was taken from. The results of `.data` and `detach` do not know."""
    return tensor._base


def has_other_holders(tensor: torch.Tensor) -> bool:
    """Whether its storage belongs to a tensor other than itself and its base."""
    storage = tensor.untyped_storage()
    known = 2 if base_of(tensor) is None else 3  # The storage's Python object counts too.
    return bool(torch._C._storage_Use_Count(storage._cdata) > known)


def keeping_versions(tensors: Sequence[torch.Tensor]) -> Any:
    """A write that is only recorded must not count as one."""
    counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
    return torch.autograd._unsafe_preserve_version_counter(counted)


def factories() -> frozenset[Any]:
    """The functions that follow the default device."""
    return frozenset(_device._device_constructors())


def default_device() -> torch.device | None:
    """`torch.get_default_device` makes a tensor to find out, and a recording would answer."""
    for mode in reversed(torch.overrides._get_current_function_mode_stack()):
        if isinstance(mode, _device.DeviceContext):
            return mode.device
    return None


def is_saving_a_tensor() -> bool:
    """A plain tensor is pickled without a word to the modes."""
    return _callers.is_inside("_reduce_ex_internal", within=9)


def wait_for(result: Any) -> None:
    """Until the collective that returned this is done."""
    for each in tree_leaves(result):
        if isinstance(each, torch.Tensor):
            torch.ops._c10d_functional.wait_tensor(each)
        elif isinstance(each, torch.ScriptObject):
            torch.distributed.Work.unbox(each).wait()


def parameters(module: Module) -> dict[str, Any]:
    return module._parameters


def buffers(module: Module) -> dict[str, Any]:
    return module._buffers


def children(module: Module) -> dict[str, Any]:
    return module._modules


def default_initializer(module: Module) -> Callable[[], object] | None:
    """Attention and transformer modules keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def watches_conversions(kind: type[Module]) -> bool:
    """Whether it keeps records of its tensors' memory, as FSDP2 and the RNNs do."""
    return kind._apply is not Module._apply


def announce_conversion(model: Module) -> None:
    model._apply(lambda tensor: tensor)


def is_dtensor(tensor: object) -> bool:
    """Importing DTensor takes a second, and nobody has one who has not imported it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def with_local(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor like this one round another local tensor. `from_local` may communicate."""
    made: torch.Tensor = type(dtensor)(local, dtensor._spec, requires_grad=False)
    return made


def is_flattened_by_fsdp1(tensor: torch.Tensor) -> bool:
    attributes = vars(tensor)
    return "_fsdp_flattened" in attributes or "_is_flat_param" in attributes


def become(tensor: Any, other: Any) -> None:
    """Gives a tensor another's memory, and leaves the other with the old.

    The object stays, and with it every tie and attribute. `torch.utils.swap_tensors` refuses a
    tensor that has a view or a weak reference, as each weight of an RNN has.
    """
    other.requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, other)
    if is_dtensor(tensor):
        tensor._local_tensor, other._local_tensor = other._local_tensor, tensor._local_tensor


def flag_as_parameter(tensor: torch.Tensor, is_parameter: bool) -> None:
    """For a subclass of Tensor, this decides `isinstance(tensor, nn.Parameter)`."""
    if is_parameter:
        vars(tensor)["_is_param"] = True
    else:
        vars(tensor).pop("_is_param", None)


def is_flagged_as_parameter(tensor: torch.Tensor) -> bool:
    return "_is_param" in vars(tensor)


class InitHook:
    """Stands in for one of `torch.nn.init`'s inner functions for as long as any thread needs it.

    Patching these reaches code that has imported the public ones by name.
    """

    TRUNC_NORMAL = "_no_grad_trunc_normal_"
    BOTH_FANS = "_calculate_fan_in_and_fan_out"
    ONE_FAN = "_calculate_correct_fan"

    def __init__(self, name: str, hook: Callable[..., Any]) -> None:
        self._name, self._hook = name, hook
        self._lock, self._users = threading.Lock(), 0
        self.original: Callable[..., Any] = getattr(torch.nn.init, name)

    def __enter__(self) -> None:
        with self._lock:
            if self._users == 0:
                self.original = getattr(torch.nn.init, self._name)
                setattr(torch.nn.init, self._name, self._hook)
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                setattr(torch.nn.init, self._name, self.original)


def constant_while_compiling(function: Function) -> Function:
    """Marks a pure function, which the compiler then calls as it traces, and does not look into.

    This is `torch.compiler.assume_constant_result`, without the second that importing the compiler
    takes.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def traced_in_place_of(original: Callable[..., Any]) -> Callable[[Function], Function]:
    """Has the compiler trace the decorated function where code calls `original`. Eager calls are
    not affected."""

    def mark(function: Function) -> Function:
        vars(original)["_torchdynamo_inline"] = function
        return function

    return mark

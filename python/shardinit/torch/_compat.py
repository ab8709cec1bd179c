"""Every private name of PyTorch that this package uses, and every name that it matches as a string.

Importing this checks that they exist, so that one which has moved is an error and never other
weights.
"""

import contextlib
import functools
import inspect
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch.nn import Module
from torch.utils import _device, _python_dispatch, _pytree

from shardinit import _callers

Function = TypeVar("Function", bound=Callable[..., Any])

PRIVATE_NAMES = (
    "_C.DisableTorchFunction", "_C.DisableTorchFunctionSubclass", "_C._DisableAutocast",
    "_C._DisableTorchDispatch", "_C._TorchDispatchModeKey.FAKE",
    "_C._dispatch_has_kernel_for_dispatch_key", "_C._dynamo.eval_frame.set_eval_frame",
    "_C._get_dispatch_mode", "_C._get_privateuse1_backend_name", "_C._get_torch_function_state",
    "_C._nn._parse_to", "_C._len_torch_dispatch_stack",
    "_C._len_torch_function_stack", "_C._set_torch_function_state", "_C._storage_Use_Count",
    "_C._swap_tensor_impl", "Tensor._backward_hooks", "Tensor._base", "Tensor._make_subclass",
    "Tensor._make_wrapper_subclass",
    "Tensor._post_accumulate_grad_hooks", "Tensor._reduce_ex_internal", "Tensor._use_count",
    "Tensor._version", "_has_compatible_shallow_copy_type", "_neg_view",
    "_library.custom_ops.OPDEFS", "_sobol_engine_draw", "ops.aten.detach.default._op_dk",
    "autograd._unsafe_preserve_version_counter", "nn.Module._apply", "nn.Module._call_impl",
    "nn.MultiheadAttention._reset_parameters", "nn.Transformer._reset_parameters",
    "nn.init._calculate_correct_fan", "nn.init._calculate_fan_in_and_fan_out",
    "nn.init._no_grad_trunc_normal_", "overrides._get_current_function_mode_stack",
    "overrides._pop_mode", "overrides._push_mode",
    "utils._python_dispatch._get_current_dispatch_mode_stack",
    "utils._device._device_constructors",
    "utils._python_dispatch._disable_current_modes", "utils._python_dispatch._pop_mode",
    "utils._python_dispatch._push_mode",
)  # fmt: skip


class UnsupportedPyTorchError(ImportError):
    def __init__(self, change: str) -> None:
        super().__init__(
            f"shardinit.torch does not support PyTorch {torch.__version__}, in which {change}: "
            "upgrade shardinit, or use an earlier PyTorch"
        )


def check_private_names() -> None:
    for name in PRIVATE_NAMES:
        try:
            operator.attrgetter(name)(torch)
        except AttributeError:
            raise UnsupportedPyTorchError(f"torch.{name} has moved") from None


check_private_names()

aten = torch.ops.aten

TO_COPY = aten._to_copy
UNSAFE_VIEW = aten._unsafe_view
CHECK_LINALG_STATUS = aten._linalg_check_errors.default
PARSE_TO = torch._C._nn._parse_to
"""`Module.to` reads its arguments with this."""
CAN_TAKE_DATA = torch._has_compatible_shallow_copy_type
CAN_TAKE_DATA_OPERATOR = aten._has_compatible_shallow_copy_type.default

without_subclass_functions: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
without_function_hooks: Callable[[], Any] = torch._C.DisableTorchFunction
without_dispatch_hooks: Callable[[], Any] = torch._C._DisableTorchDispatch
make_subclass: Callable[..., Any] = torch.Tensor._make_subclass
tree_leaves = _pytree.tree_leaves
tree_map_only: Callable[..., Any] = _pytree.tree_map_only

# The classes of activation checkpointing, torch.compile and FSDP1, and where each holds the module
# that it wraps.
_WRAPPERS = {
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
WRAPPER_ATTRIBUTES = frozenset(_WRAPPERS.values())

SOBOL_FUNCTIONS = [each for name, each in vars(torch).items() if name.startswith("_sobol_engine")]
"""They read and write their operands' memory where no mode sees it."""

FOREACH_WRITES = {
    f"_foreach_{name}_": f"{name}_" for name in ("add", "sub", "mul", "div", "lerp", "copy", "zero")
}
"""Operators on lists of tensors, and the method that does the same to one."""

CUTTING_OPERATORS = frozenset({"spmd_types::replicate_to_varying"})
"""Custom operators that cut a shard, as torchtitan's tensor parallelism does. Their Python bodies
are recorded, because a cut that stays hidden in one step cannot be traced back to the whole."""

RESET_METHODS = ("reset_parameters", "_reset_parameters")
"""Attention and transformer modules keep theirs private."""

PARAMETER_FLAG = "_is_param"
"""For a subclass of Tensor, this attribute decides `isinstance(tensor, nn.Parameter)`."""

MODULE_STORES = ("_parameters", "_buffers", "_modules")
MODULE_FIELDS = frozenset(vars(Module()))
"""What every module has in its `__dict__`."""


@functools.cache
def _wrapped_attribute(kind: type) -> str | None:
    bases = (each for each in kind.__mro__ if each.__module__.startswith("torch."))
    return next((_WRAPPERS[each.__name__] for each in bases if each.__name__ in _WRAPPERS), None)


def check_wrapper(module: Module) -> None:
    """A wrapper whose attribute we did not know would become a part of names, and so of keys."""
    attribute = _wrapped_attribute(type(module))  # type: ignore[arg-type]
    if attribute is not None and attribute not in module._modules:
        raise UnsupportedPyTorchError(f"{type(module).__name__} has no {attribute}")


class _Thread(threading.local):
    follows = True
    """Whether recorded tensors put what is done to them on the tape by themselves. They do not
    while a mode does it for them, or while this package works on them."""

    session: Any = None
    """The `Session` that is recording."""

    fans: Any = None
    """The `Fans` that were just computed, and so the scale of the next draw."""

    replaced: torch.Tensor | None = None
    """What a tensor was before its last `.data` assignment, which PyTorch may still be using."""


thread = _Thread()


class NotFollowing:
    def __enter__(self) -> None:
        self._before, thread.follows = thread.follows, False

    def __exit__(self, *error: object) -> None:
        thread.follows = self._before


class ThreadState:
    """What our context managers change. Ctrl-C can come inside one of them, and skip its exit."""

    def __init__(self) -> None:
        self._ours = thread.follows, thread.session
        self._has_grad = torch.is_grad_enabled()
        self._function_state = torch._C._get_torch_function_state()
        self._function_modes = torch.overrides._get_current_function_mode_stack()
        self._dispatch_modes = _python_dispatch._get_current_dispatch_mode_stack()

    def restore(self) -> None:
        thread.follows, thread.session = self._ours
        torch.set_grad_enabled(self._has_grad)
        torch._C._set_torch_function_state(self._function_state)
        if torch.overrides._get_current_function_mode_stack() != self._function_modes:
            while torch._C._len_torch_function_stack():
                torch.overrides._pop_mode()
            for function_mode in self._function_modes:
                torch.overrides._push_mode(function_mode)
        if _python_dispatch._get_current_dispatch_mode_stack() != self._dispatch_modes:
            while torch._C._len_torch_dispatch_stack():
                _python_dispatch._pop_mode()
            for dispatch_mode in self._dispatch_modes:
                _python_dispatch._push_mode(dispatch_mode)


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
    """PyTorch with no recording, mode, default device, autocast, autograd or compiler."""
    compiler = torch._C._dynamo.eval_frame.set_eval_frame(None)
    try:
        with (
            NotFollowing(),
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
    """Whether it is made of other operators. Only inference mode lets a mode see PyTorch's own."""
    if operator.name() in CUTTING_OPERATORS:
        return True
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def decompose(operator: Any, args: Any, kwargs: Any) -> Any:
    if operator.name() in CUTTING_OPERATORS:
        return torch._library.custom_ops.OPDEFS[operator.name()]._init_fn(*args, **kwargs)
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
    return holder_count(tensor.untyped_storage()) > (1 if base_of(tensor) is None else 2)


def holder_count(storage: torch.UntypedStorage) -> int:
    """How many tensors it has. The storage's Python object counts as a use too."""
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


class Versions:
    """A write that is only recorded must not count as one."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
        self._saved = torch.autograd._unsafe_preserve_version_counter(counted)

    def restore(self) -> None:
        self._saved.__exit__()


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


def is_in_a_forward_pass() -> bool:
    return any(map(_runs_a_module, _callers.frames()))


def _runs_a_module(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    return name in ("_call_impl", "forward") and isinstance(frame.f_locals.get("self"), Module)


def inputs_of_forward_pass() -> list[Any]:
    """Those of the outermost module that is being called, if any is."""
    calls = list(filter(_runs_a_module, _callers.frames()))
    if not calls:
        return []
    names, more, keywords, values = inspect.getargvalues(calls[-1])
    return tree_leaves([values.get(name) for name in (*names, more, keywords) if name])


def is_writing_a_checkpoint() -> bool:
    """These packages fetch a tensor to the CPU, and then read its memory."""
    _, frame = _callers.first_outside("shardinit")
    module = "" if frame is None else frame.f_globals.get("__name__", "")
    return module in ("torch.distributed.checkpoint.filesystem", "safetensors.torch")


def is_converting_a_module() -> bool:
    return _callers.is_inside("_apply", within=24)


def module_destinations() -> list[Any]:
    """The arguments of the `Module.to` that is running. It hands only a copy of its device on."""
    for frame in itertools.islice(_callers.frames(), 128):
        if frame.f_code.co_name == "to" and frame.f_globals["__name__"] == Module.__module__:
            return [*frame.f_locals["args"], *frame.f_locals["kwargs"].values()]
    return []


def is_flattening_an_rnn() -> bool:
    """cuDNN would move its weights into one buffer, where no mode sees it."""
    return _callers.is_inside("flatten_parameters", within=8)


def plugged_in_backend() -> str:
    """The name of the device type that a package outside PyTorch has registered, or would."""
    return torch._C._get_privateuse1_backend_name()


def is_device_class(kind: type) -> bool:
    """Whether all tensors of a device have this class, as on a backend written in Python."""
    name = plugged_in_backend()
    is_in_use = getattr(getattr(torch, name, None), "is_initialized", bool)()
    return is_in_use and kind is _class_on(name)


@functools.cache
def _class_on(device: str) -> type:
    with without_modes():
        return type(torch.empty(0, device=device))


FSDP, DTENSOR = "torch.distributed.fsdp", "torch.distributed.tensor"

_DEEPEST_IN_A_WRAPPER = 6  # calls, from its hook to an operator on its inner tensor


def sharder_of(frame: FrameType | None) -> str | None:
    """`FSDP` or `DTENSOR`, if the call that has reached this frame comes from that package."""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module not in ("torch.overrides", "torch._tensor", "torch.nn.functional"):
            return next((each for each in (FSDP, DTENSOR) if module.startswith(each)), None)
        frame = frame.f_back
    return None


def is_redistributing() -> bool:
    """DTensor gathers a tensor by itself, where an operator such as a slice needs that."""
    return DTENSOR in sys.modules and _callers.is_inside("redistribute_local_tensor")


def caller_of_wrapper(frame: FrameType | None) -> FrameType | None:
    """If this frame works for a wrapper subclass's `__torch_dispatch__`: who used the wrapper."""
    found, distance = None, 0
    while frame is not None and distance < _DEEPEST_IN_A_WRAPPER:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("torch.distributed."):
            break
        distance += 1
        hooks = ("__torch_dispatch__", "__torch_function__") if found else "__torch_dispatch__"
        if frame.f_code.co_name.endswith(hooks) and not module.startswith("shardinit."):
            found, distance = frame.f_back, 0
        frame = frame.f_back
    return found


def skipped_move(frame: FrameType) -> torch.device | None:
    """If FSDP2 or DTensor is here to move a tensor, unless it is on meta: the destination."""
    name = frame.f_code.co_name
    if name == "_move_states_to_device" and sharder_of(frame) == FSDP:
        return torch.device(frame.f_locals["device"])
    if name == "_init_sharded_param" and "padded_sharded_param" in frame.f_locals:
        return torch.device("cpu") if frame.f_locals["self"].offload_to_cpu else None
    if name in ("distribute_tensor", "from_local") and sharder_of(frame) == DTENSOR:
        return torch.device(frame.f_locals["device_mesh"].device_type)
    return None


def is_starting_fsdp(frame: FrameType) -> bool:
    """FSDP2 asks here whether a shard is on meta, just before it would advise `to_empty`."""
    return frame.f_code.co_name == "reset_sharded_param" and _callers.is_inside("lazy_init", 8)


def offloaded_shards(module: Any) -> list[tuple[torch.Tensor, bool]]:
    """The parameters that this module has FSDP2 keep on the CPU, and whether each is pinned."""
    fsdp = sys.modules.get(FSDP)
    if fsdp is None or not isinstance(module, fsdp.FSDPModule):
        return []
    try:
        state = module._get_fsdp_state()
        has_several = hasattr(state, "_fsdp_param_groups")
        groups = state._fsdp_param_groups if has_several else [state._fsdp_param_group]
        managed = [each for group in groups if group is not None for each in group.fsdp_params]
        return [(each.sharded_param, each.pin_memory) for each in managed if each.offload_to_cpu]
    except AttributeError:
        raise UnsupportedPyTorchError("FSDP2 notes its offloading otherwise") from None


def is_an_init_function(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "torch.nn.init"


def skipped_scatter(frame: FrameType) -> torch.Tensor | None:
    """If this is DTensor's scatter, which does nothing on meta: what this rank would receive.

    Should that function change, its output stays unwritten, and `materialize` refuses it by name.
    """
    if frame.f_code.co_name != "mesh_scatter":
        return None
    given = frame.f_locals
    part: torch.Tensor = given["scatter_list"][given["mesh"].get_local_rank(given["mesh_dim"])]
    return part


def coming_scatter(frame: FrameType) -> tuple[torch.Tensor, torch.Tensor] | None:
    """If DTensor is here about to scatter: the part that it models its output on, and this rank's.

    Should that function change, its output stays unwritten, and `materialize` refuses it by name.
    """
    if frame.f_code.co_name != "_shard_tensor" or "scatter_list" not in frame.f_locals:
        return None
    given = frame.f_locals
    parts = given["scatter_list"]
    return parts[0], parts[given["mesh"].get_local_rank(given["mesh_dim"])]


def wait_for(result: Any) -> None:
    """Until the collective that returned this is done."""
    for each in tree_leaves(result):
        if isinstance(each, torch.Tensor):
            torch.ops._c10d_functional.wait_tensor(each)
        elif isinstance(each, torch.ScriptObject):
            torch.distributed.Work.unbox(each).wait()


def parameters(module: Module) -> dict[str, Any]:
    return module._parameters


def unsaved_buffers(module: Module) -> set[str]:
    """The names of those that a state dict leaves out."""
    return module._non_persistent_buffers_set


def buffers(module: Module) -> dict[str, Any]:
    return module._buffers


def children(module: Module) -> dict[str, Any]:
    return module._modules


def default_initializer(module: Module) -> Callable[[], object] | None:
    return next(filter(None, (getattr(module, name, None) for name in RESET_METHODS)), None)


def recomputes_before_forward(module: Module, attribute: str) -> bool:
    """As the hooks of weight_norm, spectral_norm and pruning do, which each hold its name."""
    for hook in module._forward_pre_hooks.values():
        fields = getattr(hook, "__dict__", {}).values()
        if any(isinstance(each, str) and each == attribute for each in fields):
            return True
    return False


def watches_conversions(kind: type[Module]) -> bool:
    """Whether it keeps records of its tensors' memory, as FSDP2 and the RNNs do."""
    return kind._apply is not Module._apply


def announce_conversion(model: Module) -> None:
    model._apply(lambda tensor: tensor)


def is_dtensor(tensor: object) -> bool:
    """Importing DTensor takes a second, and nobody has one who has not imported it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def unwrap_dtensor(tensor: Any) -> torch.Tensor:
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def with_local(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor like this one round another local tensor. `from_local` may communicate."""
    made: torch.Tensor = type(dtensor)(local, dtensor._spec, requires_grad=False)
    return made


def empty_wrapper_like(wrapper: torch.Tensor, device: torch.device) -> torch.Tensor:
    """One of the same class and geometry, without any attributes."""
    return torch.Tensor._make_wrapper_subclass(
        type(wrapper),
        wrapper.shape,
        strides=wrapper.stride(),
        storage_offset=wrapper.storage_offset(),
        dtype=wrapper.dtype,
        device=device,
    )


def split_factor(placement: Any) -> int | None:
    """That of a `_StridedShard`, and None for any other placement."""
    factor = getattr(placement, "split_factor", None)
    if factor is None and type(placement).__name__ == "_StridedShard":
        raise UnsupportedPyTorchError("_StridedShard has no split_factor")
    return None if factor is None else int(factor)


def is_flattened_by_fsdp1(tensor: torch.Tensor) -> bool:
    if (fsdp := sys.modules.get("torch.distributed.fsdp._flat_param")) is None:
        return False
    try:
        flag = sys.modules["torch.distributed.fsdp._common_utils"].FSDP_FLATTENED
        return flag in vars(tensor) or isinstance(tensor, fsdp.FlatParameter)
    except (AttributeError, KeyError):
        raise UnsupportedPyTorchError("FSDP1 marks its flattened parameters otherwise") from None


def become(tensor: Any, other: Any) -> None:
    """Gives a tensor another's memory, and leaves the other with the old.

    The object stays, and with it every tie, attribute and hook; its gradient is the caller's to
    move. `torch.utils.swap_tensors` refuses a tensor that has a view or a weak reference, as each
    weight of an RNN has.
    """
    other.requires_grad_(tensor.requires_grad)
    if tensor.is_leaf and getattr(tensor, "_has_grad_dtype_override", False):
        other.grad_dtype = tensor.grad_dtype
    if is_dtensor(tensor):
        tensor._local_tensor = other._local_tensor
    torch._C._swap_tensor_impl(tensor, other)
    attach_hooks(tensor)


def attach_hooks(tensor: Any) -> None:
    """A tensor's hooks are kept on its Python object, and setting them tells autograd again."""
    if tensor._backward_hooks is not None:
        tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks is not None:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


class InitHook:
    """Stands in for one of `torch.nn.init`'s inner functions for as long as any thread needs it.

    Patching these reaches code that has imported the public ones by name.
    """

    TRUNC_NORMAL = "_no_grad_trunc_normal_"
    BOTH_FANS = "_calculate_fan_in_and_fan_out"
    ONE_FAN = "_calculate_correct_fan"
    SKIPPING_META = ("orthogonal_", "dirac_", "sparse_")

    def __init__(self, name: str, hook: Callable[..., Any]) -> None:
        self._name, self._hook = name, hook
        self._lock, self._users = threading.RLock(), 0
        self.original: Callable[..., Any] = getattr(torch.nn.init, name)
        functools.update_wrapper(hook, self.original)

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

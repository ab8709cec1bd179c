"""Every private name of PyTorch that this package uses, and every name that it matches as a string.

One that has moved must be an error, and never other weights. Importing this checks those below.
"""

import operator

import torch
from torch.utils import _device, _python_dispatch  # noqa: F401 (so that their names can be found)

PRIVATE_NAMES = (
    "Tensor._backward_hooks", "Tensor._base", "Tensor._make_subclass",
    "Tensor._make_wrapper_subclass", "Tensor._post_accumulate_grad_hooks", "Tensor._use_count",
    "Tensor._version", "TypedStorage._setitem", "_C.DisableTorchFunction",
    "_C.DisableTorchFunctionSubclass", "_C._DisableAutocast", "_C._DisableTorchDispatch",
    "_C._TorchDispatchModeKey.FAKE", "_C._dispatch_has_kernel_for_dispatch_key",
    "_C._dynamo.eval_frame.set_eval_frame", "_C._get_dispatch_mode",
    "_C._get_privateuse1_backend_name", "_C._get_torch_function_state",
    "_C._is_any_autocast_enabled", "_C._len_torch_dispatch_stack", "_C._len_torch_function_stack",
    "_C._nn._parse_to", "_C._set_torch_function_state", "_C._storage_Use_Count",
    "_C._swap_tensor_impl", "_has_compatible_shallow_copy_type", "_library.custom_ops.OPDEFS",
    "_neg_view", "_sobol_engine_draw", "_C._autograd._unsafe_set_version_counter",
    "nn.Module._apply", "nn.Module._call_impl", "nn.MultiheadAttention._reset_parameters",
    "nn.Transformer._reset_parameters", "nn.init._calculate_correct_fan",
    "nn.init._calculate_fan_in_and_fan_out", "nn.init._no_grad_trunc_normal_",
    "ops.aten.detach.default._op_dk", "overrides._get_current_function_mode_stack",
    "overrides._pop_mode", "overrides._push_mode", "utils._device._device_constructors",
    "utils._python_dispatch._disable_current_modes",
    "utils._python_dispatch._get_current_dispatch_mode_stack", "utils._python_dispatch._pop_mode",
    "utils._python_dispatch._push_mode", "_C._dynamo.eval_frame._FrameAction",
    "_C._dynamo.eval_frame._FrameExecStrategy", "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._get_dispatch_stack_at", "_C._dispatch_tls_is_dispatch_key_excluded",
    "_C._set_grad_enabled",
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

FSDP, DTENSOR = "torch.distributed.fsdp", "torch.distributed.tensor"

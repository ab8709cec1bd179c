"""Stand-ins for what Megatron needs of a GPU, so that its own constructors run without one.

The layers have the parameters and the attributes that the real ones set, and no forward pass. Those
of Transformer Engine follow its source from 2.9 to 2.21.
"""

import contextlib
import importlib.abc
import importlib.machinery
import sys
import types
from unittest.mock import MagicMock

import torch
from packaging.version import Version
from torch import nn

PACKAGES = ("transformer_engine", "transformer_engine_torch", "mamba_ssm", "fla", "grouped_gemm")


def pretend_to_have_a_gpu():
    """Enough to record a model that asks for CUDA. It must then be materialized on the CPU."""
    for module in (torch.cuda, torch.cuda.random):
        module._lazy_init = lambda: None
        module._lazy_call = lambda call, **_: call()
        module.current_device = lambda: 0
    torch.cuda.default_generators = (torch.Generator(),)
    torch.cuda.Stream = MagicMock
    torch._C._ensureCUDADeviceGuardSet()


def mark_as_split(tensor, dim):
    vars(tensor).update(tensor_model_parallel=True, partition_dim=dim, partition_stride=1)


class EngineModule(nn.Module):
    def get_extra_state(self):
        return torch.empty(0, dtype=torch.uint8)

    def set_tensor_parallel_group(self, group):
        self.tp_group = group


class EngineLinear(EngineModule):
    version = None

    def configure(self, inputs, outputs, options):
        self.tp_group, self.parallel_mode = options["tp_group"], options["parallel_mode"]
        self.tp_size = options["tp_size"] if self.tp_group is None else self.tp_group.size()
        self.in_features = inputs // (self.tp_size if self.parallel_mode == "row" else 1)
        self.out_features = outputs // (self.tp_size if self.parallel_mode == "column" else 1)
        self.use_bias, self.init_method = options["bias"], options["init_method"]
        self.like = {"device": options["device"], "dtype": options["params_dtype"]}
        self.fp8 = self.fp8_calibration = self.primary_weights_in_fp8 = False
        self.fp8_meta = {"fp8_checkpoint": False}

    def add_weights(self, suffix="", is_marked=True):
        weight = nn.Parameter(torch.empty(self.out_features, self.in_features, **self.like)[:])
        self.init_method(weight)
        weight = nn.Parameter(weight)
        bias = torch.Tensor().to(**self.like)
        if self.use_bias:
            bias = nn.Parameter(torch.zeros(self.out_features, **self.like))
        setattr(self, f"weight{suffix}", weight)
        setattr(self, f"bias{suffix}", bias)
        if is_marked:  # It does so whether or not the layer is split.
            mark_as_split(weight, 1 if self.parallel_mode == "row" else 0)
        if is_marked and self.use_bias and self.parallel_mode == "column":
            mark_as_split(bias, 0)


class Linear(EngineLinear):
    def __init__(self, in_features, out_features, **options):
        super().__init__()
        self.configure(in_features, out_features, options)
        self.add_weights()


class LayerNormLinear(EngineLinear):
    def __init__(self, in_features, out_features, normalization="LayerNorm", **options):
        super().__init__()
        self.configure(in_features, out_features, options)
        self.tp_rank = self.tp_group.rank()
        self.layer_norm_weight = nn.Parameter(torch.ones(in_features, **self.like))
        if normalization == "LayerNorm":
            self.layer_norm_bias = nn.Parameter(torch.zeros(in_features, **self.like))
        self.add_weights()


class GroupedLinear(EngineLinear):
    def __init__(self, num_gemms, in_features, out_features, **options):
        super().__init__()
        self.num_gemms = num_gemms
        self.single_grouped_weight = self.single_grouped_bias = False
        self.configure(in_features, out_features, options)
        for i in range(num_gemms):
            self.add_weights(i, is_marked=self.version < Version("2.13"))


class RMSNorm(EngineModule):
    def __init__(self, normalized_shape=None, hidden_size=None, device=None, **options):
        super().__init__()
        dtype = options.get("params_dtype", options.get("dtype"))
        size = hidden_size or normalized_shape
        self.weight = nn.Parameter(torch.ones(size, device=device, dtype=dtype))


class LayerNorm(RMSNorm):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.bias = nn.Parameter(torch.zeros_like(self.weight))


class DotProductAttention(EngineModule):
    def __init__(self, num_attention_heads, tp_size, softmax_type="vanilla", **options):
        super().__init__()
        self.tp_group, self.tp_size = options["tp_group"], tp_size
        self.softmax_type, self.softmax_offset = softmax_type, None
        if softmax_type == "learnable":
            heads = num_attention_heads // tp_size
            self.softmax_offset = nn.Parameter(torch.zeros(heads, device="cuda"))


class GatedNorm(nn.Module):
    def __init__(self, size, device=None, dtype=None, **options):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size, device=device, dtype=dtype))


class Empty(nn.Module):
    def __init__(self, *args, **kwargs):
        super().__init__()


class Permissive(types.ModuleType):
    """Has a class for each capitalized name, and a module that can be called for any other."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if name.lstrip("_")[0].isupper():
            made = type(name, (Empty,), {})
        else:
            made = importlib.import_module(f"{self.__name__}.{name}")
        setattr(self, name, made)
        return made

    def __call__(self, *args, **kwargs):
        return MagicMock()


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Permissive(spec.name)

    def exec_module(self, module):
        pass


def install(engine_version):
    """Call it before Megatron is imported."""
    sys.meta_path.insert(0, Finder())
    EngineLinear.version = Version(engine_version)
    importlib.import_module("transformer_engine").__version__ = engine_version
    layers = Linear, LayerNormLinear, GroupedLinear, RMSNorm, LayerNorm, DotProductAttention
    for layer in layers:
        setattr(importlib.import_module("transformer_engine.pytorch"), layer.__name__, layer)
    importlib.import_module("transformer_engine_torch").DType = MagicMock()
    state = MagicMock(AUTOCAST_DEPTH=0, **{"quantization_state.autocast_depth": 0})
    state.is_fp8_enabled.return_value = False
    for name in ("fp8", "quantization"):
        importlib.import_module(f"transformer_engine.pytorch.{name}").FP8GlobalStateManager = state
    offload = importlib.import_module("transformer_engine.pytorch.cpu_offload")
    offload.get_cpu_offload_context = lambda *_, **__: (contextlib.nullcontext(), None)
    importlib.import_module("mamba_ssm.ops.triton.layernorm_gated").RMSNorm = GatedNorm
    importlib.import_module("mamba_ssm").__version__ = "2.3.0"
    importlib.import_module("fla").__version__ = "0.5.0"

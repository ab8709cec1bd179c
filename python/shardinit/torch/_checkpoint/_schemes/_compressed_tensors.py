"""The layout of compressed-tensors, which llm-compressor writes: FP8, NVFP4 and grouped int4."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardinit.torch._checkpoint._encodings import (
    FP8_WITHOUT_BLOCKS,
    NVFP4,
    WHOLE,
    BlockScales,
    Encoding,
    Format,
    Quantized,
    TensorScale,
    UnquantizableError,
)
from shardinit.torch._checkpoint._safetensors import Stored
from shardinit.torch._checkpoint._schemes import _scheme
from shardinit.torch._checkpoint._schemes._scheme import Constant, Known, Layer, Options, Scheme

OPTIONS: Known = {
    **dict.fromkeys(("quant_method", "config_groups", "format", "ignore", "kv_cache_scheme")),
    **dict.fromkeys(("global_compression_ratio", "version")),
    "quantization_status": ("compressed",),
    "sparsity_config": ({},),
    "transform_config": ({},),
}
_GROUP_OPTIONS: Known = dict.fromkeys(("targets", "weights", "input_activations", "format"))
_NUMBER_OPTIONS: Known = {
    **dict.fromkeys(("num_bits", "type", "strategy", "group_size", "block_structure")),
    **dict.fromkeys(("observer", "observer_kwargs", "zp_dtype")),
    "symmetric": (True,),
    "dynamic": (False, True, "local"),
    "actorder": (False, "weight", "static"),  # These change the calibration, and not the layout.
    "scale_dtype": ("torch.float8_e4m3fn", "float8_e4m3fn"),
}


class _Kind(NamedTuple):
    """What a type of weights may be declared with."""

    formats: tuple[str, ...]
    strategies: tuple[str, ...]
    inputs: tuple[tuple[str, bool | str], ...]
    """Each strategy of activations of the same type, and whether they are dynamic."""


_KINDS = {
    "float8": _Kind(
        ("float-quantized", "naive-quantized"),
        ("tensor", "channel", "block"),
        (("tensor", False), ("tensor", True), ("token", True), ("group", True)),
    ),
    "float4": _Kind(("nvfp4-pack-quantized",), ("tensor_group",), (("tensor_group", "local"),)),
    "int4": _Kind(("pack-quantized",), ("group", "channel"), ()),
}


class _Numbers(NamedTuple):
    """How weights or activations are quantized."""

    type: str
    strategy: str
    dynamic: bool | str
    block: tuple[int, int]


class _Group(NamedTuple):
    weights: _Numbers
    inputs: _Numbers | None


class CompressedTensors(Scheme):
    def __init__(self, model: Any, declared: Options, is_for_language_model: bool) -> None:
        options = _scheme.check("quantization_config", declared, OPTIONS)
        groups = options.get("config_groups")
        if not isinstance(groups, Mapping) or not groups:
            raise UnquantizableError(f"config_groups must name groups of layers, not {groups!r}")
        self._groups: dict[str, _Group] = {}
        for name, fields in groups.items():
            group = _scheme.check(f"config_groups.{name}", fields, _GROUP_OPTIONS)
            checked = _group_of(f"config_groups.{name}", group, options.get("format"))
            for target in _scheme.names_in(group, "targets") or [""]:
                _check_target(model, target)
                self._groups[target] = checked
        # The library tries names before expressions, and classes last.
        in_order = sorted(self._groups, key=lambda name: (name == "Linear", "re:" in name, name))
        self._targets = {target: _matcher("targets", [target]) for target in in_order}
        self._ignored = _scheme.names_in(options, "ignore")
        self._is_ignored = _matcher("ignore", self._ignored)
        self._is_for_language_model = is_for_language_model
        self._float32 = _scheme.float32_modules(model)
        self._has_status = "quantization_status" in options
        self._scales_cache = "kv_cache_scheme" in options
        if self._scales_cache:
            cache = _numbers_of("kv_cache_scheme", options["kv_cache_scheme"])
            if cache[:3] != ("float8", "tensor", False):
                raise UnquantizableError("a kv_cache_scheme must be static float8 for a tensor")

    def _group_for(self, name: str) -> _Group | None:
        found = (t for t, matches in self._targets.items() if t == "Linear" or matches(name))
        return self._groups.get(next(found, ""))

    def _group_of_layer(self, layer: Layer) -> _Group | None:
        is_outside = self._is_for_language_model and not layer.is_in_language_model
        if is_outside or self._is_ignored(layer.name) or self._is_ignored(layer.path):
            return None
        return self._group_for(layer.name)

    def encoding_of(self, layer: Layer) -> Encoding | None:
        if (group := self._group_of_layer(layer)) is None:
            return None
        weights, scales = group.weights, BlockScales("weight_scale")
        if weights.type == "float4":
            whole = TensorScale("weight_global_scale", (1,), is_reciprocal=True)
            return Quantized(NVFP4, scales, whole, "weight_packed", torch.uint8)
        if weights.type == "int4":
            format = Format("int4", weights.block, layer.scale_dtype)
            return Quantized(format, scales, None, "weight_packed", torch.int32)
        if weights.strategy == "tensor":
            whole = TensorScale("weight_scale", (1,), layer.scale_dtype)
            return Quantized(FP8_WITHOUT_BLOCKS, tensor_scale=whole)
        return Quantized(Format("e4m3", weights.block, layer.scale_dtype), scales)

    def constants_of(self, layer: Layer, is_quantized: bool) -> list[Constant]:
        constants: list[Constant] = []
        parent, _, last = layer.name.rpartition(".")
        makes_keys = layer.is_in_language_model and last in ("k_proj", "qkv_proj", "kv_b_proj")
        if self._scales_cache and makes_keys:
            names = (f"{parent}.k_scale", f"{parent}.v_scale")
            constants += [_scheme.unit_scale(name, layer.scale_dtype, (1,)) for name in names]
        if not is_quantized or (group := self._group_of_layer(layer)) is None:
            return constants
        if group.weights.type == "int4":
            shape = Stored(f"{layer.name}.weight_shape", torch.int64, (2,))
            constants.append((shape, layer.weight.shape))
        if group.inputs and group.inputs.dynamic == "local":
            name = f"{layer.name}.input_global_scale"
            constants.append(_scheme.unit_scale(name, torch.float32, (1,)))
        elif group.inputs and not group.inputs.dynamic:
            name = f"{layer.name}.input_scale"
            constants.append(_scheme.unit_scale(name, layer.scale_dtype, (1,)))
        return constants

    def amendments(self, plain: Sequence[Layer]) -> dict[str, Any]:
        """Engines look for a layer by its name in the files, and transformers by its path."""
        names = []
        for layer in plain:
            if isinstance(layer.module, torch.nn.Linear):
                names += [layer.name, layer.path]
            elif not self._float32.search(f"{layer.path}.weight"):
                names.append(layer.name)
        missing = (name for name in names if self._group_for(name) and not self._is_ignored(name))
        status = {} if self._has_status else {"quantization_status": "compressed"}
        return status | _scheme.extended("ignore", self._ignored, missing)


def _matcher(field: str, patterns: list[str]) -> Callable[[str], bool]:
    """A pattern is a whole name, or "re:" and an expression for a name's start."""
    start = _scheme.any_of(field, (p.removeprefix("re:") for p in patterns if p.startswith("re:")))
    names = set(patterns)
    return lambda name: name in names or bool(start.match(name))


def _check_target(model: Any, target: str) -> None:
    """Only linear layers are quantized, so a target must not choose other modules."""
    is_class = re.fullmatch(r"[A-Z]\w*", target)
    matches = _matcher("targets", [target])
    tables = (
        path for path, module in model.named_modules() if isinstance(module, torch.nn.Embedding)
    )
    if target != "Linear" and (not target or is_class or any(map(matches, tables))):
        raise UnquantizableError(
            f"a group's targets must be 'Linear' or names of linear layers, not {target!r}"
        )


def _numbers_of(where: str, fields: object) -> _Numbers:
    options = _scheme.check(where, fields, _NUMBER_OPTIONS)
    kind, size = (
        f"{options.get('type', 'int')}{options.get('num_bits', 8)}",
        options.get("group_size"),
    )
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy, block = options.get("strategy", implied), (1, WHOLE)
    if strategy == "block":
        block = _scheme.block_in(options, "block_structure")
    elif strategy in ("group", "tensor_group"):
        if type(size) is not int or not 0 < size < 2**31:
            raise UnquantizableError(f"{where} needs a group_size such as 128, not {size!r}")
        block = (1, size)
    elif implied == "group":
        raise UnquantizableError(f"{where} has a group_size, so its strategy must be 'group'")
    if strategy == "tensor_group" and block != NVFP4.block:
        raise UnquantizableError(f"{where} has group_size={size}, and NVFP4's is 16")
    if "scale_dtype" in options and strategy != "tensor_group":
        raise UnquantizableError(f"{where} has a scale_dtype, which only NVFP4 takes")
    return _Numbers(kind, strategy, options.get("dynamic", False), block)


def _group_of(where: str, options: Options, models_format: object) -> _Group:
    weights = _numbers_of(f"{where}.weights", options.get("weights"))
    kind = _KINDS.get(weights.type)
    if kind is None or weights.strategy not in kind.strategies or weights.dynamic:
        written = "; ".join(f"{name} by {', '.join(k.strategies)}" for name, k in _KINDS.items())
        raise UnquantizableError(
            f"{where} has {'dynamic ' if weights.dynamic else ''}{weights.type} weights by "
            f"{weights.strategy}, and only these can be written: {written}"
        )
    formats = {"the group's": options.get("format", models_format)}
    if models_format not in (None, "mixed-precision"):
        formats["the model's"] = models_format
    for whose, format in formats.items():
        if format not in kind.formats:
            raise UnquantizableError(
                f"{where} has {weights.type} weights, so {whose} format must be "
                f"{kind.formats[0]!r}, not {format!r}"
            )
    if "input_activations" not in options:
        return _Group(weights, None)
    inputs = _numbers_of(f"{where}.input_activations", options["input_activations"])
    if inputs.type != weights.type or (inputs.strategy, inputs.dynamic) not in kind.inputs:
        raise UnquantizableError(
            f"{where} has {inputs.type} input_activations by {inputs.strategy} with "
            f"dynamic={inputs.dynamic!r}, which are not written beside {weights.type} weights"
        )
    return _Group(weights, inputs)

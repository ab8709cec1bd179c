"""The layout of NVIDIA's ModelOpt: FP8 and NVFP4, declared in config.json, in a file beside it, or
in both."""

import fnmatch
import json
from collections.abc import Mapping, Sequence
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
from shardinit.torch._checkpoint._schemes import _scheme
from shardinit.torch._checkpoint._schemes._scheme import Constant, Known, Layer, Options, Scheme

FILE = "hf_quant_config.json"


class _Algorithm(NamedTuple):
    encoding: Quantized
    has_input_scale: bool


_NVFP4 = Quantized(
    NVFP4, BlockScales("weight_scale"), TensorScale("weight_scale_2"), codes_dtype=torch.uint8
)
_BY_CHANNEL = Quantized(
    Format("e4m3", (1, WHOLE), torch.float32), BlockScales("weight_scale", is_vector=True)
)
_ALGORITHMS = {
    "FP8": _Algorithm(Quantized(FP8_WITHOUT_BLOCKS, None, TensorScale("weight_scale")), True),
    "FP8_PER_CHANNEL_PER_TOKEN": _Algorithm(_BY_CHANNEL, False),
    "NVFP4": _Algorithm(_NVFP4, True),
    "W4A16_NVFP4": _Algorithm(_NVFP4, False),
}
_SHARED_OPTIONS: Known = {"quant_algo": tuple(_ALGORITHMS), "group_size": (NVFP4.block[1],)}
_FILE_OPTIONS: Known = {**_SHARED_OPTIONS, "kv_cache_quant_algo": ("FP8",), "exclude_modules": None}
OPTIONS: Known = {
    **_SHARED_OPTIONS,
    **dict.fromkeys(("quant_method", "producer", "ignore", "config_groups")),
    "kv_cache_scheme": ("FP8", {"dynamic": False, "num_bits": 8, "type": "float"}),
}


class _Declaration(NamedTuple):
    quant_algo: str
    scales_cache: bool
    excluded: frozenset[str]


def is_declared_by(options: Options) -> bool:
    """Its earlier releases name no method."""
    method = options.get("quant_method")
    return method in ("modelopt", "modelopt_fp4") or (method is None and "quant_algo" in options)


class ModelOpt(Scheme):
    def __init__(self, model: Any, in_config: Options | None, in_file: Options | None) -> None:
        self._in_config, self._in_file = in_config, in_file
        declarations = []
        if in_file is not None:
            _scheme.check(FILE, in_file, dict.fromkeys(("producer", "quantization")))
            options = _scheme.check(FILE, in_file.get("quantization"), _FILE_OPTIONS)
            self._excluded = _scheme.names_in(options, "exclude_modules")
            declarations.append(self._declaration(FILE, options, "kv_cache_quant_algo"))
        if in_config is not None:
            options = _scheme.check("quantization_config", in_config, OPTIONS)
            self._excluded = _scheme.names_in(options, "ignore")
            declarations.append(
                self._declaration("quantization_config", options, "kv_cache_scheme")
            )
            _check_groups(options)
        self._declared = declarations[0]
        parts = ("quant_algo", "the cache's quantization", "the layers to spare")
        for part, first, last in zip(parts, declarations[0], declarations[-1], strict=True):
            if first != last:
                raise UnquantizableError(
                    f"{FILE} and quantization_config differ in {part}, and each engine reads one "
                    "of them: make them agree, or remove one"
                )
        self._algorithm = _ALGORITHMS[self._declared.quant_algo]
        self._wildcards = _scheme.any_of("ignore", map(fnmatch.translate, self._excluded))
        self._float32 = _scheme.float32_modules(model)

    def _declaration(self, where: str, options: Options, cache: str) -> _Declaration:
        if "quant_algo" not in options:
            raise UnquantizableError(f"{where} needs a quant_algo: {', '.join(_ALGORITHMS)}")
        return _Declaration(options["quant_algo"], cache in options, frozenset(self._excluded))

    def encoding_of(self, layer: Layer) -> Encoding | None:
        """Engines also take a pattern for a part of a name, such as a parent's."""
        if "vision_tower" in layer.name or "vision_model" in layer.name:  # as vLLM builds them
            return None
        names = (layer.name, layer.path)
        if any(self._wildcards.match(name) or self._has_listed_part(name) for name in names):
            return None
        return self._algorithm.encoding

    def _has_listed_part(self, name: str) -> bool:
        parts = name.split(".")
        spans = ((start, end) for end in range(1, len(parts) + 1) for start in range(end))
        return any(".".join(parts[start:end]) in self._declared.excluded for start, end in spans)

    def constants_of(self, layer: Layer, is_quantized: bool) -> list[Constant]:
        names = ["input_scale"] if is_quantized and self._algorithm.has_input_scale else []
        if self._declared.scales_cache and layer.is_in_language_model:
            for kind in "kv":
                if layer.name.endswith((f".{kind}_proj", ".qkv_proj")):
                    names.append(f"{kind}_scale")
        return [_scheme.unit_scale(f"{layer.name}.{name}", torch.float32) for name in names]

    def amendments(self, plain: Sequence[Layer]) -> dict[str, Any]:
        missing = (
            layer.name
            for layer in plain
            if not self._wildcards.match(layer.name)
            and (isinstance(layer.module, torch.nn.Linear) or not self._is_float32(layer))
        )
        lacks_method = self._in_config is not None and not self._in_config.get("quant_method")
        method = {"quant_method": "modelopt"} if lacks_method else {}
        return method | _scheme.extended("ignore", self._excluded, missing)

    def _is_float32(self, layer: Layer) -> bool:
        return bool(self._float32.search(f"{layer.path}.weight"))

    def files(self, amendments: Options) -> dict[str, bytes]:
        """Some engines read only this file, so it is written even where the source has none."""
        file = dict(self._in_file or self._file_from(self._in_config or {}))
        if self._algorithm.encoding is _NVFP4:  # vLLM needs every field, even a null.
            file["quantization"] = self._file_from({})["quantization"] | file["quantization"]
        if "ignore" in amendments:
            file["quantization"] = {**file["quantization"], "exclude_modules": amendments["ignore"]}
        return {FILE: (json.dumps(file, indent=4) + "\n").encode()}

    def _file_from(self, in_config: Options) -> Options:
        quantization = {
            "quant_algo": self._declared.quant_algo,
            "kv_cache_quant_algo": "FP8" if self._declared.scales_cache else None,
            **({"group_size": NVFP4.block[1]} if self._algorithm.encoding is _NVFP4 else {}),
            "exclude_modules": self._excluded,
        }
        producer = in_config.get("producer") or {"name": "modelopt"}
        return {"producer": producer, "quantization": quantization}


def _check_groups(options: Options) -> None:
    """config_groups restates quant_algo for readers of compressed-tensors, and must agree."""
    algorithm = options["quant_algo"]
    bits = 4 if _ALGORITHMS[algorithm].encoding is _NVFP4 else 8
    known: Known = {"num_bits": (bits,), "type": ("float",), "group_size": (NVFP4.block[1],)}
    known = {**known, "dynamic": None, "strategy": None}
    groups = options.get("config_groups", {})
    for name, fields in groups.items() if isinstance(groups, Mapping) else [("", groups)]:
        where = f"{algorithm}'s config_groups.{name}"
        parts: Known = {"weights": None, "input_activations": None, "targets": (["Linear"],)}
        group = _scheme.check(where, fields, parts)
        _scheme.check(f"{where}.weights", group.get("weights"), known)
        if _ALGORITHMS[algorithm].has_input_scale:
            if fields.get("input_activations", {}) is None:
                raise UnquantizableError(
                    f"{where} has no input_activations, and {algorithm} has scales for them: "
                    "declare them, or choose another quant_algo"
                )
            static = {**known, "dynamic": (False,)}
            _scheme.check(f"{where}.input_activations", group.get("input_activations", {}), static)

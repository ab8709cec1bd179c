"""transformers' own methods: "fp8", as DeepSeek and Mistral publish it, and gpt-oss's "mxfp4"."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardinit.torch._checkpoint import _families
from shardinit.torch._checkpoint._encodings import (
    FP8_WITHOUT_BLOCKS,
    MXFP4,
    BlockScales,
    Encoding,
    Format,
    Quantized,
    StackedMxfp4,
    TensorScale,
    UnquantizableError,
)
from shardinit.torch._checkpoint._schemes import _scheme
from shardinit.torch._checkpoint._schemes._scheme import Constant, Known, Layer, Options, Scheme

_MXFP4_OPTIONS: Known = {
    "quant_method": None,
    "modules_to_not_convert": None,
    "dequantize": (False,),
}
OPTIONS: Known = {
    **_MXFP4_OPTIONS,
    "weight_block_size": None,
    "ignored_layers": None,
    "activation_scheme": ("dynamic", "static"),
    "fmt": ("e4m3", "float8_e4m3fn"),
    "scale_fmt": ("float", "ue8m0"),
    "expert_dtype": ("fp8", "fp4"),
    "modules_to_convert": ([],),
    "is_checkpoint_fp8_serialized": (True,),
}
# transformers prefers the first of these lists, and vLLM the second.
_LISTS = ("modules_to_not_convert", "ignored_layers")


class Fp8(Scheme):
    def __init__(self, model: Any, declared: Options) -> None:
        from transformers.quantizers.base import get_keys_to_not_convert

        # DeepSeek's configs say beside the quantization whether their experts have four bits.
        experts = getattr(model.config, "expert_dtype", None)
        if experts and declared.get("expert_dtype") not in (None, experts):
            raise UnquantizableError(
                f"the config has expert_dtype={experts!r}, and its quantization_config has "
                f"{declared['expert_dtype']!r}: give both the same"
            )
        declared = {**declared, "expert_dtype": experts or declared.get("expert_dtype")}
        options = self._options = _scheme.check("quantization_config", declared, OPTIONS)
        self._lists = {name: _scheme.names_in(options, name) for name in _LISTS if name in options}
        field, listed = next(iter(self._lists.items()), (_LISTS[0], []))
        # Without a list, transformers spares any head, such as a classifier's.
        spared = (
            _with_models_names(model, listed) if self._lists else get_keys_to_not_convert(model)
        )
        self._is_listed = _matcher(field, spared)
        self._is_listed_expert = _matcher(field, listed)
        self._is_kept_wide = _matcher(field, list(model._keep_in_fp32_modules or ()))
        self._float32 = _scheme.float32_modules(model)
        self._is_static = options.get("activation_scheme") == "static"
        self._scales = _families.of(model.config).fp8_scales or "weight_scale_inv"
        self._dense, self._experts = self._encodings("weight_block_size" in declared)

    def _encodings(self, names_block: bool) -> tuple[Quantized, Quantized]:
        """Of the other layers and of the experts."""
        options = self._options
        has_powers_of_two = options.get("scale_fmt") == "ue8m0"
        has_fp4 = options.get("expert_dtype") == "fp4"
        if not names_block:
            raise UnquantizableError(
                "FP8 needs a weight_block_size, since readers assume different ones: give one such "
                "as [128, 128], or null for one scale in each tensor"
            )
        if has_fp4 and not has_powers_of_two:
            raise UnquantizableError("expert_dtype='fp4' is written only with scale_fmt='ue8m0'")
        if "weight_block_size" not in options:
            if has_powers_of_two:
                raise UnquantizableError("scale_fmt='ue8m0' needs a weight_block_size")
            whole = Quantized(FP8_WITHOUT_BLOCKS, tensor_scale=TensorScale("weight_scale_inv"))
            return whole, whole
        if self._is_static:
            raise UnquantizableError(
                "engines take activation_scheme='static' only with one scale in each tensor: set "
                "weight_block_size to null, or the scheme to 'dynamic'"
            )
        scale = torch.float8_e8m0fnu if has_powers_of_two else torch.float32
        blocks = Format("e4m3", _scheme.block_in(options, "weight_block_size"), scale)
        if has_fp4:
            scales = BlockScales("scale")
            return Quantized(blocks, scales), Quantized(MXFP4, scales, codes_dtype=torch.int8)
        encoding = Quantized(blocks, BlockScales(self._scales, torch.float32))
        return encoding, encoding

    def encoding_of(self, layer: Layer) -> Encoding | None:
        if self._is_listed(layer.path) or self._is_kept_wide(layer.path):
            return None
        if layer.is_expert:  # The model has one module for them, and the files a name for each.
            return None if self._is_listed_expert(layer.name) else self._experts
        return self._dense

    def constants_of(self, layer: Layer, is_quantized: bool) -> list[Constant]:
        if is_quantized and self._is_static:
            return [_scheme.unit_scale(f"{layer.name}.activation_scale", torch.float32)]
        return []

    def amendments(self, plain: Sequence[Layer]) -> dict[str, Any]:
        """Engines compare whole names, where transformers reads patterns."""
        named = [layer for layer in plain if not self._float32.search(f"{layer.path}.weight")]
        amendments: dict[str, Any] = {}
        if "activation_scheme" not in self._options:
            amendments["activation_scheme"] = "dynamic"
        # Without any list, every reader spares the head.
        if self._lists or not all(layer.is_head for layer in named):
            names = [_name_of_module(layer) for layer in named]
            for field, listed in (self._lists or {_LISTS[0]: []}).items():
                amendments |= _scheme.extended(field, listed, names)
        if len(self._lists) == 2:
            spared = {name for layer in plain for name in (layer.name, _name_of_module(layer))}
            if unknown := set(self._lists[_LISTS[1]]) - set(self._lists[_LISTS[0]]) - spared:
                raise UnquantizableError(
                    f"{min(unknown)!r} is in {_LISTS[1]} but not in {_LISTS[0]}, and each reader "
                    "takes one of them: give only one list"
                )
        return amendments


class Mxfp4(Scheme):
    def __init__(self, model: Any, declared: Options) -> None:
        from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

        options = _scheme.check("quantization_config", declared, _MXFP4_OPTIONS)
        self._is_listed = _matcher(_LISTS[0], _scheme.names_in(options, _LISTS[0]))
        self._kind = GptOssExperts
        if not any(isinstance(module, self._kind) for module in model.modules()):
            raise UnquantizableError(
                f"MXFP4 is written for gpt-oss's experts, and {type(model).__name__} has none"
            )

    def encoding_of(self, layer: Layer) -> Encoding | None:
        is_chosen = isinstance(layer.module, self._kind) and not self._is_listed(layer.path)
        if is_chosen and self._is_listed(layer.name):
            raise UnquantizableError(
                f"{_LISTS[0]} spares {layer.name!r}, and readers spare only whole modules: list "
                f"{layer.path!r}, or neither"
            )
        return StackedMxfp4() if is_chosen else None


def _matcher(field: str, patterns: list[str]) -> Callable[[str], bool]:
    """As transformers reads its list: an expression for a module or a parent, or a name's end."""
    start = _scheme.any_of(field, patterns, r"(?:(?<=\.)|(?=\.|$))")
    ends = tuple(patterns)
    return lambda path: bool(start.match(path)) or path.endswith(ends)


def _with_models_names(model: Any, names: list[str]) -> list[str]:
    """A list has the published names, which transformers translates like those of the weights."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    dotted = [f"{name}." for name in names]
    for conversion in get_model_conversion_mapping(model) if names else ():
        dotted = [conversion.rename_source_key(name)[0] for name in dotted]
    return [name.removesuffix(".") for name in dotted]


def _name_of_module(layer: Layer) -> str:
    """In the files. One name serves all the experts of a module."""
    parent, experts, _ = layer.name.rpartition(".experts.")
    return f"{parent}.experts" if layer.is_expert and experts else layer.name

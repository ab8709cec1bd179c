"""Reads a transformers config's quantization: which encoding, and for which parameters."""

import copy
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from shardinit import _rules
from shardinit._warnings import QuantizationWarning, warn
from shardinit.torch._checkpoint._encodings import BlockFp8, Encoding, Mxfp4, UnquantizableError

# Each option that we know, with the values that we can honour; None where that is any.
_COMMON_OPTIONS: dict[str, tuple[object, ...] | None] = {
    "quant_method": None,
    "modules_to_not_convert": None,
    "dequantize": (False,),
}
_FP8_OPTIONS: dict[str, tuple[object, ...] | None] = {
    **_COMMON_OPTIONS,
    "weight_block_size": None,
    "ignored_layers": None,
    "activation_scheme": ("dynamic",),
    "fmt": ("e4m3",),
    "scale_fmt": ("float", "ue8m0"),
    "expert_dtype": ("fp8",),
    "modules_to_convert": ([],),
    "is_checkpoint_fp8_serialized": (True,),
}
OPTIONS = frozenset(_FP8_OPTIONS)


class Scheme(NamedTuple):
    encoding: Encoding
    parameters: set[str]
    """By their names in the model, which may not be those in the files."""


def configs_with_quantization(config: Any) -> list[Any]:
    """A model with several parts may have it in the config of one."""
    found = [config] if getattr(config, "quantization_config", None) is not None else []
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            found += configs_with_quantization(part)
    return found


def scheme_of(model: Any) -> Scheme | None:
    if not (holders := configs_with_quantization(model.config)):
        return None
    if holders[0] is not model.config and holders[0] is not model.config.get_text_config(True):
        raise UnquantizableError(f"only the {type(holders[0]).__name__} has a quantization_config")
    asked = holders[0].quantization_config
    options = asked.to_dict() if hasattr(asked, "to_dict") else asked
    if not isinstance(options, Mapping):
        raise UnquantizableError(f"quantization_config must be a JSON object, not {asked!r}")
    method = options.get("quant_method")
    method = getattr(method, "value", method)
    if method == "fp8":
        return _fp8(model, options)
    if method == "mxfp4":
        return _mxfp4(model, options)
    raise UnquantizableError(
        f"the config's quant_method is {method!r}, and only 'fp8' and 'mxfp4' can be written"
    )


def _check(options: Mapping[str, Any], known: Mapping[str, tuple[object, ...] | None]) -> None:
    for name, value in options.items():
        allowed = known.get(name, ())
        if value is not None and allowed is not None and value not in allowed:
            raise UnquantizableError(f"quantization with {name}={value!r} cannot be written")
    for name in ("modules_to_not_convert", "ignored_layers"):
        patterns = options.get(name) or []
        try:
            if not isinstance(patterns, list):
                raise TypeError("it is not a list")
            for pattern in patterns:
                re.compile(pattern)
        except (TypeError, re.error) as error:
            raise UnquantizableError(f"{name} must list patterns of names, but {error}") from None


def _fp8(model: Any, options: Mapping[str, Any]) -> Scheme:
    from transformers import FineGrainedFP8Config
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    # DeepSeek's configs say beside the quantization whether their experts have four bits.
    _check({"expert_dtype": getattr(model.config, "expert_dtype", None), **options}, _FP8_OPTIONS)
    block = options.get("weight_block_size")
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if not is_pair or not all(type(size) is int and size > 0 for size in block or ()):
        raise UnquantizableError(
            f"FP8 is written with a weight_block_size such as [128, 128], not {block!r}"
        )

    # The loader decides which layers it expects in FP8, so we let it convert an empty model.
    given = {name: copy.deepcopy(value) for name, value in options.items() if value is not None}
    try:
        with torch.device("meta"):
            converted = type(model)(copy.deepcopy(model.config))
            FineGrainedFP8HfQuantizer(FineGrainedFP8Config(**given)).preprocess_model(converted)
    except Exception as error:
        cause = f"transformers cannot convert {type(model).__name__} to FP8 ({error})"
        raise UnquantizableError(cause) from error
    ours, expected = dict(model.named_parameters(remove_duplicate=False)), converted.state_dict()
    names = {name for name, tensor in expected.items() if tensor.dtype == torch.float8_e4m3fn}
    if odd := sorted(n for n in names if n not in ours or ours[n].shape != expected[n].shape):
        raise UnquantizableError(
            f"transformers expects {_rules.listed(odd, 3)} in FP8, and the model has no "
            "parameter of that name and shape"
        )
    rows, columns = options["weight_block_size"]
    return Scheme(BlockFp8(rows, columns, options.get("scale_fmt") == "ue8m0"), names)


def _mxfp4(model: Any, options: Mapping[str, Any]) -> Scheme:
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
    from transformers.quantizers.quantizers_utils import should_convert_module

    _check(options, _COMMON_OPTIONS)
    experts = [name for name, module in model.named_modules() if isinstance(module, GptOssExperts)]
    if not experts:
        raise UnquantizableError(
            f"MXFP4 is written for gpt-oss's experts, and {type(model).__name__} has none"
        )
    names = {
        f"{name}.{weight}"
        for name in experts
        if should_convert_module(name, options.get("modules_to_not_convert"))
        for weight in ("gate_up_proj", "down_proj")
    }
    return Scheme(Mxfp4(), names)


def warn_of_partial_blocks(encoding: Encoding, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """transformers takes a block's size from the number of scales, and not from the config."""
    if not isinstance(encoding, BlockFp8):
        return
    block = (encoding.rows, encoding.columns)
    partial = [
        name
        for name, shape in shapes.items()
        if any(size > side and size % side for size, side in zip(shape, block, strict=True))
    ]
    if partial:
        warn(
            QuantizationWarning,
            f"{_rules.listed(partial, 3)} end in a part of a {block[0]} x {block[1]} block. The "
            "format allows that, but where transformers dequantizes, as it does without a GPU, "
            "it fails on them or takes the wrong scales: for that use, choose sizes that are "
            "multiples of the block, or list these layers in modules_to_not_convert",
        )

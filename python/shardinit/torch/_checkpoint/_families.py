"""What is particular to a family of transformers models, in one table.

Engines read what a model's makers published, and `save_pretrained` does not always write that.
Each entry was compared with the loaders of vLLM and SGLang. A family without one needs none, or
has not been checked.
"""

import re
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from shardinit.torch._checkpoint._fields import FieldPath

State = dict[str, torch.Tensor]

_NOTHING: Mapping[str, Any] = MappingProxyType({})
_STACKED_EXPERTS = re.compile(r".*\.mlp\.experts\.(gate_up|down)_proj")


class Assumption(NamedTuple):
    """A field that only engines read, with the value that fits what transformers builds."""

    field: FieldPath
    value: Any
    twin: FieldPath | None = None
    """The field in which transformers takes the same value."""
    is_implied: bool = False
    """Whether engines take this value without the field. If not, a file that lacks it gains it."""


class Family(NamedTuple):
    """Patterns are regular expressions."""

    built_as: str | None = None
    """The model type in transformers, if the makers call it otherwise."""
    classes: Mapping[str, str] = _NOTHING
    """From the makers' `architectures` to the classes of transformers."""
    aliases: Mapping[str, str] = _NOTHING
    """From the makers' other names for a field to that in transformers."""
    renames: Mapping[str, str] = _NOTHING
    """From `save_pretrained`'s names to the makers', in this order."""
    stacks_experts: bool = False
    """Unless they are quantized, a layer's experts stay in two tensors."""
    transposes_experts: bool = False
    """Stacked experts are saved as (experts, inputs, outputs)."""
    dtypes: Mapping[str, torch.dtype | None] = _NOTHING
    """By the model's own names, where transformers builds another. None is the config's. Values
    are frozen, so no entry may round one."""
    token_tables: str | None = None
    """The buffers that give each token its experts, which the constructor leaves zero."""
    plain_layers: str | None = None
    """By the model's own names, those that engines never build quantized."""
    fp8_scales: str | None = None
    """What the method "fp8" calls the scales of blocks, if not as transformers does."""
    assumptions: Callable[[Any], list[Assumption]] = lambda config: []
    """Of a transformers config."""


def _fixed(*level: str, **values: object) -> list[Assumption]:
    """Choices that the makers' code has and transformers lacks."""
    return [Assumption((*level, name), value) for name, value in values.items()]


def _implied(**values: object) -> list[Assumption]:
    return [fixed._replace(is_implied=True) for fixed in _fixed(**values)]


def _needed(config: Any, *level: str, **defaults: object) -> list[Assumption]:
    """Engines fail without these. They decide no tensor, so any stated value may stay."""
    return _fixed(*level, **{name: getattr(config, name, own) for name, own in defaults.items()})


def _deepseek_v3(config: Any, *level: str) -> list[Assumption]:
    router = _fixed(*level, moe_layer_freq=1, topk_method="noaux_tc")
    return [*router, *_needed(config, *level, scoring_func="sigmoid")]


def _deepseek_v32(config: Any) -> list[Assumption]:
    """transformers has a list of the dense layers, and engines only their count."""
    kinds, stated = config.mlp_layer_types, config.first_k_dense_replace
    count = kinds.count("dense")
    if "dense" in kinds[count:]:
        raise ValueError(
            "the config's mlp_layer_types has a dense layer after a sparse one, and engines build "
            "the dense ones first: put them in that order"
        )
    agrees = count == min(stated, len(kinds))
    dense = Assumption(("first_k_dense_replace",), stated if agrees else count, is_implied=agrees)
    return [*_deepseek_v3(config), dense]


def _deepseek_v4(config: Any) -> list[Assumption]:
    """Where the config does not say how its experts are quantized, vLLM takes four bits."""
    options = getattr(config, "quantization_config", None) or {}
    experts = options.get("expert_dtype") or getattr(config, "expert_dtype", None) or "fp8"
    is_implied = experts == "fp4" or options.get("quant_method") != "fp8"
    return [
        *_fixed(topk_method="noaux_tc"),
        *_implied(n_shared_experts=1),
        Assumption(("expert_dtype",), experts, is_implied=is_implied),
    ]


def _kimi(config: Any) -> list[Assumption]:
    sizes = ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    twins = {f"vt_{name}": name for name in sizes}
    twins |= {f"init_pos_emb_{side}": f"pos_emb_{side}" for side in ("height", "width", "time")}
    part, vision = "vision_config", config.vision_config
    width = (part, "vt_hidden_size")
    return [
        *(
            Assumption((part, own), getattr(vision, twin), (part, twin))
            for own, twin in twins.items()
        ),
        Assumption(width, config.projection_hidden_size, ("projection_hidden_size",)),
        Assumption((part, "mm_hidden_size"), vision.hidden_size),
        Assumption((part, "text_hidden_size"), config.text_config.hidden_size),
        *_deepseek_v3(config.text_config, "text_config"),
    ]


def _mimo_layers(config: Any) -> list[Assumption]:
    values = {
        "hybrid_layer_pattern": [int(kind == "sliding_attention") for kind in config.layer_types],
        "moe_layer_freq": [int(kind == "sparse") for kind in config.mlp_layer_types],
        "swa_num_attention_heads": config.num_attention_heads,
        "swa_num_key_value_heads": 2 * config.num_key_value_heads,
        "swa_head_dim": config.head_dim,
        "swa_v_head_dim": config.v_head_dim,
        "add_swa_attention_sink_bias": True,
    }
    window = config.sliding_window - 1  # Engines count without the token itself.
    return [
        *_fixed(**values),
        *_implied(add_full_attention_sink_bias=False),
        *_needed(config, sliding_window_size=window),
        Assumption(("layernorm_epsilon",), config.rms_norm_eps, ("rms_norm_eps",)),
    ]


_DEEPSEEK_V3 = Family(assumptions=_deepseek_v3)
_DEEPSEEK_V32 = Family(
    aliases={"num_experts": "n_routed_experts"},
    plain_layers=r"\.weights_proj$",
    assumptions=_deepseek_v32,
)
_QWEN3_5 = Family(stacks_experts=True, dtypes={r"\.A_log$": torch.float32})

_FAMILIES = {
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V32,
    "deepseek_v4": Family(
        renames={
            r"^model\.": "",
            r"^embed_tokens\.": "embed.",
            r"^hc_head\.hc_": "hc_head_",
            r"\.attn\.norm\.": ".attn.kv_norm.",
        },
        dtypes={r"norm\.weight$": None},
        token_tables=r"\.tid2eid$",
        plain_layers=r"\.compressor\.(.*\.)?(kv|gate|weights)_proj$",
        fp8_scales="scale",
        assumptions=_deepseek_v4,
    ),
    "gemma3": Family(renames={r"^vision_tower\.(?!vision_model\.)": "vision_tower.vision_model."}),
    "glm_moe_dsa": _DEEPSEEK_V32,
    "gpt_oss": Family(aliases={"experts_per_token": "num_experts_per_tok"}),
    "kimi_k2": _DEEPSEEK_V3._replace(built_as="deepseek_v3"),
    "kimi_k25": Family(
        classes={"KimiK25ForConditionalGeneration": "Kimi_K25ForConditionalGeneration"},
        renames={
            r"^language_model\.model\.blocks\.": "language_model.model.layers.",
            r"^model\.mm_projector\.": "mm_projector.",
            r"^vision_tower\.encoder\.patch_embed\.": "vision_tower.patch_embed.",
        },
        assumptions=_kimi,
    ),
    "mimo_v2_flash": Family(assumptions=_mimo_layers),
    "minimax_m2": Family(
        dtypes={r"\.gate\.weight$|\.e_score_correction_bias$": torch.float32},
        assumptions=lambda config: [
            *_fixed(use_qk_norm=True, use_routing_bias=True),
            *_needed(config, scoring_func="sigmoid"),
            *_implied(shared_intermediate_size=0),
        ],
    ),
    "nemotron_h": Family(assumptions=lambda config: _implied(n_shared_experts=1)),
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_moe": Family(assumptions=lambda config: _implied(shared_expert_intermediate_size=0)),
    "qwen3_vl_moe": Family(transposes_experts=True),
}

_PREDICTION_FIELDS: Mapping[str, object] = {
    "num_nextn_predict_layers": 0, "mtp_num_hidden_layers": 0, "num_mtp_layers": 0,
    "n_mtp_layers": 0, "num_mtp_modules": 0, "use_mtp": False,
}  # fmt: skip
"""Those that declare layers for speculative decoding, each with its value for none."""


def named(model_type: object) -> Family:
    return _FAMILIES.get(str(model_type), Family())


def of(config: Any) -> Family:
    """A model that brings its own code has its makers' names already."""
    modules = (base.__module__ for base in type(config).__mro__)
    is_native = any(module.startswith("transformers.models.") for module in modules)
    return named(config.model_type) if is_native else Family()


def as_published(
    family: Family, state: State, as_saved: Callable[[State], State], is_quantized: bool
) -> State:
    """`as_saved` is what `save_pretrained` does to a state dict."""
    stacked = {}
    if family.transposes_experts or (family.stacks_experts and not is_quantized):
        stacked = {name: state[name] for name in filter(_STACKED_EXPERTS.fullmatch, state)}
    saved = as_saved({name: tensor for name, tensor in state.items() if name not in stacked})
    for name, tensor in stacked.items():
        if family.transposes_experts and tensor.shape[1] == tensor.shape[2]:
            raise ValueError(
                f"{name!r} has the shape {tuple(tensor.shape)}, and if it is square, transformers "
                "and the engines read it as each other's transpose: choose a hidden_size that is "
                "neither moe_intermediate_size nor twice that"
            )
        saved[name] = tensor.transpose(1, 2) if family.transposes_experts else tensor
    for pattern, replacement in family.renames.items():
        saved = {re.sub(pattern, replacement, name): tensor for name, tensor in saved.items()}
    return saved


def complete(model: Any) -> Any:
    """Gives a new model its makers' dtypes, and tables that spread the tokens over the experts."""
    family = of(model.config)
    if not family.dtypes and not family.token_tables:
        return model
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        for pattern, dtype in family.dtypes.items():
            if re.search(pattern, name):
                tensor.data = tensor.data.to(
                    torch.promote_types(dtype or model.config.dtype, model.config.dtype)
                )
        if family.token_tables and re.search(family.token_tables, name):
            in_turn = torch.arange(tensor.numel()) % model.config.n_routed_experts
            tensor.copy_(in_turn.view(tensor.shape))
    return model


def drop_prediction_layers(config: dict[str, Any], model: Any) -> None:
    """Takes them out of a config file's fields, unless the model has some."""
    if any(re.search(r"mtp|nextn|eh_proj", name) for name, _ in model.named_modules()):
        return
    for holder in (config, *(value for value in config.values() if isinstance(value, dict))):
        holder.update({name: none for name, none in _PREDICTION_FIELDS.items() if holder.get(name)})

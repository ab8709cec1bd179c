"""Small Megatron models of each kind. Import it after `gpu_libraries.install`, if that is used."""

# ruff: noqa: E402
import functools
import sys
import typing
import warnings

import torch
import torch.nn.functional as F

torch.jit.script = lambda function: function  # Megatron imports this, which PyTorch has dropped.
if sys.version_info < (3, 12):  # These are all that its newer releases need of 3.12.
    typing.override = lambda method: method
    warn = warnings.warn
    warnings.warn = lambda *args, skip_file_prefixes=(), **kwargs: warn(*args, **kwargs)

import megatron.core
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import experimental_attention_variant_module_specs as variants
from megatron.core.models.gpt import gpt_layer_specs as specs
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp

IS_OLD = megatron.core.__version__.startswith("0.16")
SIZES = {"num_layers": 4, "hidden_size": 32, "ffn_hidden_size": 48, "num_attention_heads": 4}
VOCABULARY = {"vocab_size": 64, "max_sequence_length": 16}
GATED = {"gated_linear_unit": True, "activation_func": F.silu}
EXPERTS = {**GATED, "num_moe_experts": 4, "moe_ffn_hidden_size": 24, "add_bias_linear": False}
SHARED = {"moe_shared_expert_intermediate_size": 40, "moe_shared_expert_gate": True}
MLA = {"q_lora_rank": 12, "kv_lora_rank": 8, "qk_head_dim": 8, "qk_pos_emb_head_dim": 4}
MLA |= {"v_head_dim": 8, "qk_layernorm": True, "rope_type": "rope", "add_bias_linear": False}
MAMBA = {"mamba_state_dim": 6, "mamba_head_dim": 4, "mamba_num_groups": 2}
DELTA = {"linear_key_head_dim": 4, "linear_value_head_dim": 6, "linear_conv_kernel_dim": 4}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_attention_freq": 2}


def stage_options(chunk):
    place = {"ignore_virtual": False, "vp_stage": chunk}
    return {
        "pre_process": parallel_state.is_pipeline_first_stage(**place),
        "post_process": parallel_state.is_pipeline_last_stage(**place),
        **VOCABULARY,
    }


def gpt(chunk, settings, *, engine=False, tied=False, **options):
    kind = MLATransformerConfig if "q_lora_rank" in options else TransformerConfig
    config = kind(**SIZES | options | settings)
    if config.experimental_attention_variant:
        spec = variants.get_transformer_block_with_experimental_attention_variant_spec(
            config, chunk
        )
    else:
        spec = specs.get_gpt_decoder_block_spec(config, engine, vp_stage=chunk)
    if config.multi_latent_attention and not engine:
        for layer in spec.layer_specs:  # Megatron's own attention does not take MLA's arguments.
            layer.submodules.self_attention.submodules.core_attention = IdentityOp
    more = {"share_embeddings_and_output_weights": tied, "vp_stage": chunk}
    if config.mtp_num_layers:
        more["mtp_block_spec"] = specs.get_gpt_mtp_block_spec(config, spec, engine, vp_stage=chunk)
    return GPTModel(config, spec, **stage_options(chunk), **more)


def hybrid(chunk, settings, *, pattern, **options):
    config = TransformerConfig(**SIZES | MAMBA | options | settings)
    more = {"share_embeddings_and_output_weights": True, **stage_options(chunk)}
    if IS_OLD:
        from megatron.core.models.mamba import MambaModel
        from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec

        return MambaModel(config, mamba_stack_spec, hybrid_override_pattern=pattern, **more)
    from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec
    from megatron.core.models.hybrid.hybrid_model import HybridModel

    stages = config.pipeline_model_parallel_size
    length = len(pattern) // stages // (config.virtual_pipeline_model_parallel_size or 1)
    pattern = "|".join(pattern[at : at + length] for at in range(0, len(pattern), length))
    more |= {"hybrid_layer_pattern": pattern, "vp_stage": chunk}
    return HybridModel(config, hybrid_stack_spec, **more)


def kind(make, **options):
    return functools.partial(make, **options)


BFLOAT16 = {"bf16": True, "params_dtype": torch.bfloat16}
OWN_LAYERS = {
    "dense": kind(gpt, **GATED, num_query_groups=2, softmax_type="learnable"),
    "shared embeddings": kind(gpt, tied=True, embedding_init_method_std=0.5, **BFLOAT16),
    "experts": kind(gpt, **EXPERTS, **SHARED, moe_layer_freq=[0, 1, 0, 1]),
}
ENGINE_LAYERS = {
    "dense": kind(gpt, engine=True, tied=True, **GATED, softmax_type="learnable", **BFLOAT16),
    "experts": kind(gpt, engine=True, **EXPERTS, **SHARED, moe_layer_freq=[0, 1, 0, 1]),
    "grouped experts": kind(gpt, engine=True, **EXPERTS, moe_grouped_gemm=True),
    "MLA": kind(gpt, engine=True, **MLA),
    "multi-token prediction": kind(gpt, engine=True, mtp_num_layers=1),
    "Mamba": kind(hybrid, pattern="M*-M"),
    "Mamba with experts": kind(hybrid, pattern="MEME", **EXPERTS, moe_grouped_gemm=True),
    "gated delta net": kind(
        gpt, **GATED, **DELTA, experimental_attention_variant="gated_delta_net"
    ),
}
# Each release fails to build the other of these two without Transformer Engine.
if not IS_OLD:
    OWN_LAYERS["MLA"] = kind(gpt, **MLA)
else:
    OWN_LAYERS["multi-token prediction"] = kind(gpt, mtp_num_layers=1)
    ENGINE_LAYERS["GroupedMLP"] = kind(gpt, **EXPERTS, moe_grouped_gemm=True)

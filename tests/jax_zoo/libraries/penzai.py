"""Penzai: every transformer builder, with its layers unrolled and stacked."""

import dataclasses

import jax.numpy as jnp
from jax_zoo import sizes
from jax_zoo.model import Model
from penzai import pz
from penzai.models.transformer.variants import gpt_neox, llamalike_common

TITLE = "Penzai"
DISTRIBUTION = "penzai"

# Penzai reads sizes from checkpoints, so these are the census's own, for 7 billion parameters.
SIZES = {
    "embedding_dim": 4096,
    "projection_dim": 128,
    "num_decoder_blocks": 32,
    "vocab_size": 32000,
}
BUILDERS = {
    "llamalike": (
        llamalike_common.build_llamalike_transformer,
        llamalike_common.LlamalikeTransformerConfig(
            **SIZES,
            mlp_hidden_dim=14336,
            num_kv_heads=8,
            query_head_multiplier=4,
            mlp_variant="swiglu",
            tie_embedder_and_logits=False,
        ),
    ),
    "gpt_neox": (
        gpt_neox.build_gpt_neox_transformer,
        gpt_neox.GPTNeoXTransformerConfig(
            **SIZES,
            mlp_hidden_dim=16384,
            num_attention_heads=32,
            activation_fn="gelu_exact",
            rope_subset_size=8,
            rope_wavelength=10000,
            layernorm_epsilon=1e-5,
            parameter_dtype=jnp.float32,
            activation_dtype=jnp.float32,
        ),
    ),
}


def architectures():
    return dict.fromkeys(f"{name}-{form}" for name in BUILDERS for form in ("unrolled", "stacked"))


def weights(built):
    _, parameters = pz.unbind_params(built)
    return {parameter.label: parameter.value for parameter in parameters}


def model(name, size):
    builder, form = name.split("-")
    build, config = BUILDERS[builder]
    config = dataclasses.replace(config, use_layer_stack=form == "stacked")
    config = sizes.shrunk(config, size.limits(scanned=config.use_layer_stack))
    return Model(lambda key: build(config, init_base_rng=key), weights, eager=True)

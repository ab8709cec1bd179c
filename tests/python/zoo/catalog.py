"""The architectures of the census. Each library has one rule, and no model is chosen by name."""

import contextlib
import copy
import functools
import inspect
import re
from collections import defaultdict

import torch
from torch import nn

# A family's smallest model has the first of these in its name, and then the least numbers.
SIZE_WORDS = r"zepto atto femto pico nano xxs xxtiny tiny _ti|_t$|_t_ 0_?25 0_?5 xs mini small|_s$"

# By what a configuration's field is called: the most that it may be.
LIMITS = {
    r"(num|n)_.*(layers?|blocks?)$|_layers$|^depth$": 2,
    r"vocab_size$|^num_classes$": 256,
    r"max_.*positions?(_embeddings)?$|^n_positions$": 128,
    r"(intermediate|ffn|ff|mlp|inner)_?(hidden_)?(size|dim)|^d_(ff|inner)$|feedforward": 96,
    r"^(num|n)_.*experts$": 8,
    r"experts_per_tok|top_k$": 2,
}
WIDTHS = r"^(hidden_size|d_model|n_embd|embed_dim|dim|hidden_dim|projection_dim)$"
HEADS = r"(num|n)_.*heads?$|_heads$"


def smallest_of_each_family(names, family_of):
    families = defaultdict(list)
    for name in names:
        families[family_of(name)].append(name)

    def rank(name):
        words = SIZE_WORDS.split()
        size = next((i for i, word in enumerate(words) if re.search(word, name)), len(words))
        return size, [int(number) for number in re.findall(r"\d+", name)]

    return [min(members, key=rank) for members in families.values()]


def shrunk(fields, narrow):
    """Smaller values for a configuration's fields. `narrow` also cuts widths and heads."""
    changes = {}
    limits = LIMITS | ({WIDTHS: 64, HEADS: 4, r"head_dim$": 16} if narrow else {})
    for name, value in fields.items():
        limit = next((most for pattern, most in limits.items() if re.search(pattern, name)), None)
        if type(value) is int and limit is not None and value > limit:
            changes[name] = limit
        elif name.endswith("_token_id") and type(value) is int and value >= 256:
            changes[name] = 1
        elif name == "depths" and isinstance(value, list | tuple):
            changes[name] = [1] * len(value)
    return changes


def shrink_config(config, narrow):
    import transformers

    fields = dict(vars(config))
    for name, value in shrunk(fields, narrow).items():
        with contextlib.suppress(Exception):  # Some fields are derived, or checked one by one.
            setattr(config, name, value)
    for value in fields.values():
        if isinstance(value, transformers.PretrainedConfig):
            shrink_config(value, narrow)
    return config


def transformers_models():
    """Every model type, with the first of these heads that it has."""
    import transformers
    from transformers.models.auto import modeling_auto as auto

    mappings = (
        auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
        auto.MODEL_MAPPING_NAMES,
    )

    def builders(kind):
        name = next(mapping[kind] for mapping in mappings if kind in mapping)
        model = getattr(transformers, name if isinstance(name, str) else name[0])
        for narrow in (True, False):
            config = shrink_config(model.config_class(), narrow)
            yield lambda config=config: model(copy.deepcopy(config))

    kinds = sorted({kind for mapping in mappings for kind in mapping})
    return {kind: functools.partial(builders, kind) for kind in kinds}


def timm_models():
    """The smallest model of each source file."""
    import timm

    names = smallest_of_each_family(
        timm.list_models(), lambda name: timm.models.model_entrypoint(name).__module__
    )
    return {name: lambda n=name: [lambda: timm.create_model(n, num_classes=10)] for name in names}


def torchvision_models():
    """The smallest model of each source file."""
    from torchvision import models

    def builders(name):
        builder = models.get_model_builder(name)
        takes = inspect.signature(builder).parameters
        return [
            lambda: builder(**({"weights_backbone": None} if "weights_backbone" in takes else {}))
        ]

    names = smallest_of_each_family(
        models.list_models(), lambda name: models.get_model_builder(name).__module__
    )
    return {name: functools.partial(builders, name) for name in names}


def diffusers_models():
    """Every model class."""
    import diffusers

    def builders(name):
        model = getattr(diffusers, name)
        defaults = {
            p.name: p.default for p in inspect.signature(model.__init__).parameters.values()
        }
        thin = {}
        for field, value in defaults.items():
            if field.endswith("block_out_channels") and isinstance(value, list | tuple):
                thin[field] = type(value)([32] * len(value))
        for narrow in (True, False):
            yield lambda narrow=narrow: model(**shrunk(defaults, narrow), **thin)

    return {
        name: functools.partial(builders, name)
        for name in sorted(dir(diffusers.models))
        if name in dir(diffusers) and re.search("Model|Autoencoder|Transformer|Adapter", name)
        if not name.startswith(("Flax", "Multi")) and name not in ("ModelMixin", "AutoModel")
    }


def torch_nn_models():
    """Every class that holds a tensor, and every reparametrization of a linear layer."""
    given = {"kernel_size": 3, "num_heads": 4, "nhead": 4, "num_groups": 4, "num_layers": 2}
    given |= {"cutoffs": [8, 16], "d_model": 32, "dim_feedforward": 48}

    def build(kind):
        layers = {
            "encoder_layer": lambda: nn.TransformerEncoderLayer(32, 4, 48, batch_first=True),
            "decoder_layer": lambda: nn.TransformerDecoderLayer(32, 4, 48),
        }
        if issubclass(kind, nn.RNNBase):
            return kind(32, 32, 2)
        return kind(
            **{
                name: layers[name]() if name in layers else given.get(name, 32)
                for name, each in inspect.signature(kind).parameters.items()
                if name in given
                or (each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD)
            }
        )

    def holds_tensors(kind):
        with contextlib.suppress(Exception), torch.device("meta"):
            return bool(build(kind).state_dict())
        return False

    found = {
        name: functools.partial(build, kind)
        for name, kind in vars(nn).items()
        if inspect.isclass(kind) and issubclass(kind, nn.Module) and not name.startswith("Lazy")
        if holds_tensors(kind)
    }
    for home in (nn.utils, nn.utils.parametrizations):
        for name in ("weight_norm", "spectral_norm", "orthogonal"):
            if (wrap := getattr(home, name, None)) is not None:
                label = f"{home.__name__.removeprefix('torch.nn.')}.{name}"
                found[label] = lambda wrap=wrap: wrap(nn.Linear(32, 48))
    return {name: lambda build=build: [build] for name, build in found.items()}


def small_llama(**options):
    import transformers

    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | options))


def peft_models():
    """Every method, on a small Llama."""
    import peft

    wanted = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj"]}
    wanted |= {"num_virtual_tokens": 8, "encoder_hidden_size": 32, "total_step": 10}
    wanted |= {"adapter_len": 4, "adapter_layers": 1, "feedforward_modules": []}
    wanted |= {"token_indices": [1, 2], "vector_length": 16, "block_size": 16}
    wanted |= {"cpt_token_ids": [1, 2, 3, 4], "cpt_tokens_type_mask": [1, 2, 3, 4]}

    def builders(kind):
        takes = inspect.signature(kind).parameters
        options = {name: value for name, value in wanted.items() if name in takes}
        for chosen in (options, {k: v for k, v in options.items() if k != "target_modules"}):
            yield lambda o=chosen: peft.get_peft_model(small_llama(), kind(**copy.deepcopy(o)))

    return {
        method.value.lower(): functools.partial(builders, kind)
        for method, kind in sorted(peft.PEFT_TYPE_TO_CONFIG_MAPPING.items())
    }


LIBRARIES = {
    "torch.nn": torch_nn_models,
    "peft": peft_models,
    "torchvision": torchvision_models,
    "timm": timm_models,
    "diffusers": diffusers_models,
    "transformers": transformers_models,
}


@functools.cache
def models_of(library):
    """By name, a function that gives ways to build the model, from the smallest up."""
    return LIBRARIES[library]()

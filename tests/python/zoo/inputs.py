"""Tiny inputs that a model may accept. Each library has its rules, and no model is named."""

import inspect
import itertools

import torch

TOKENS = 8
LARGEST_IMAGE = 384


def tokens(*shape):
    return torch.randint(3, 16, shape)


def parameters_of(model):
    """The names of `forward`'s parameters, and those among them that have no default."""
    found = inspect.signature(model.forward).parameters.values()
    named = [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each.name for each in named if each.default is each.empty]
    return [each.name for each in named], required


def field(configs, names, default):
    """The first of these fields that one of the configurations has as a size."""
    for config, name in itertools.product(configs, names.split()):
        value = getattr(config, name, None)
        value = value[0] if isinstance(value, list | tuple) and value else value
        if type(value) is int and value > 0:
            return value
    return default


def torch_nn_inputs(model):
    _, required = parameters_of(model)
    for shape in ((2, 32), (2, 32, 32), (2, 32, 4, 4), (2, 32, 4, 4, 4)):
        yield {name: tokens(2) if "target" in name else torch.randn(shape) for name in required}
    yield {name: tokens(2, TOKENS) for name in required}


def peft_inputs(model):
    text = tokens(2, TOKENS)
    yield {"input_ids": text, "labels": text}


def timm_inputs(model):
    _, required = parameters_of(model)
    channels, *size = model.pretrained_cfg["input_size"]
    yield {required[0]: torch.randn(2, channels, 32, 32)}
    yield {required[0]: torch.randn(2, channels, 64, 64)}
    if max(size) <= LARGEST_IMAGE:
        yield {required[0]: torch.randn(1, channels, *size)}


def torchvision_inputs(model):
    names, required = parameters_of(model)
    for shape in ((2, 3, 32, 32), (2, 3, 64, 64), (2, 3, 4, 32, 32), (1, 3, 128, 128)):
        yield {name: torch.randn(shape) for name in required if "targets" not in names}
    if "targets" in names:
        boxes = {"boxes": torch.tensor([[4.0, 4, 20, 20]]), "labels": torch.tensor([1])}
        yield {required[0]: list(torch.rand(2, 3, 32, 32)), "targets": [boxes, boxes]}
    else:
        yield {name: torch.randn(1, 3, 224, 224) for name in required}


def diffusers_inputs(model):
    names, required = parameters_of(model)
    if not names:
        return

    def size(fields, default):
        return field([model.config], fields, default)

    channels = size("in_channels input_channels audio_channels in_dim", 3)
    text_width = size(
        "caption_channels joint_attention_dim text_embed_dim text_dim cap_feat_dim "
        "cross_attention_input_dim cross_attention_dim",
        32,
    )
    axes = len(model.config.get("axes_dims_rope") or range(3))
    conditions = {
        "timestep": torch.tensor([3]),
        "encoder_hidden_states": torch.randn(1, TOKENS, text_width),
        "pooled_projections": torch.randn(1, size("pooled_projection_dim", 32)),
        "img_ids": torch.zeros(16, axes),
        "txt_ids": torch.zeros(TOKENS, axes),
    }
    extras = {
        "encoder_attention_mask": torch.ones(1, TOKENS),
        "controlnet_cond": torch.randn(1, 3, 128, 128),
        "class_labels": torch.tensor([1]),
        "guidance": torch.tensor([1.0]),
        "added_cond_kwargs": {"resolution": torch.ones(1, 2), "aspect_ratio": torch.ones(1, 1)},
    }
    usual = {name: value for name, value in conditions.items() if name in names}
    usual |= {name: value for name, value in extras.items() if name in required}
    full = usual | {name: value for name, value in extras.items() if name in names}
    shapes = (
        (1, channels, 16, 16),
        (1, channels, 1, 16, 16),
        (1, 16, channels),
        (1, 1, channels, 16, 16),
        (1, channels, 32, 32),
        (1, channels, 1, 32, 32),
        (1, channels, 5, 32, 32),
        (1, channels, 256),
        (1, channels, 4096),
    )
    for others in [usual] if len(usual) == len(full) else [usual, full]:
        for shape in shapes:
            yield others | {names[0]: torch.randn(shape)}


def transformers_inputs(model):
    names, _ = parameters_of(model)
    parts = (getattr(model.config, name, None) for name in model.config.sub_configs)
    configs = [getattr(model.config, "vision_config", None), model.config, *parts]

    def size(fields, default):
        return field(configs, fields, default)

    def taken(given):
        return {name: value for name, value in given.items() if name in names}

    def media():
        channels, side = size("num_channels", 3), size("image_size", 224)
        small_side = 2 * max(32, size("patch_size", 0))
        images = [(2, channels, small_side, small_side)]
        if side <= LARGEST_IMAGE:
            images += [(1, channels, side, side), (1, size("num_frames", 2), channels, side, side)]
        for shape in images:
            image = torch.randn(shape)
            yield {"pixel_values" if "pixel_values" in names else "pixel_values_videos": image}
        yield {"input_values": torch.randn(2, 4000)}
        yield {"input_values": torch.randn(2, 1, 2000)}
        bins = size("feature_projection_input_dim num_mel_bins input_feat_per_channel", 80)
        for shape in ((2, 64, bins), (2, bins, 2 * size("max_source_positions", 32))):
            yield {"input_features": torch.randn(shape)}
        series = (2, size("context_length", 32), size("num_input_channels", 1))
        yield {"past_values": torch.randn(series)}

    def text(batch):
        given = {"input_ids": tokens(batch, TOKENS)}
        given["attention_mask"] = torch.ones(batch, TOKENS, dtype=torch.long)
        return taken(given) if "input_ids" in names else {}

    def options(batch):
        given = {"use_cache": False, "interpolate_pos_encoding": True}
        return taken(given | {"decoder_input_ids": tokens(batch, TOKENS)})

    # Text comes first, since it is cheapest. A model that needs more says so at once.
    if "input_ids" in names:
        yield text(2) | options(2)
    for given in filter(None, map(taken, media())):
        batch = len(next(iter(given.values())))
        yield given | text(batch) | options(batch)
    if "grid_thw" in names:
        patch = size("in_channels", 3) * size("temporal_patch_size", 1) * size("patch_size", 1) ** 2
        yield {names[0]: torch.randn(16, patch), "grid_thw": torch.tensor([[1, 4, 4]])}
    yield model.dummy_inputs
    if "inputs_embeds" in names:
        yield {"inputs_embeds": torch.randn(2, TOKENS, size("hidden_size", 64))}


LIBRARIES = {
    "torch.nn": torch_nn_inputs,
    "peft": peft_inputs,
    "torchvision": torchvision_inputs,
    "timm": timm_inputs,
    "diffusers": diffusers_inputs,
    "transformers": transformers_inputs,
}
"""By library, a function of a model that yields keyword arguments to try, the likeliest first."""

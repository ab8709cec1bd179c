"""Refuses Transformer Engine's FP8 and FP4 parameters.

Its constructors hand each weight to C++, where a recorded one has no values. And a weight that we
wrote in their place would have neither the format nor the scales that the layer reads.
"""

from torch.nn import Module

from shardinit.torch._model import _megatron

_LAYER_FLAGS = ("primary_weights_in_fp8", "_with_quantized_weight")
_MEGATRON_OPTIONS = ("fp8_param", "fp4_param")


def refuse_quantized(module: Module) -> None:
    """Megatron's config stops every rank, and so a stage whose own layers stay in bfloat16 too."""
    attributes = vars(module)
    causes = [flag for flag in _LAYER_FLAGS if attributes.get(flag) is True]
    if "config" in attributes and _megatron.is_megatrons(module):
        causes += [name for name in _MEGATRON_OPTIONS if getattr(attributes["config"], name, False)]
    if causes:
        raise NotImplementedError(
            f"{type(module).__name__} has {causes[0]} set, and Transformer Engine's FP8 and FP4 "
            "parameters cannot be initialized: build the model without fp8_param, fp4_param and "
            "quantized_model_init, and load its state_dict into the quantized one"
        )

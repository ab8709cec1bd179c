"""Applies a model's scheme to its saved tensors: which are quantized, and how the config says so.

A scheme chooses among layers. Whatever it says, the output head and the gates that route among
experts stay plain, since engines build them so.
"""

import dataclasses
import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardinit import _rules
from shardinit._warnings import QuantizationWarning, warn
from shardinit.torch._checkpoint import _families, _fields
from shardinit.torch._checkpoint._encodings import (
    NVFP4,
    Encoding,
    Quantized,
    UnquantizableError,
    Unquantized,
    WithConstants,
)
from shardinit.torch._checkpoint._safetensors import Stored
from shardinit.torch._checkpoint._schemes._declarations import Declared
from shardinit.torch._checkpoint._schemes._scheme import Layer, Scheme
from shardinit.torch._checkpoint._source import CONFIG

_GATES = ("gate", "router", "shared_expert_gate")
# Engines make one layer of each of these groups.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"), ("wq_a", "wkv"),
    ("q_a_proj", "kv_a_proj_with_mqa"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"),
)  # fmt: skip
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")


class Saved(NamedTuple):
    tensor: Stored
    sources: list[str]
    """The model's names for the tensors that it is made of."""
    is_one_stretch: Callable[[], bool]
    """Whether it has consecutive elements of one of those, in their order."""


def apply(
    model: Any, declared: Declared, saved: Sequence[Saved], config_files: dict[str, bytes]
) -> tuple[dict[str, Encoding], dict[str, bytes]]:
    """Each saved tensor's encoding, and the config's files as they must be for those."""
    scheme, layers = declared.scheme, _Layers(model)
    chosen: dict[Layer, Encoding | None] = {}
    layer_of: dict[str, Layer] = {}
    checked = set()
    for entry in saved:
        found = {source: layers.of(source, entry) for source in entry.sources}
        own = {layer: layers.choose(scheme, layer) for layer in found.values() if layer}
        of_sources = {source: layer and own[layer] for source, layer in found.items()}
        # A library saves all the experts of a module alike, so the first stands for the others.
        kind = _EXPERT_NUMBER.sub("", entry.tensor.name), entry.tensor.shape, *of_sources.items()
        if kind not in checked:
            _check_whole(entry, of_sources)
            checked.add(kind)
        chosen |= own
        if own:
            layer_of[entry.tensor.name] = next(iter(own))
    if not any(chosen.values()):
        raise UnquantizableError(
            f"the config's quantization would change no layer of this {type(model).__name__}, "
            "which has no nn.Linear and no experts but those that it spares"
        )
    _check_experts(chosen)
    _warn_of_partial_blocks(chosen)
    _warn_of_unlike_fused_layers(chosen)
    chosen |= _with_peers(chosen)

    encodings: dict[str, Encoding] = {entry.tensor.name: Unquantized() for entry in saved}
    for name, layer in layer_of.items():
        encoding = chosen[layer] or Unquantized()
        constants = tuple(scheme.constants_of(layer, chosen[layer] is not None))
        encodings[name] = WithConstants(encoding, constants) if constants else encoding
    amendments = scheme.amendments([layer for layer in chosen if chosen[layer] is None])
    files = config_files | scheme.files(amendments)
    if amendments and declared.path:
        config = json.loads(files[CONFIG])
        for name, value in amendments.items():
            _fields.put(config, (*declared.path, name), value)
        files[CONFIG] = _fields.as_json(config)
    return encodings, files


class _Layers:
    """Says which of a model's tensors are the weights of layers."""

    def __init__(self, model: Any) -> None:
        from transformers import PreTrainedModel

        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._plain = _families.of(model.config).plain_layers
        self._head = model.get_output_embeddings()
        text = model.config.get_text_config(True)
        self._is_text = {
            path: type(module.config) is type(text)
            for path, module in self._modules.items()
            if isinstance(module, PreTrainedModel)
        }

    def of(self, source: str, saved: Saved) -> Layer | None:
        path, _, attribute = source.rpartition(".")
        module = self._modules.get(path)
        weight = getattr(module, attribute, None)
        if module is None or weight is None or isinstance(module, torch.nn.Embedding):
            return None
        is_stack = path.endswith(".experts") and weight.ndim == 3
        if not is_stack and (attribute != "weight" or weight.ndim != 2):
            return None
        is_head, model = module is self._head, path
        is_tied_head = is_head and len(saved.sources) > 1
        name = path if is_tied_head else saved.tensor.name.removesuffix(".weight")
        while model not in self._is_text:
            model = model.rpartition(".")[0]
        return Layer(name, path, module, saved.tensor, is_head, self._is_text[model])

    def choose(self, scheme: Scheme, layer: Layer) -> Encoding | None:
        """A subclass of Linear may compute something else, so readers replace none, but for
        DeepSeek's grouped one."""
        parent, _, last = layer.path.rpartition(".")
        is_gate = last in _GATES and hasattr(self._modules[parent], "experts")
        kind = type(layer.module)
        is_linear = kind is torch.nn.Linear or "GroupedLinear" in kind.__name__
        if layer.is_head or is_gate or not (is_linear or layer.is_expert):
            return None
        if self._plain and re.search(self._plain, layer.path):
            return None
        return scheme.encoding_of(layer)


def _check_whole(saved: Saved, encodings: Mapping[str, Encoding | None]) -> None:
    """That a saved tensor can be quantized as its sources are to be."""
    name, quantized = saved.tensor.name, [source for source in encodings if encodings[source]]
    if not quantized:
        return
    encoding, listed = encodings[quantized[0]], _rules.listed(quantized, 3)
    if others := [source for source in encodings if encodings[source] != encoding]:
        raise UnquantizableError(
            f"{name!r} holds both {listed}, which the config quantizes, and "
            f"{_rules.listed(others, 3)}, which it does not: spare the former in its list"
        )
    assert encoding is not None
    encoding.stored(saved.tensor)  # It refuses a shape that does not suit it.
    if not saved.is_one_stretch():
        raise UnquantizableError(
            f"{name!r} is saved fused or rearranged, so its scales would not fit the model's "
            f"{listed}: spare them in the config's list"
        )


def _check_experts(chosen: Mapping[Layer, Encoding | None]) -> None:
    first: dict[str, Layer] = {}
    for layer, encoding in chosen.items():
        if layer.is_expert and encoding != chosen[first.setdefault(layer.path, layer)]:
            raise UnquantizableError(
                f"the config treats {first[layer.path].name!r} and {layer.name!r} differently, "
                "and engines stack the experts of a module: quantize all of them alike, or none"
            )


def _with_peers(chosen: Mapping[Layer, Encoding | None]) -> dict[Layer, Encoding]:
    """Engines fuse layers that read one input, such as q, k and v, and in NVFP4 take one tensor's
    scale for all of them. So a module's layers that have equally many inputs share that scale."""
    groups: dict[tuple[str, int], dict[Layer, Quantized]] = defaultdict(dict)
    for layer, encoding in chosen.items():
        if isinstance(encoding, Quantized) and encoding.format == NVFP4:
            groups[layer.name.rpartition(".")[0], layer.weight.shape[1]][layer] = encoding
    return {
        layer: dataclasses.replace(
            encoding, peers=tuple(peer.weight for peer in group if peer is not layer)
        )
        for group in groups.values()
        for layer, encoding in group.items()
    }


def _warn_of_partial_blocks(chosen: Mapping[Layer, Encoding | None]) -> None:
    """transformers takes a block's size from the number of scales, and not from the config."""
    partial = {
        layer.weight.name: encoding.format.block
        for layer, encoding in chosen.items()
        if isinstance(encoding, Quantized)
        and any(
            size > side and size % side
            for size, side in zip(layer.weight.shape, encoding.format.block, strict=True)
        )
    }
    if partial:
        rows, columns = next(iter(partial.values()))
        warn(
            QuantizationWarning,
            f"{_rules.listed(list(partial), 3)} end in a part of a {rows} x {columns} block. The "
            "format allows that, but where transformers dequantizes, as it does without a GPU, "
            "it fails on them or takes the wrong scales: for that use, choose sizes that are "
            "multiples of the block, or spare these layers in the config's list",
        )


def _warn_of_unlike_fused_layers(chosen: Mapping[Layer, Encoding | None]) -> None:
    """Not an error, because transformers keeps such layers apart and loads them."""
    group_of = {name: group for group in _FUSED for name in group}
    first: dict[tuple[str, tuple[str, ...]], Layer] = {}
    for layer, encoding in chosen.items():
        parent, _, last = layer.name.rpartition(".")
        if last in group_of:
            other = first.setdefault((parent, group_of[last]), layer)
            if encoding != chosen[other]:
                return warn(
                    QuantizationWarning,
                    f"the config treats {other.name!r} and {layer.name!r} differently. vLLM and "
                    "SGLang make one layer of them, and refuse that: for those engines, quantize "
                    "both alike, or spare both",
                )

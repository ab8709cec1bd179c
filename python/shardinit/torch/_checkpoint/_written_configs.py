"""The configs that `shardinit write` saves: the user's own, and an account of what differs."""

import json
from collections.abc import Container, Sequence
from typing import Any

from shardinit.torch._checkpoint import _consequences, _families, _fields, _source
from shardinit.torch._checkpoint._architectures import Built
from shardinit.torch._checkpoint._fields import ABSENT, as_json
from shardinit.torch._checkpoint._schemes import _declarations
from shardinit.torch._checkpoint._settings import Setting
from shardinit.torch._checkpoint._source import GENERATION_CONFIG


def config_for(built: Built, of_library: bytes) -> dict[str, Any]:
    """`of_library` is the config as its library saves it, and says how the files are quantized."""
    config, saved = json.loads(json.dumps(built.config)), json.loads(of_library)
    _families.drop_prediction_layers(config, built.model)
    for level in [(), *((name,) for name, value in config.items() if isinstance(value, dict))]:
        for path in ((*level, name) for name in _declarations.ALL_FIELDS):
            value = _fields.get(saved, path)
            if _fields.get(config, path) is not None or value is not ABSENT:  # A null may stay.
                _fields.put(config, path, value)
    return dict(config)


def check_settings(
    settings: Sequence[Setting], config: dict[str, Any], files: Container[str]
) -> None:
    """Refuses one that the changes which make a config true have taken back."""
    for path, value in dict(settings).items():
        found, setting = _fields.get(config, path), f"--set {'.'.join(path)}={json.dumps(value)}"
        is_declared = any(name in files for name in _declarations.FILES)
        if path[-1] == _declarations.FIELD and value is None and is_declared:
            raise ValueError(
                f"{setting} has no effect, because a file beside the config declares the "
                "quantization too: pass --no-quantization"
            )
        if isinstance(value, int | float | str) and found != value:
            cure = "pass --dtype alone" if path[-1].endswith("dtype") else "leave that setting out"
            written = "lacks that field" if found is ABSENT else f"has {json.dumps(found)}"
            raise ValueError(
                f"{setting} has no effect, because the config that describes the written tensors "
                f"{written}: {cure}"
            )


def generation_config_for(built: Built, original: bytes) -> tuple[bytes, list[str]]:
    """Generation reads its own copies of the token ids and the like, so settings must reach it."""
    if not built.settings:
        return original, []
    from transformers import GenerationConfig

    old = _source.parse_json(original, GENERATION_CONFIG)
    new = dict(old)
    vocabulary = built.vocabulary
    for name in filter(_consequences.TOKEN_ID.fullmatch, old):
        lost = range(vocabulary.size, vocabulary.original_size)
        tokens = old[name] if isinstance(old[name], list) else [old[name]]
        if lost and any(isinstance(token, float | str) for token in tokens):
            raise ValueError(
                f"{GENERATION_CONFIG} has {name} {json.dumps(old[name])}, which cannot be fitted "
                "to the smaller vocabulary: write token ids as integers"
            )
        last = {
            token: vocabulary.size - 1 for token in _consequences.ids_in(old[name]) if token in lost
        }
        new[name] = _consequences.replaced(old[name], {**last, **vocabulary.new_ids})
    for (*level, name), value in built.settings:
        if level in ([], ["text_config"]) and (name in old or name in vars(GenerationConfig())):
            new[name] = value
    return original if new == old else as_json(new), describe(GENERATION_CONFIG, old, new)


def describe(file: str, old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    def shown(value: object) -> str:
        text = "(none)" if value is ABSENT else json.dumps(value)
        return text if len(text) <= 60 else f"{text[:56]} ..."

    def change(before: object, after: object) -> str:
        if isinstance(before, list) and isinstance(after, list):
            if after[: len(before)] == before:
                return f"gains {len(after) - len(before)}, {shown(after[len(before) :])}"
            if before[: len(after)] == after:
                return f"keeps its first {len(after)} of {len(before)}"
        return f"{shown(before)} -> {shown(after)}"

    lines = [
        f"  {'.'.join(path)}: {change(before, after)}"
        for path, before, after in _fields.differences(old, new)
    ]
    return [f"Changed in {file}:", *lines] if lines else []

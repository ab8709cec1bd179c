"""Finds the files of the checkpoint that `overwrite` replaces, and no others.

Weights are known by the names that loaders open. A tokenizer may be the user's own addition, so it
belongs to the old checkpoint only if that one's header lists it, or if a new one takes its place.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from shardinit.torch._checkpoint import _source
from shardinit.torch._checkpoint._source import CONFIG, GENERATION_CONFIG

LONGEST_HEADER = 100_000_000
"""safetensors opens no file with more bytes of header."""

_PART = r"(-\d+-of-\d+)?"
_WEIGHTS = rf"(model{_PART}\.safetensors|pytorch_model{_PART}\.bin)(\.index\.json)?"
_DIFFUSERS_WEIGHTS = rf"diffusion_pytorch_model{_PART}\.(safetensors|bin)(\.index\.json)?"
# Loaders read these as statements about the weights beside them.
_CONFIGS = (CONFIG, GENERATION_CONFIG, "hf_quant_config.json", "quantize_config.json")
_COMPANIONS = "shardinit_files"


def header_entry(small_files: Mapping[str, bytes]) -> dict[str, str]:
    """The metadata by which a later run knows the files that came with these weights."""
    digests = {name: _digest(data) for name, data in small_files.items() if name not in _CONFIGS}
    return {_COMPANIONS: json.dumps(digests, sort_keys=True)} if digests else {}


def files_in(folder: Path, new_names: Collection[str]) -> list[Path]:
    """In the order of removal: the indexes hide the weights, whose headers list the rest."""
    paths = [*sorted(folder.glob("*")), *sorted(folder.glob(f"{_source.TEMPLATES}/*"))]
    present = {str(path.relative_to(folder)): path for path in paths if not path.is_dir()}
    if (folder / _source.TEMPLATES).is_symlink():
        present = {name: path for name, path in present.items() if path.parent == folder}
    has_new_config = CONFIG in new_names

    # A bare state dict takes nothing from a diffusers model, which keeps its config.
    pattern = f"{_WEIGHTS}|{_DIFFUSERS_WEIGHTS}" if has_new_config else _WEIGHTS
    usual = [name for name in present if re.fullmatch(pattern, name)]
    indexes = [name for name in usual if name.endswith(".json")]
    weights = [name for name in usual if name not in indexes]
    for index in filter(Path.is_file, map(present.__getitem__, indexes)):
        named = set(map(str, _mapping(index.read_bytes(), "weight_map").values()))
        weights += sorted(name for name in named if name.endswith((".safetensors", ".bin")))
    weights = [name for name in weights if name in present]

    small = [name for first in weights[:1] for name in _companions(present[first], present)]
    if has_new_config and weights:
        small += _CONFIGS
    if any(map(_source.is_vocabulary, new_names)):
        small += filter(_source.is_of_tokenizer, present)
    names = dict.fromkeys([*indexes, *small, *weights])
    return [present[name] for name in names if name in present]


def _companions(weights: Path, present: Mapping[str, Path]) -> Iterator[str]:
    """The files that were written with these weights, and have not been edited since."""
    if weights.suffix != ".safetensors" or not weights.is_file():
        return
    with weights.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= LONGEST_HEADER else b""
    listed = _mapping(header, "__metadata__").get(_COMPANIONS)
    for name, digest in _mapping(str(listed)).items():
        path = present.get(name)
        if path and path.is_file() and _digest(path.read_bytes()) == digest:
            yield name


def _mapping(text: bytes | str, field: str | None = None) -> dict[str, Any]:
    """A JSON object, or its field. A damaged file names nothing, so nothing more is removed."""
    try:
        return dict(json.loads(text) if field is None else json.loads(text)[field])
    except (KeyError, RecursionError, TypeError, ValueError):
        return {}


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]

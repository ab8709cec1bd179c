"""Finds the files of the checkpoint that `overwrite` replaces, and no others.

Weights are known by the names that loaders open. A tokenizer may be the user's own addition. It
belongs to a checkpoint of ours only if that one's header lists it, and to any other checkpoint only
if a new tokenizer takes its place.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from shardinit.torch._checkpoint import _source
from shardinit.torch._checkpoint._schemes import _declarations
from shardinit.torch._checkpoint._source import CONFIG, GENERATION_CONFIG

LONGEST_HEADER = 100_000_000
"""safetensors opens no file with more bytes of header."""

_PART = r"(-\d+-of-\d+)?"
_WEIGHTS = rf"(model{_PART}\.safetensors|pytorch_model{_PART}\.bin)(\.index\.json)?"
_DIFFUSERS_WEIGHTS = rf"diffusion_pytorch_model{_PART}\.(safetensors|bin)(\.index\.json)?"
# Loaders read these as statements about the weights beside them.
_CONFIGS = (CONFIG, GENERATION_CONFIG, *_declarations.FILES)
# vLLM prefers these, which are in Mistral's own format, to the usual weights.
_PREFERRED_WEIGHTS = r"consolidated.*\.safetensors"
_COMPANIONS = "shardinit_files"


def header_entry(small_files: Mapping[str, bytes]) -> dict[str, str]:
    """The metadata by which a later run knows the files that came with these weights."""
    digests = {name: _digest(data) for name, data in small_files.items() if name not in _CONFIGS}
    return {_COMPANIONS: json.dumps(digests, sort_keys=True)} if digests else {}


def files_in(folder: Path, new_names: Collection[str]) -> list[Path]:
    """In the order of removal: the indexes hide the weights, whose headers list the rest."""
    present = _present(folder)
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
    if not weights:
        return [present[name] for name in indexes]

    metadata = _metadata(present[weights[0]])
    small = [*_companions(metadata, present), *(_CONFIGS if has_new_config else ())]
    if "shardinit" not in metadata and any(map(_source.is_vocabulary, new_names)):
        small += filter(_source.is_opened_by_tokenizers, present)
    names = dict.fromkeys([*indexes, *small, *weights])
    return [present[name] for name in names if name in present]


def strays_in(folder: Path, new_names: Collection[str]) -> list[Path]:
    """The other files that a loader would read as a part of the new checkpoint."""
    has_config, has_tokenizer = CONFIG in new_names, any(map(_source.is_vocabulary, new_names))

    def is_read(name: str) -> bool:
        is_of_model = name in _declarations.FILES or bool(re.fullmatch(_PREFERRED_WEIGHTS, name))
        is_of_tokenizer = _source.is_opened_by_tokenizers(name)
        return (has_config and is_of_model) or (has_tokenizer and is_of_tokenizer)

    present = _present(folder)
    return [path for name, path in present.items() if name not in new_names and is_read(name)]


def _present(folder: Path) -> dict[str, Path]:
    paths = sorted(folder.glob("*"))
    if not (folder / _source.TEMPLATES).is_symlink():
        paths += sorted(folder.glob(f"{_source.TEMPLATES}/*"))
    return {str(path.relative_to(folder)): path for path in paths if not path.is_dir()}


def _metadata(weights: Path) -> dict[str, Any]:
    if weights.suffix != ".safetensors" or not weights.is_file():
        return {}
    with weights.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return _mapping(file.read(length) if length <= LONGEST_HEADER else b"", "__metadata__")


def _companions(metadata: Mapping[str, Any], present: Mapping[str, Path]) -> Iterator[str]:
    """The files that were written with the weights, and have not been edited since."""
    for name, digest in _mapping(str(metadata.get(_COMPANIONS))).items():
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

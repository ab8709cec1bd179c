"""Finds a model's config and the small files that go with it, on the disk or on the Hub."""

import fnmatch
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from shardinit.torch._checkpoint import _limits
from shardinit.torch._checkpoint._schemes import _declarations

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TEMPLATES = "additional_chat_templates"
_PIPELINE = "model_index.json"

# Only these patterns choose what is downloaded and copied, and never a name in a config.
_VOCABULARIES = (
    "tokenizer.json", "tokenizer.*.json", "tokenizer.model", "tokenizer.model.v[0-9]",
    "spiece.model", "spm.model", "sentencepiece*.model", "*.spm", "tiktoken.model", "*.tiktoken",
    "tekken.json", "vocab*.json", "vocab*.txt", "*_vocab.json",
)  # fmt: skip
_TOKENIZER = (
    *_VOCABULARIES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "merges.txt", "bpe.codes", "normalizer.json", "chat_template.jinja", "chat_template.json",
    f"{TEMPLATES}/*.jinja",
)  # fmt: skip
_COPIED = (*_TOKENIZER, "*processor_config.json", GENERATION_CONFIG)


class Source(NamedTuple):
    path: Path
    """Of the config."""
    config: dict[str, Any]
    copied: dict[str, bytes]
    """The tokenizer and the like, by their paths in the checkpoint."""
    code: dict[str, bytes]
    """The Python files beside the config, if they are trusted."""
    declarations: _declarations.Files
    """The files beside the config that declare a quantization."""


def is_vocabulary(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _VOCABULARIES)


def is_of_tokenizer(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _TOKENIZER)


def is_opened_by_tokenizers(name: str) -> bool:
    """Narrower than what is copied: a "vocabulary_notes.txt" means nothing to a loader."""
    return name in (*_TOKENIZER, "vocab.json", "vocab.txt") or (
        name.startswith(f"{TEMPLATES}/") and name.endswith(".jinja")
    )


def read_source(model: str, trusts_code: bool) -> Source:
    path = _find(model, (CONFIG, _PIPELINE, *_COPIED, *_declarations.FILES), trusts_code)
    if path.is_dir():
        path = _config_in(path, model)
    config = parse_json(path.read_bytes(), path)
    if path.name == _PIPELINE:
        raise _pipeline_error(config, str(path.parent))

    # A file of another name is not its folder's model, so the tokenizer there is not its own.
    copied = _read_all(path.parent, _COPIED if path.name == CONFIG else ())
    beside = _read_all(path.parent, _declarations.FILES)
    declarations = {name: parse_json(data, path.parent / name) for name, data in beside.items()}
    code = _read_all(path.parent, ["*.py"] if trusts_code else ())
    return Source(path, config, copied, code, declarations)


def read_tokenizer(model: str, trusts_code: bool) -> Source:
    """The config is there only if `model` has one, which may say what class the tokenizer is."""
    folder = _find(model, (CONFIG, *_TOKENIZER), trusts_code)
    files = _read_all(folder, _TOKENIZER)
    if not files:
        raise FileNotFoundError(
            f"--tokenizer {model} has no tokenizer in it: name the folder of a tokenizer.json or "
            "the like, or a model on the Hub"
        )
    path = folder / CONFIG
    config = parse_json(path.read_bytes(), path) if path.is_file() else {}
    return Source(path, config, files, _read_all(folder, ["*.py"] if trusts_code else ()), {})


def parse_json(data: bytes, path: Path | str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except RecursionError:
        raise _limits.nesting_error(path) from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    _limits.check_nesting(value, path)
    return value


def _find(model: str, patterns: Iterable[str], trusts_code: bool) -> Path:
    if model and Path(model).exists():
        return Path(model)
    return _download(model, [*patterns, *(["*.py"] if trusts_code else [])])


def _read_all(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def _config_in(folder: Path, model: str) -> Path:
    if (folder / CONFIG).is_file():
        return folder / CONFIG
    if (folder / _PIPELINE).is_file():
        raise _pipeline_error(parse_json((folder / _PIPELINE).read_bytes(), _PIPELINE), model)
    raise FileNotFoundError(f"{model} has no {CONFIG}")


def _pipeline_error(index: dict[str, Any], model: str) -> ValueError:
    parts = [name for name, value in index.items() if isinstance(value, list) and any(value)]
    return ValueError(
        f"{model} is a diffusers pipeline, which has several models: name one, as in "
        f"{model.rstrip('/')}/PART, where PART is a model among {', '.join(parts)}"
    )


def _download(model: str, wanted: Iterable[str]) -> Path:
    """A Hub name is OWNER/NAME, perhaps followed by a subfolder."""
    import huggingface_hub

    parts = model.rstrip("/").split("/")
    if model.endswith(".json") or any(part in ("", ".", "..", "~") for part in parts):
        raise FileNotFoundError(f"there is no file or folder {model}")
    repository, subfolder = "/".join(parts[:2]), Path(*parts[2:])
    try:
        folder = huggingface_hub.snapshot_download(
            repository, allow_patterns=[str(subfolder / path) for path in wanted]
        )
    except Exception as error:
        raise FileNotFoundError(
            f"there is no file or folder {model}, and the Hub does not give {repository}: {error}"
        ) from error
    if not Path(folder, subfolder).is_dir():
        raise FileNotFoundError(f"{model} has no {CONFIG}")
    return Path(folder, subfolder)

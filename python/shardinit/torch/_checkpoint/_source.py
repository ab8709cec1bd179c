"""Finds a model's config and the small files that go with it, on the disk or on the Hub."""

import json
from pathlib import Path
from typing import Any, NamedTuple

CONFIG = "config.json"
_PIPELINE = "model_index.json"

# Only these patterns choose what is downloaded and copied, and never a name in a config.
_COPIED = (
    "tokenizer.json", "tokenizer.*.json", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "tokenizer.model", "tokenizer.model.v[0-9]", "spiece.model", "spm.model",
    "sentencepiece*.model", "*.spm", "tiktoken.model", "*.tiktoken", "tekken.json", "vocab*.json",
    "vocab*.txt", "*_vocab.json", "merges.txt", "bpe.codes", "normalizer.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
    "*processor_config.json", "generation_config.json",
)  # fmt: skip
_COPIED_CODE = ("tokenization*.py", "*processing*.py")


class Source(NamedTuple):
    config: dict[str, Any]
    copied: dict[str, bytes]
    """The tokenizer and the like, by their paths in the checkpoint."""
    code: dict[str, bytes]
    """The Python files beside the config, if they are trusted."""


def read_source(model: str, trusts_code: bool) -> Source:
    path = Path(model)
    if not path.exists():
        path = _download(model, trusts_code)
    if path.is_dir():
        path = _config_in(path, model)
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(config).__name__}")
    if path.name == _PIPELINE:
        raise _pipeline_error(config, str(path.parent))

    # A file of another name is not its folder's model, so the tokenizer there is not its own.
    patterns = (*_COPIED, *(_COPIED_CODE if trusts_code else ())) if path.name == CONFIG else ()
    code = _read_all(path.parent, ("*.py",) if trusts_code else ())
    return Source(config, _read_all(path.parent, patterns), code)


def _read_all(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths if path.is_file()}


def _config_in(folder: Path, model: str) -> Path:
    if (folder / CONFIG).is_file():
        return folder / CONFIG
    if (folder / _PIPELINE).is_file():
        raise _pipeline_error(json.loads((folder / _PIPELINE).read_bytes()), model)
    raise FileNotFoundError(f"{model} has no {CONFIG}")


def _pipeline_error(index: dict[str, Any], model: str) -> ValueError:
    parts = [name for name, value in index.items() if isinstance(value, list) and any(value)]
    return ValueError(
        f"{model} is a diffusers pipeline, which has several models: name one, as in "
        f"{model.rstrip('/')}/PART, where PART is a model among {', '.join(parts)}"
    )


def _download(model: str, trusts_code: bool) -> Path:
    """A Hub name is OWNER/NAME, perhaps followed by a subfolder."""
    import huggingface_hub

    parts = model.rstrip("/").split("/")
    if model.endswith(".json") or any(part in ("", ".", "..", "~") for part in parts):
        raise FileNotFoundError(f"there is no file or folder {model}")
    repository, subfolder = "/".join(parts[:2]), Path(*parts[2:])
    wanted = (CONFIG, _PIPELINE, *_COPIED, *(["*.py"] if trusts_code else []))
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

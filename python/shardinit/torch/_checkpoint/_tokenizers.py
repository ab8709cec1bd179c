"""Chooses the tokenizer that goes with a checkpoint, and the code that goes with the tokenizer."""

import fnmatch
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from shardinit.torch._checkpoint import _source
from shardinit.torch._checkpoint._consequences import Vocabulary
from shardinit.torch._checkpoint._source import CONFIG, Source

_CONFIG = "tokenizer_config.json"
_USUAL_CODE = ("tokenization*.py", "*processing*.py")


def files_for(
    source: Source, other: Source | None, vocabulary: Vocabulary, trusts_code: bool
) -> tuple[dict[str, bytes], list[str]]:
    """The small files to copy, and what to tell the user of them.

    `other` is the tokenizer that was asked for.
    """
    notes, size = [], vocabulary.size
    rest = {name: data for name, data in source.copied.items() if not _source.is_of_tokenizer(name)}
    can_load = trusts_code or not _own_modules(source.copied)
    has_own = any(map(_source.is_vocabulary, source.copied))
    may_not_fit = has_own and can_load and size < vocabulary.original_size
    if other is not None:
        needed, kind = _size_and_class(other, trusts_code)
        if needed > size > 0:
            raise ValueError(
                f"--tokenizer has {needed} tokens, and the model's vocab_size is {size}: choose a "
                f"smaller tokenizer, or --set vocab_size to {needed} or more"
            )
        source, other = source._replace(copied=rest), _naming_class(other, kind)
    elif may_not_fit and (needed := _size_and_class(source, trusts_code)[0]) > size:
        source = source._replace(copied=rest)
        notes.append(
            f"The tokenizer is left out, because it has {needed} tokens and vocab_size is {size}. "
            "--tokenizer can name another."
        )
    files: dict[str, bytes] = {}
    for origin in filter(None, (source, other)):
        files |= origin.copied
        if trusts_code:
            files |= _code_of(origin)
    if not trusts_code and (modules := _own_modules(files)):
        notes.append(
            f"The code of the tokenizer or processor ({', '.join(modules)}) is left out. "
            "--trust-remote-code copies it."
        )
    return files, notes


def _naming_class(tokenizer: Source, kind: str) -> Source:
    """One that names no class gets that of the model beside it, which is now another model."""
    config = _source.parse_json(tokenizer.copied.get(_CONFIG, b"{}"), _CONFIG)
    if config.get("tokenizer_class"):
        return tokenizer
    text = json.dumps(config | {"tokenizer_class": kind}, indent=2) + "\n"
    return tokenizer._replace(copied=tokenizer.copied | {_CONFIG: text.encode()})


def _size_and_class(source: Source, trusts_code: bool) -> tuple[int, str]:
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        _put(source.copied | source.code, Path(folder))
        hints = {name: source.config.get(name) for name in ("model_type", "tokenizer_class")}
        if any(hints.values()):
            Path(folder, CONFIG).write_text(json.dumps(hints))
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=trusts_code
            )
            return int(max(tokenizer.get_vocab().values())) + 1, type(tokenizer).__name__
        except Exception as error:
            needs_trust = not trusts_code and _own_modules(source.copied)
            cure = "pass --trust-remote-code" if needs_trust else "name another with --tokenizer"
            raise ValueError(
                f"the tokenizer in {source.path.parent} cannot be loaded, to see that it fits the "
                f"model: {cure}. {type(error).__name__}: {error}"
            ) from error


def _own_modules(files: Mapping[str, bytes]) -> list[str]:
    """The Python files that the configs of a tokenizer and a processor name."""

    def classes(value: object) -> Iterator[str]:
        if isinstance(value, str) and "--" not in value:  # That one is in another repository.
            yield value
        elif isinstance(value, dict | list):
            for inner in value.values() if isinstance(value, dict) else value:
                yield from classes(inner)

    names = [name for name in files if name.endswith((_CONFIG, "processor_config.json"))]
    maps = [_source.parse_json(files[name], name).get("auto_map") for name in names]
    return sorted({f"{name.rpartition('.')[0]}.py" for name in classes(maps)})


def _code_of(source: Source) -> dict[str, bytes]:
    """With all that it imports. Only the Python files beside the config can be chosen."""
    from transformers.dynamic_module_utils import get_relative_imports

    pending, code = _own_modules(source.copied), {}
    if source.copied:
        pending += [name for usual in _USUAL_CODE for name in fnmatch.filter(source.code, usual)]
    with tempfile.TemporaryDirectory() as folder:
        _put(source.code, Path(folder))
        while pending:
            if (name := pending.pop()) not in source.code:
                raise FileNotFoundError(
                    f"the code of the tokenizer or processor needs {name}, which is not in "
                    f"{source.path.parent}: add it, or name another tokenizer with --tokenizer"
                )
            if name not in code:
                code[name] = source.code[name]
                pending += [f"{module}.py" for module in get_relative_imports(Path(folder, name))]
    return code


def _put(files: Mapping[str, bytes], folder: Path) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)

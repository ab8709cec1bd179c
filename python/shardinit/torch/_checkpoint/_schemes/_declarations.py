"""Finds a model's quantization wherever it may be declared, and refuses those of other makers."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardinit.torch._checkpoint._encodings import UnquantizableError
from shardinit.torch._checkpoint._schemes import _compressed_tensors, _modelopt, _transformers
from shardinit.torch._checkpoint._schemes._scheme import Options, Scheme

FIELD = "quantization_config"
OPTIONS = frozenset({*_transformers.OPTIONS, *_compressed_tensors.OPTIONS, *_modelopt.OPTIONS})

# Engines also look in these: early releases of compressed-tensors, and MLX, use the fields.
_FIELDS = (FIELD, "compression_config", "quantization")
ALL_FIELDS = (*_FIELDS, "expert_dtype")
# After ModelOpt's, those of AutoGPTQ, AutoAWQ and AutoRound.
FILES = (_modelopt.FILE, "quantize_config.json", "quant_config.json", "quantization_config.json")

Files = Mapping[str, dict[str, Any]]
"""Those of `FILES` that lie beside a config, by name."""


class Declared(NamedTuple):
    scheme: Scheme
    path: tuple[str, ...] | None
    """Of its options in config.json, if they are there."""


def _configs_in(config: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A model's config and those of its parts, with their places in the file."""
    yield path, config
    for name in config.sub_configs:
        if hasattr(part := getattr(config, name, None), "sub_configs"):
            yield from _configs_in(part, (*path, name))


def _fields_in(config: Any) -> dict[str, Any]:
    """Those that declare a quantization. A model may have a "quantization" that is a mere flag."""
    values = {field: vars(config).get(field) for field in _FIELDS}
    return {
        field: value
        for field, value in values.items()
        if isinstance(value, Mapping) or (field == FIELD and value is not None)
    }


def drop_from(config: Any) -> None:
    for _, part in _configs_in(config):
        for field in [*_fields_in(part), "expert_dtype"]:
            vars(part).pop(field, None)


def declared_by(model: Any, files: Files) -> Declared | None:
    found = {
        (*path, field): (config, _as_options(field, value))
        for path, config in _configs_in(model.config)
        for field, value in _fields_in(config).items()
    }
    path, (holder, options) = next(iter(found.items()), (None, (model.config, None)))
    if holder is not model.config and holder is not model.config.get_text_config(True):
        raise UnquantizableError(f"only the {type(holder).__name__} has a quantization_config")
    others = {".".join(place): other for place, (_, other) in found.items()}
    others |= {name: other for name, other in files.items() if name != _modelopt.FILE}
    scheme = None
    if path is None or path[-1] == FIELD:
        scheme = _scheme_of(model, options, files.get(_modelopt.FILE), holder is not model.config)
    for place, other in others.items():
        if scheme is None or other != options:
            raise UnquantizableError(
                f"{place} declares a quantization, with {_summary(other)}, and only that of the "
                f"model's {FIELD} or {_modelopt.FILE} is written: move it there, or remove it"
            )
    return None if scheme is None else Declared(scheme, path)


def _as_options(field: str, value: Any) -> Options:
    options = value.to_dict() if hasattr(value, "to_dict") else value
    if not isinstance(options, Mapping):
        raise UnquantizableError(f"{field} must be a JSON object, not {value!r}")
    return options


def _scheme_of(
    model: Any, options: Options | None, in_file: Options | None, is_for_language_model: bool
) -> Scheme | None:
    if options is None:
        return None if in_file is None else _modelopt.ModelOpt(model, None, in_file)
    if _modelopt.is_declared_by(options):
        return _modelopt.ModelOpt(model, options, in_file)
    method = options.get("quant_method")
    method = getattr(method, "value", method)
    if in_file is not None:
        raise UnquantizableError(
            f"the config's quant_method is {method!r}, and {_modelopt.FILE} declares ModelOpt's: "
            "remove one of them"
        )
    if method == "fp8":
        return _transformers.Fp8(model, options)
    if method == "mxfp4":
        return _transformers.Mxfp4(model, options)
    if method == "compressed-tensors":
        return _compressed_tensors.CompressedTensors(model, options, is_for_language_model)
    raise UnquantizableError(
        f"the config's quant_method is {method!r}, and only 'fp8', 'mxfp4', 'compressed-tensors' "
        "and 'modelopt' can be written"
    )


def _summary(options: Options) -> str:
    telling = ("quant_method", "quant_algo", "format", "mode", "version", "bits", "w_bit")
    fields = [f"{name}={options[name]!r}" for name in telling if name in options]
    return ", ".join(fields or list(options)[:3]) or "no options"

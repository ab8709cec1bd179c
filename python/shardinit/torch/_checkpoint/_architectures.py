"""From a config file's fields to the model that transformers or diffusers builds of them."""

import contextlib
import functools
import importlib.util
import inspect
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module

from shardinit.torch._checkpoint import _quantization, _settings
from shardinit.torch._checkpoint._settings import Fields, Setting
from shardinit.torch._checkpoint._source import CONFIG, Source
from shardinit.torch._model._deferred import deferred

DTYPES = ("float32", "bfloat16", "float16", "float64")

# These name files or Hub kernels to load, and say nothing of the weights.
_LOADING_FIELDS = (
    "transformers_weights", "configuration_files", "_name_or_path", "attn_implementation",
    "_attn_implementation", "experts_implementation", "_experts_implementation",
)  # fmt: skip

# For a config that names no architecture, in the order of preference.
_HEADS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING", "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_MAPPING",
)  # fmt: skip


def record(
    source: Source, settings: Sequence[Setting], dtype: str | None, trusts_code: bool
) -> Module:
    """The deferred model."""
    config = source.config
    if "model_type" not in config and "_class_name" not in config:
        raise ValueError(
            'the config has neither transformers\' "model_type" nor diffusers\' "_class_name", '
            "so it does not say which model it is"
        )
    has_own_code = "auto_map" in config
    _normalize(config, trusts_code)
    with tempfile.TemporaryDirectory() as folder:
        for name, text in source.code.items():
            Path(folder, name).write_bytes(text)
        if "_class_name" in config:
            build = _diffusers_builder(config, settings, dtype)
        else:
            _check_model_type(config, has_own_code)
            build = _transformers_builder(config, settings, dtype, Path(folder), trusts_code)
        with contextlib.nullcontext() if trusts_code else _offline(), _blaming_the_config():
            return deferred(build)


def _normalize(config: dict[str, Any], trusts_code: bool) -> None:
    for name in (*_LOADING_FIELDS, *([] if trusts_code else ["auto_map"])):
        config.pop(name, None)
    if "torch_dtype" in config and "_class_name" not in config:
        old = config.pop("torch_dtype")
        config["dtype"] = config.get("dtype") or old
    for name, value in config.items():
        if isinstance(value, dict) and name != "quantization_config":
            _normalize(value, trusts_code)


@contextlib.contextmanager
def _blaming_the_config() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"the model cannot be built from this config. {type(error).__name__}: {error}"
        ) from error


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """Some constructors would fetch a backbone's weights, or kernels, from the Hub."""
    from huggingface_hub import constants

    was_offline, kernels = constants.HF_HUB_OFFLINE, os.environ.get("USE_HUB_KERNELS", "YES")
    constants.HF_HUB_OFFLINE, os.environ["USE_HUB_KERNELS"] = True, "NO"
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE, os.environ["USE_HUB_KERNELS"] = was_offline, kernels


def _dtype_of(config: dict[str, Any], asked: str | None) -> torch.dtype:
    """gpt-oss's config names none, and the unquantized part of its checkpoint is bfloat16."""
    holders = [config, *(value for value in config.values() if isinstance(value, dict))]
    is_quantized = any(holder.get("quantization_config") for holder in holders)
    text = config.get("text_config")
    named = config.get("dtype") or (text.get("dtype") if isinstance(text, dict) else None)
    name = asked or named or ("bfloat16" if is_quantized else "float32")
    if name not in DTYPES:
        raise ValueError(
            f"the config's dtype is {name!r}: pass --dtype with one of {', '.join(DTYPES)}"
        )
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _check_model_type(config: dict[str, Any], has_own_code: bool) -> None:
    import transformers

    kind = config["model_type"]
    if "auto_map" in config or (isinstance(kind, str) and kind in transformers.CONFIG_MAPPING):
        return
    cure = "check its spelling, or upgrade transformers"
    if has_own_code:
        cure = "the model brings its own code, which --trust-remote-code would run"
    raise ValueError(f"transformers {transformers.__version__} has no model type {kind!r}: {cure}")


def _transformers_builder(
    fields: dict[str, Any],
    settings: Sequence[Setting],
    dtype_name: str | None,
    folder: Path,
    trusts_code: bool,
) -> Callable[[], Module]:
    import transformers

    def load() -> Any:
        dtype = _dtype_of(fields, dtype_name)
        (folder / CONFIG).write_text(json.dumps(fields | {"dtype": str(dtype).split(".")[1]}))
        with _blaming_the_config():
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)

    if settings:
        applied = _settings.apply(fields, _fields_of(load()), settings)
        _normalize(fields, trusts_code)
        _settings.check_in_effect(_fields_of(load()), applied)
        _check_text_config(load(), applied)
    config = load()

    named = (config.architectures or [None])[0]
    own = {k: v for k, v in getattr(config, "auto_map", {}).items() if k.startswith("AutoModel")}
    if own:
        auto = next((k for k, v in own.items() if v.endswith(f".{named}")), next(iter(own)))
        return lambda: getattr(transformers, auto).from_config(config, trust_remote_code=True)
    return functools.partial(_model_class(config, named)._from_config, config)


def _check_text_config(config: Any, settings: Sequence[Setting]) -> None:
    """A file may repeat the fields of its language model at the top, where nothing reads them."""
    text = getattr(config, "text_config", None)
    for path, value in dict(settings).items():
        found = getattr(text, path[0], value) if len(path) == 1 else value
        if type(found) is type(value) is int and found != value:
            raise ValueError(
                f"--set {path[0]}={value} does not reach the language model, which has {found}: "
                f"set text_config.{path[0]} too"
            )


def _fields_of(config: Any) -> Fields:
    parts = {
        name: _fields_of(part)
        for name in config.sub_configs
        if hasattr(part := getattr(config, name, None), "sub_configs")
    }
    parts["quantization_config"] = Fields(dict.fromkeys(_quantization.OPTIONS), {}, {})
    values = {"quantization_config": {}, **config.to_dict()}
    return Fields(values, {"torch_dtype": "dtype", **config.attribute_map}, parts)


def _model_class(config: Any, named: str | None) -> Any:
    import transformers

    if named is not None:
        found = getattr(transformers, str(named), None)
        is_model = inspect.isclass(found) and issubclass(found, transformers.PreTrainedModel)
        if is_model and isinstance(config, getattr(found, "config_class", None) or ()):
            return found

    usual: list[Any] = []
    for mapping in (getattr(transformers, head) for head in _HEADS):
        if type(config) in mapping:
            kinds = mapping[type(config)]
            usual += kinds if isinstance(kinds, tuple) else [kinds]
    if named is None and usual:
        return usual[0]
    example = usual[0].__name__ if usual else "CLASS"
    problem = f"has no {config.model_type} model called {named!r}"
    if named is None:
        problem = f"has no usual model for {config.model_type}, and the config names none"
    raise ValueError(
        f"transformers {problem}: choose one, as by --set 'architectures=[\"{example}\"]'"
    )


def _diffusers_builder(
    config: dict[str, Any], settings: Sequence[Setting], dtype_name: str | None
) -> Callable[[], Module]:
    if importlib.util.find_spec("diffusers") is None:
        raise ImportError("this is a diffusers config, which needs: pip install diffusers")
    diffusers = importlib.import_module("diffusers")
    name = config["_class_name"]
    kind: Any = getattr(diffusers, str(name), None)
    if diffusers.ModelMixin not in getattr(kind, "__mro__", ()):
        raise ValueError(
            f"diffusers {diffusers.__version__} has no model with weights called "
            f"{name!r}: name the folder of a model, or upgrade diffusers"
        )
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    defaults = {p.name: None if p.default is p.empty else p.default for p in parameters}
    _settings.apply(config, Fields(defaults, {}, {}), settings)
    dtype = _dtype_of(config, dtype_name)
    # The library's own `to` would log advice on loading, whatever the dtype.
    return lambda: Module.to(kind.from_config(config), dtype)

"""From a config file's fields to the model that transformers or diffusers builds of them."""

import contextlib
import copy
import functools
import importlib.util
import inspect
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from shardinit.torch._checkpoint import (
    _consequences,
    _effects,
    _families,
    _fields,
    _limits,
    _settings,
)
from shardinit.torch._checkpoint._consequences import Vocabulary
from shardinit.torch._checkpoint._fields import ABSENT, Fields
from shardinit.torch._checkpoint._schemes import _declarations
from shardinit.torch._checkpoint._settings import Setting
from shardinit.torch._checkpoint._source import CONFIG, Source
from shardinit.torch._model._deferred import deferred

DTYPES = ("float32", "bfloat16", "float16", "float64")

# These name files that the checkpoint will not have.
_STALE_FIELDS = ("transformers_weights", "configuration_files", "_name_or_path")
# These name Hub kernels to load, and say nothing of the weights.
_KERNEL_FIELDS = (
    "attn_implementation", "_attn_implementation", "experts_implementation",
    "_experts_implementation",
)  # fmt: skip
_DTYPE_FIELDS = ("dtype", "torch_dtype")

# For a config that names no architecture, in the order of preference.
_HEADS = (
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING", "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_CAUSAL_LM_MAPPING", "MODEL_MAPPING",
)  # fmt: skip


class Built(NamedTuple):
    model: Module
    """It is deferred."""
    config: dict[str, Any]
    """The user's fields, with the settings and what follows from them."""
    settings: Sequence[Setting]
    """Under the names that the file has."""
    vocabulary: Vocabulary


def record(
    source: Source, settings: Sequence[Setting], dtype: str | None, trusts_code: bool
) -> Built:
    config = copy.deepcopy(source.config)
    if "model_type" not in config and "_class_name" not in config:
        raise ValueError(
            'the config has neither transformers\' "model_type" nor diffusers\' "_class_name", '
            "so it does not say which model it is"
        )
    with contextlib.nullcontext() if trusts_code else _offline():
        if "_class_name" in config:
            return _record_diffusers(config, settings, dtype)
        with tempfile.TemporaryDirectory() as folder:
            for name, text in source.code.items():
                Path(folder, name).write_bytes(text)
            return _record_transformers(config, settings, dtype, Path(folder), trusts_code)


def _deferred(build: Callable[[], Module], config: dict[str, Any]) -> Module:
    with _blaming_the_config(config), _limits.counting_parameters():
        return deferred(build)


def _drop(config: dict[str, Any], names: Sequence[str]) -> None:
    """At each level of nesting. An empty text says nothing, and may stay."""
    for name in names:
        if config.get(name, "") != "":
            del config[name]
    for name, value in config.items():
        if isinstance(value, dict) and name != "quantization_config":
            _drop(value, names)


@contextlib.contextmanager
def _blaming_the_config(config: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).partition("\nException raised from")[0]  # without C++'s stack
        if isinstance(error, KeyError):  # such as for an unknown activation
            levels = [config, *(part for part in config.values() if isinstance(part, dict))]
            names = [name for part in levels for name in part if part[name] in error.args]
            cause += f", which is its {names[0]}" if names else ""
        raise ValueError(
            f"the model cannot be built from this config. {type(error).__name__}: {cause}"
        ) from error


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """transformers would log its doubts about each of the configs that are only tried."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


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


def _dtype_of(config: dict[str, Any], asked: str | None) -> str:
    """gpt-oss's config names none, and the unquantized part of its checkpoint is bfloat16."""
    holders = [config, *(value for value in config.values() if isinstance(value, dict))]
    is_quantized = any(holder.get("quantization_config") for holder in holders)
    name = asked or _stated_dtype(config) or ("bfloat16" if is_quantized else "float32")
    if name not in DTYPES:
        raise ValueError(
            f"the config's dtype is {name!r}: pass --dtype with one of {', '.join(DTYPES)}"
        )
    return name


def _stated_dtype(config: dict[str, Any]) -> Any:
    paths = [(*level, name) for level in ((), ("text_config",)) for name in _DTYPE_FIELDS]
    values = (_fields.get(config, path) for path in paths)
    return next((value for value in values if value and value is not ABSENT), None)


def _state_dtype(config: dict[str, Any], fields: Fields, dtype: str) -> None:
    """All parts of a model are built in one dtype. The file keeps its spelling of the field."""
    for level, _ in fields.levels():
        for path in ((*level, name) for name in _DTYPE_FIELDS):
            if _fields.get(config, path) not in (ABSENT, None):
                _fields.put(config, path, dtype)
    if not _stated_dtype(config):
        config["torch_dtype" if "torch_dtype" in config else "dtype"] = dtype


def _load(config: dict[str, Any], dtype: str | None, folder: Path, trusts_code: bool) -> Any:
    """The transformers config of these fields. `folder` has the model's own code."""
    import transformers

    _limits.check_fields(config)
    fields = copy.deepcopy(config)
    _drop(fields, [*_STALE_FIELDS, *_KERNEL_FIELDS, *_DTYPE_FIELDS])
    has_own_code = "auto_map" in fields
    if not trusts_code:
        _drop(fields, ["auto_map"])
    if "auto_map" not in fields:
        kind = fields.get("model_type")
        kind = fields["model_type"] = _families.named(kind).built_as or kind
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            cure = "check its spelling, or upgrade transformers"
            if has_own_code:
                cure = "the model brings its own code, which --trust-remote-code would run"
            version = transformers.__version__
            raise ValueError(f"transformers {version} has no model type {kind!r}: {cure}")
    (folder / CONFIG).write_text(json.dumps(fields | {"dtype": _dtype_of(config, dtype)}))
    with _blaming_the_config(config):
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)


def _record_transformers(
    config: dict[str, Any],
    settings: Sequence[Setting],
    dtype: str | None,
    folder: Path,
    trusts_code: bool,
) -> Built:
    def load(fields: dict[str, Any]) -> Any:
        return _load(fields, dtype, folder, trusts_code)

    def outcome_of(chosen: Sequence[Setting]) -> _effects.Outcome:
        fields = copy.deepcopy(original)
        with _quietly():
            _apply(fields, chosen, load)
            return fields, _fields_of(load(fields))

    original = copy.deepcopy(config)
    with _quietly():
        applied, vocabulary = _apply(config, settings, load)
    loaded = load(config)
    outcome = copy.deepcopy(config), _fields_of(loaded)
    _limits.check_relations(loaded, config)
    _state_dtype(config, _fields_of(loaded), _dtype_of(config, dtype))
    _drop(config, [*_STALE_FIELDS, *([] if trusts_code else ["auto_map"])])
    if "auto_map" not in config:  # Without the makers' code, only this name loads the experts.
        config["model_type"] = (
            _families.named(config["model_type"]).built_as or config["model_type"]
        )
    model = _deferred(functools.partial(_constructor(loaded), loaded), config)
    _limits.check_shared_experts(model, config)
    if settings:
        _effects.refuse_ignored(model, settings, outcome, outcome_of)
    config["architectures"] = config.get("architectures") or [type(model).__name__]
    return Built(model, config, applied, vocabulary)


def _apply(
    config: dict[str, Any], settings: Sequence[Setting], load: Callable[[dict[str, Any]], Any]
) -> tuple[list[Setting], Vocabulary]:
    """Changes `config`. Returns the settings as applied, and what they make of the vocabulary."""

    def read(fields: dict[str, Any]) -> Fields:
        return _fields_of(load(fields))

    try:
        first = load(config)
    except ValueError:  # The settings may be its cure.
        for path, value in settings:
            if _fields.get(config, path) is not ABSENT:
                _fields.put(config, path, value)
        first = load(config)
    original, before = copy.deepcopy(config), _fields_of(first)
    applied = _settings.apply(config, before, settings)
    asked = {setting.path for setting in applied}
    if applied:
        _consequences.derive_again(config, original, asked, read)
        _settings.check_in_effect(config, read(config), applied)
        _check_text_config(load(config), applied)
    after = read(config)
    new_ids = _consequences.fit_token_ids(config, before, after, asked)
    assume = _families.of(first).assumptions
    _consequences.reconcile(config, assume(first), asked, lambda: assume(load(config)))
    size = _consequences.vocabulary_size
    return applied, Vocabulary(size(after.values), size(before.values), new_ids)


def _constructor(config: Any) -> Callable[[Any], Module]:
    import transformers

    named = (config.architectures or [None])[0]
    own = {k: v for k, v in getattr(config, "auto_map", {}).items() if k.startswith("AutoModel")}
    if own:
        auto = next((k for k, v in own.items() if v.endswith(f".{named}")), next(iter(own)))
        return functools.partial(getattr(transformers, auto).from_config, trust_remote_code=True)
    kind = _model_class(config, _families.of(config).classes.get(named, named))
    return lambda config: _families.complete(kind._from_config(config))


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
    parts["quantization_config"] = Fields(dict.fromkeys(_declarations.OPTIONS), {}, {})
    values = {"quantization_config": {}, **config.to_dict()}
    if isinstance(getattr(type(config), "num_hidden_layers", None), property):
        with contextlib.suppress(Exception):  # Some have no one count, and raise.
            values["num_hidden_layers"] = config.num_hidden_layers
    aliases = {"torch_dtype": "dtype", **config.attribute_map, **_families.of(config).aliases}
    return Fields(values, aliases, parts, frozenset(inspect.signature(type(config)).parameters))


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


def _record_diffusers(
    config: dict[str, Any], settings: Sequence[Setting], dtype_name: str | None
) -> Built:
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
    applied = _settings.apply(config, Fields(defaults, {}, {}), settings)
    _drop(config, _STALE_FIELDS)
    _limits.check_fields(config)
    dtype = getattr(torch, _dtype_of({**config, "torch_dtype": None}, dtype_name))
    # The library's own `to` would log advice on loading, whatever the dtype.
    model = _deferred(lambda: Module.to(kind.from_config(copy.deepcopy(config)), dtype), config)
    return Built(model, config, applied, Vocabulary(0, 0, {}))

"""Applies `--set FIELD=VALUE` to a config, before the library derives other fields from it."""

import copy
import difflib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardinit import _rules
from shardinit.torch._checkpoint import _fields
from shardinit.torch._checkpoint._fields import ABSENT, FieldPath, Fields

_LAYER_COUNT = re.compile(r"(num|n)_(hidden_)?layers?")
_PER_LAYER = re.compile(r"layer|pattern|_types")
_ROPE = ("rope_parameters", "rope_scaling")


class Setting(NamedTuple):
    path: FieldPath
    value: Any

    @property
    def name(self) -> str:
        return ".".join(self.path)


def apply(config: dict[str, Any], fields: Fields, settings: Sequence[Setting]) -> list[Setting]:
    """Changes `config`. Returns the settings under each name that the file has for them."""
    done: list[Setting] = []
    at_first: dict[FieldPath, object] = {}
    for setting in settings:
        holder, known = config, fields
        path: FieldPath = ()
        for part in setting.path[:-1]:
            name = _own_name(part, path, holder, known)
            path += (name,)
            default = known.values.get(name)
            if holder.get(name) is None:
                holder[name] = copy.deepcopy(default)
            if not isinstance(holder[name], dict):
                raise ValueError(
                    f"--set {setting.name}: {'.'.join(path)} is {holder[name]!r}, which has no "
                    "fields: set all of it, as JSON"
                )
            holder = holder[name]
            known = known.parts.get(name) or Fields(default or {}, {}, {})
        name = _own_name(setting.path[-1], path, holder, known)
        before = holder.get(name, known.values.get(name))
        _check_kind(setting, before)
        at_first.setdefault((*path, name), before)
        value = setting.value
        if isinstance(before, float) and type(value) is int and abs(value) <= sys.float_info.max:
            value = float(value)  # transformers refuses 1 for 1.0.
        for spelling in [(*path, name), *_other_spellings(config, (*path, name), known)]:
            _fields.put(config, spelling, copy.deepcopy(value))
            done.append(Setting(spelling, value))
    for path, before in at_first.items():  # Only now, since a later setting of a count wins.
        if _fields.get(config, path) is not ABSENT:
            holder = _fields.get(config, path[:-1])
            holder.update(dict(_cut_lists(holder, path[-1], before)))
    return done


def _other_spellings(config: Mapping[str, Any], path: FieldPath, known: Fields) -> list[FieldPath]:
    """A file may state a field twice, and one reader takes this one and another that."""
    *level, name = path
    own = known.aliases.get(name, name)
    names = [own, *(alias for alias, target in known.aliases.items() if target == own)]
    paths = [(*level, other) for other in names]
    outer = level[:-1] if level and level[-1] in _ROPE else level
    paths += [(*outer, name), *((*outer, rope, name) for rope in _ROPE)]
    return [other for other in paths if other != path and _fields.get(config, other) is not ABSENT]


def _own_name(name: str, path: FieldPath, holder: Mapping[str, Any], known: Fields) -> str:
    own = known.aliases.get(name, name)
    if own in holder or own in known.values:
        # A file may have the field under another of its names, which would win.
        return next((path for path in holder if known.aliases.get(path) == own), own)
    nested = [path for path in _paths({**known.values, **holder}) if path.endswith(f".{name}")]
    nearest = nested or difflib.get_close_matches(name, [*{*holder, *known.values}])
    cure = _rules.listed([".".join((*path, name)) for name in nearest], 5)
    raise ValueError(
        f"--set names {'.'.join((*path, name))!r}, which this config does not have"
        + (f": the nearest fields are {cure}" if nearest else "")
    )


def _paths(values: Mapping[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        yield str(name)
        if isinstance(value, dict):
            yield from (f"{name}.{path}" for path in _paths(value))


def _check_kind(setting: Setting, before: object) -> None:
    """What is not JSON is taken as text, and the text "False" would count as true."""
    if isinstance(setting.value, str) and isinstance(before, int | float | list | tuple | dict):
        raise ValueError(
            f"--set {setting.name}={setting.value} gives a text, where the config has "
            f"{json.dumps(before)}: write the value as JSON, such as 2, 0.5, false, null or [1,2]"
        )


def _cut_lists(holder: Mapping[str, Any], name: str, before: object) -> Iterator[tuple[str, Any]]:
    """With fewer layers, a list or a pattern with an entry for each layer keeps its first ones."""
    count = holder[name]
    if _LAYER_COUNT.fullmatch(name) and isinstance(count, int) and isinstance(before, int):
        for field, value in holder.items():
            has_entries = isinstance(value, list | str if "pattern" in field else list)
            if _PER_LAYER.search(field) and has_entries and count < len(value) == before:
                yield field, value[:count]


def check_in_effect(config: Mapping[str, Any], fields: Fields, settings: Sequence[Setting]) -> None:
    """A library may compute a field from others, whatever the file says."""
    for path, value in dict(settings).items():
        if path[-1] == "initializer_range" and not value:
            raise ValueError(
                f"--set {'.'.join(path)}={json.dumps(value)} has no effect, because transformers "
                "then draws with 0.02: for zeros, pass a --rule such as '*proj.weight=Constant(0)'"
            )
        found = _fields.get(fields.values, path)
        is_plain = isinstance(value, int | float | str) and path[-1] not in ("dtype", "model_type")
        if is_plain and isinstance(found, int | float | str | None) and found != value:
            holder = _fields.get(config, path[:-1])
            likely = [
                name
                for name, other in holder.items()
                if found is not None
                and found in (other, len(other) if isinstance(other, list | str) else other)
            ]
            likely = difflib.get_close_matches(path[-1], likely, 4, cutoff=0)
            raise ValueError(
                f"--set {'.'.join(path)}={value} has no effect, because the library makes it "
                f"{json.dumps(found)} from other fields: set those"
                + (f", perhaps {_rules.listed(likely, 4)}" if likely else "")
            )

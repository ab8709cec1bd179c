"""Reads and writes the nested fields of a config by their paths."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

FieldPath = tuple[str, ...]

ABSENT: Any = object()
"""The value of a field that a config does not have."""


class Fields(NamedTuple):
    """What a library makes of a config, at one level of its nesting."""

    values: Mapping[str, Any]
    """With the library's defaults for what the file leaves out."""
    aliases: Mapping[str, str]
    parts: Mapping[str, "Fields"]
    """The nested configs that have fields of their own."""
    parameters: frozenset[str] = frozenset()
    """The names that the config's class takes. It computes or ignores the others."""

    def levels(self, path: FieldPath = ()) -> Iterator[tuple[FieldPath, "Fields"]]:
        """This config and those in it."""
        yield path, self
        for name, part in self.parts.items():
            if name != "quantization_config":
                yield from part.levels((*path, name))


def get(config: Any, path: FieldPath) -> Any:
    for name in path:
        config = config.get(name, ABSENT) if isinstance(config, Mapping) else ABSENT
    return config


def put(config: dict[str, Any], path: FieldPath, value: Any) -> None:
    """`ABSENT` removes the field."""
    if value is ABSENT:
        if isinstance(holder := get(config, path[:-1]), dict):
            holder.pop(path[-1], None)
        return
    for name in path[:-1]:
        if config.get(name) is None:
            config[name] = {}
        config = config[name]
    config[path[-1]] = value


def as_json(config: dict[str, Any]) -> bytes:
    return (json.dumps(config, indent=2, sort_keys=True) + "\n").encode()


def differences(old: Any, new: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, Any, Any]]:
    """Each field that differs, with its old value and its new one."""
    if isinstance(old, dict) and isinstance(new, dict):
        for name in sorted({*old, *new}):
            yield from differences(old.get(name, ABSENT), new.get(name, ABSENT), (*path, name))
    elif old != new:
        yield path, old, new

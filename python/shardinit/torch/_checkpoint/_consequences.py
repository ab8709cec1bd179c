"""Brings the other fields of a config in line with those that `--set` has changed.

A file states much that its library once derived, and engines read those fields as they stand.
"""

import copy
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from shardinit.torch._checkpoint import _fields
from shardinit.torch._checkpoint._families import Assumption
from shardinit.torch._checkpoint._fields import ABSENT, FieldPath, Fields

Config = dict[str, Any]
Read = Callable[[Config], Fields]
"""What the library makes of a file. It raises ValueError for one that it refuses."""

TOKEN_ID = re.compile(r"\w+_token_(id|index)")


class Vocabulary(NamedTuple):
    size: int
    """0 for a model without tokens."""
    original_size: int
    new_ids: Mapping[int, int]
    """Of the special tokens that had to move."""


def derive_again(
    config: Config, original: Config, asked: Collection[FieldPath], read: Read
) -> None:
    """A field is derived if the original means the same without it.

    A number that the class takes, such as `head_dim`, may equal its default by choice, and stays.
    """
    before, bare, derived = read(original), original, []
    for path, value, is_parameter in _stated(original, before):
        if path in asked or isinstance(value, dict) or (is_parameter and type(value) is not list):
            continue
        try:
            if read(shorter := _without(bare, [path])).values == before.values:
                bare = shorter
                derived.append(path)
        except ValueError:
            continue
    derived = [path for path in derived if not any(path[: len(top)] == top for top in asked)]
    fresh = read(_without(config, derived))
    for path in derived:
        old, new = _fields.get(before.values, path), _fields.get(fresh.values, path)
        stated = _fields.get(config, path)
        # A list that only had to be cut keeps the file's spelling.
        kept = old[: len(stated)] if isinstance(old, list) and isinstance(stated, list) else old
        if new is not ABSENT and new != kept:
            _fields.put(config, path, new)

    after = read(config)
    for path, value, _ in list(_stated(config, after)):
        old, new = _fields.get(before.values, path), _fields.get(after.values, path)
        # The library overrules these, whatever the file says.
        if path not in asked and type(value) is type(new) is int and value == old != new:
            _fields.put(config, path, new)


def _stated(config: Config, fields: Fields) -> Iterator[tuple[FieldPath, Any, bool]]:
    for level, known in fields.levels():
        if isinstance(holder := _fields.get(config, level), dict):
            for name, value in holder.items():
                yield (*level, name), value, name in known.parameters


def _without(config: Config, paths: Sequence[FieldPath]) -> Config:
    config = copy.deepcopy(config)
    for path in paths:
        _fields.put(config, path, ABSENT)
    return config


def reconcile(
    config: Config,
    before: Sequence[Assumption],
    asked: Collection[FieldPath],
    assumptions: Callable[[], Sequence[Assumption]],
) -> None:
    """Makes the fields that only engines read agree with those that transformers builds from."""
    for number, old in enumerate(before):
        field, value, twin, is_implied = assumptions()[number]
        stated = _fields.get(config, field)
        if stated == value or (stated is ABSENT and is_implied):
            continue
        follows = field not in asked and (twin in asked if twin else stated == old.value)
        if stated is ABSENT or follows:
            _fields.put(config, field, value)
        elif twin and twin not in asked:
            _fields.put(config, twin, stated)
        else:
            name = ".".join(field)
            raise ValueError(
                f"engines would read the config's {name} as {stated}, but transformers builds the "
                f"model as if it were {value}: give it that value, or change the fields that it "
                "follows from"
            )


def fit_token_ids(
    config: Config, before: Fields, after: Fields, asked: Collection[FieldPath]
) -> dict[int, int]:
    """Gives the special tokens that a smaller vocabulary leaves out its last free ids.

    Returns the new id of each.
    """
    new_ids: dict[int, int] = {}
    tokens = {
        (*level, name): known.values[name]
        for level, known in after.levels()
        for name in filter(TOKEN_ID.fullmatch, known.values)
    }
    taken = {token for value in tokens.values() for token in ids_in(value)}
    for path, value in sorted(tokens.items()):
        old_size, size = (vocabulary_size(fields.values, path[:-1]) for fields in (before, after))
        beyond = [token for token in ids_in(value) if token >= size > 0]
        if beyond and path in asked:
            raise ValueError(
                f"--set {'.'.join(path)}={value} is beyond the vocabulary of {size} tokens: "
                "choose a lower id, or a larger vocab_size"
            )
        # One that was beyond the old vocabulary too stands for no token.
        for token in (token for token in beyond if token < old_size):
            if token not in new_ids:
                new_ids[token] = next((n for n in reversed(range(size)) if n not in taken), 0)
                taken.add(new_ids[token])
            value = replaced(value, new_ids)
            _fields.put(config, path, value)
    return new_ids


def ids_in(value: object) -> list[int]:
    """A field may have one token, several or none."""
    return [item for item in (value if isinstance(value, list) else [value]) if type(item) is int]


def replaced(value: Any, new_ids: Mapping[int, int]) -> Any:
    if isinstance(value, list):
        return [replaced(token, new_ids) for token in value]
    return new_ids.get(value, value) if type(value) is int else value


def vocabulary_size(values: Any, level: FieldPath = ()) -> int:
    """Of the language model at this level of a config, or 0 if there is none."""
    paths = (*level, "text_config", "vocab_size"), (*level, "vocab_size")
    sizes = (_fields.get(values, path) for path in paths)
    return next((size for size in sizes if type(size) is int), 0)

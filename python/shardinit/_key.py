"""Keys: two 32-bit words that select a stream of values."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import SupportsIndex

from shardinit import _core


@dataclass(frozen=True, slots=True, init=False)
class Key:
    """The same two words as JAX's default key. `Key(words)` restores a stored key.

    Args:
        words: Two integers in [0, 2^32).

    Raises:
        ValueError: There are not two words, or one is out of range.
        TypeError: A word is not an integer.
    """

    words: tuple[int, int]

    def __init__(self, words: Iterable[SupportsIndex]) -> None:
        numbers = tuple(map(operator.index, words))
        if len(numbers) != 2 or not (0 <= numbers[0] < 2**32 and 0 <= numbers[1] < 2**32):
            raise ValueError(f"a key is two words in [0, 2^32), not {words!r}")
        object.__setattr__(self, "words", numbers)

    def fold_in(self, data: SupportsIndex | str) -> Key:
        """Derives a key whose values are independent of this one's.

        Args:
            data: A name, or a number in [0, 2^32) as `jax.random.fold_in` takes.

        Raises:
            ValueError: The number is out of range.
            TypeError: `data` is neither a string nor an integer.

        Examples:
            >>> key(42).fold_in("layers.0.wq") == key(42).fold_in("layers.0.wk")
            False
        """
        if isinstance(data, str):
            return Key(_core.fold_in_name(self.words, data.encode()))
        return Key(_core.fold_in_number(self.words, data))


KeyLike = Key | SupportsIndex


def key(seed: KeyLike) -> Key:
    """Makes a key.

    Args:
        seed: An integer in [0, 2^64), or a key.

    Returns:
        The seed's key. A key is returned as it is.

    Raises:
        ValueError: The seed is out of range.
        TypeError: It is neither an integer nor a `Key`.

    Examples:
        >>> key(2**32 + 7).words
        (1, 7)
    """
    if isinstance(seed, Key):
        return seed
    try:
        number = operator.index(seed)
    except TypeError:
        raise TypeError(
            f"a key must be a shardinit.Key or an integer seed, not {type(seed).__name__}; "
            "shardinit.Key(jax.random.key_data(k)) converts a JAX key"
        ) from None
    if not 0 <= number < 2**64:
        raise ValueError(f"seed must be in [0, 2^64), not {number}")
    return Key(divmod(number, 2**32))

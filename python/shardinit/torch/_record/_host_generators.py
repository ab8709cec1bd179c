"""The states of NumPy's and Python's global generators, to tell whether code has used them.

Asking the usual generators for their states takes longer than a step takes to record, so their
memory is read. Any other generator is asked.
"""

import array
import ctypes
import functools
import pickle
import random

import numpy as np

_MT19937_BYTES = 4 * 625  # its words, and its position among them


def states() -> dict[str, object]:
    return {"NumPy's": _numpy_state(), "Python's": _python_state()}


def _numpy_state() -> bytes:
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is np.random.MT19937:
        return ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    return pickle.dumps(generator.state)


def _python_state() -> object:
    generator = getattr(random.getstate, "__self__", None)
    if type(generator) is random.Random and _is_state_in_fields():
        return _fields_of(generator), vars(generator).copy()
    return random.getstate()


def _fields_of(generator: random.Random) -> bytes:
    """The object's fields in C, without its count of references. In CPython `id` is an address."""
    start, stop = object.__basicsize__, random.Random.__mro__[1].__basicsize__
    return ctypes.string_at(id(generator) + start, stop - start)


@functools.cache
def _is_state_in_fields() -> bool:
    """Tries a generator of our own: the fields must have its words, and follow its position."""
    generator = random.Random(0)
    generator.random()
    fields, words = _fields_of(generator), array.array("I", generator.getstate()[1][:-1])
    generator.random()
    return words.tobytes() in fields and _fields_of(generator) != fields

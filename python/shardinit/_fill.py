"""Filling arrays in place, and making new ones."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import ml_dtypes  # noqa: F401 (gives NumPy the name "bfloat16")
import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardinit import _arrays, _core, _index, _key
from shardinit._distributions import Bits, Distribution, fields_of
from shardinit._finish import Finish

Algorithm = Literal["philox", "threefry"]
Array = TypeVar("Array")


def fill(
    out: Array,
    key: _key.KeyLike,
    dist: Distribution,
    *,
    global_shape: Sequence[int] | int | None = None,
    offset: Sequence[int] | int | None = None,
    algorithm: Algorithm = "philox",
    threads: int | None = None,
) -> Array:
    """Writes into `out` the values that it has as a part of a global array, and returns it.

    Args:
        out: A writable array with the buffer protocol or DLPack, on the CPU or a CUDA device, with
            any strides. On a GPU the write is enqueued on the array's current stream.
        key: A key, or an integer seed.
        dist: The distribution.
        global_shape: The shape of the whole array. By default `out` is the whole.
        offset: The index of the first element of the block, zeros by default; or an integer, which
            makes `out` a flat range of the array in row-major order.
        algorithm: "philox", or "threefry" for JAX's numbers.
        threads: The most CPU threads to use. By default OpenMP's count.

    Raises:
        ValueError: The shard does not lie in the global shape, `out` is read-only or overlaps
            itself, the algorithm is unknown, or it cannot draw this distribution in this dtype.
            Nothing has been written.
        TypeError: `out` is not an array of a supported dtype, or another argument has the wrong
            type.

    Examples:
        >>> import shardinit as si
        >>> rows = np.empty((2, 8), "float32")
        >>> _ = si.fill(rows, 42, si.Normal(), global_shape=(4, 8), offset=(2, 0))
        >>> np.array_equal(rows, si.generate(42, si.Normal(), (4, 8))[2:])
        True
    """
    words, fields = _key.key(key).words, fields_of(dist)
    memory, stream = _arrays.export(out)
    _core.fill(memory, words, fields, global_shape, offset, None, algorithm, threads, stream)
    return out


class Fill(NamedTuple):
    """The arguments of one `fill` in a batch."""

    out: Any
    key: _key.KeyLike
    dist: Distribution
    global_shape: Sequence[int] | int | None = None
    offset: Sequence[int] | int | None = None


def fill_batch(
    batch: Iterable[Fill], *, algorithm: Algorithm = "philox", threads: int | None = None
) -> None:
    """Does many fills in one call. All are checked first, and the threads share all the work.

    Args:
        batch: Each is a `Fill`, or a tuple of its fields. The arrays are all on the CPU, or all on
            one stream of one GPU.
        algorithm: "philox", or "threefry" for JAX's numbers.
        threads: The most CPU threads to use. By default OpenMP's count.

    Raises:
        ValueError: As for `fill`, with the position in the batch; or two different fills write
            the same memory. Nothing has been written.
        TypeError: As for `fill`.

    Examples:
        >>> import shardinit as si
        >>> qkv = np.empty((3, 4, 8), "float32")
        >>> keys = [si.key(42).fold_in(name) for name in "qkv"]
        >>> si.fill_batch(si.Fill(part, key, si.Normal()) for part, key in zip(qkv, keys))
        >>> np.array_equal(qkv[1], si.generate(keys[1], si.Normal(), (4, 8)))
        True
    """
    if isinstance(batch, Fill):
        raise TypeError("fill_batch takes many fills, not one: put it in a list")
    calls: list[tuple[object, ...]] = []
    for given in batch:
        try:
            out, key, dist, global_shape, offset = given if type(given) is Fill else Fill(*given)
            words, fields = _key.key(key).words, fields_of(dist)
            memory, stream = _arrays.export(out)
        except (TypeError, ValueError) as error:
            error.add_note(f"in fill {len(calls)} of the batch")
            raise
        calls.append((memory, words, fields, global_shape, offset, None, stream, None))
    _core.fill_batch(calls, algorithm, threads)


def generate(
    key: _key.KeyLike,
    dist: Distribution,
    shape: Sequence[int] | int,
    dtype: DTypeLike | None = None,
    *,
    index: _index.Index = None,
    algorithm: Algorithm = "philox",
    threads: int | None = None,
) -> NDArray[Any]:
    """Makes a NumPy array, or a part of one at the cost of that part.

    Args:
        key: A key, or an integer seed.
        dist: The distribution.
        shape: The shape of the whole array.
        dtype: By default float32, and uint32 for `Bits`.
        index: Integers, slices, `...` and `None`, as NumPy takes them.
        algorithm: "philox", or "threefry" for JAX's numbers.
        threads: The most CPU threads to use. By default OpenMP's count.

    Returns:
        A new array, equal to the whole one at `index`.

    Raises:
        ValueError: The shape is negative or too large, the algorithm is unknown, or it cannot draw
            this distribution in this dtype.
        IndexError: `index` does not fit the shape.
        TypeError: The dtype is not supported, or another argument has the wrong type.

    Examples:
        >>> import shardinit as si
        >>> si.generate(0, si.Uniform(), (2**30, 2**30), index=np.s_[-1, :6:2]).shape
        (3,)
    """
    if dtype is None:
        dtype = np.uint32 if isinstance(dist, Bits) else np.float32
    whole = tuple(_core.checked_shape(shape))
    ranges, result_shape = _index.select(() if index is None else index, whole)
    out = np.empty([len(taken) for taken in ranges], dtype)
    # A backward range is the forward one, written backward.
    flipped = tuple(d for d, taken in enumerate(ranges) if taken.step < 0)
    backward = np.flip(out, flipped) if flipped else out
    forward = [taken if taken.step > 0 else taken[::-1] for taken in ranges]
    fill_block(backward, _key.key(key), dist, whole, forward, algorithm, threads)
    return out if out.shape == result_shape else out.reshape(result_shape)


def fill_block(
    out: object,
    key: _key.Key,
    dist: Distribution,
    global_shape: Sequence[int],
    ranges: Sequence[range],
    algorithm: Algorithm,
    threads: int | None = None,
    finish: Finish | None = None,
) -> None:
    """`fill` for the block that takes a rising range of indices in each dimension.

    With a `finish`, the draw is of `finish.drawn` and `out` is of `finish.dtype`. It is still one
    kernel call. A finish that is not safe for the draw raises ValueError, and nothing is written.
    """
    offset = [taken.start if taken else 0 for taken in ranges]
    step = [taken.step if len(taken) > 1 else 1 for taken in ranges]
    fields = fields_of(dist)
    memory, stream = _arrays.export(out)
    steps = None if finish is None else finish.text
    _core.fill(
        memory, key.words, fields, global_shape, offset, step, algorithm, threads, stream, steps
    )

"""Which part of which global tensor a tensor holds: as a DTensor, by a mark, or in a stack."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from shardinit import _core
from shardinit.torch._compat import _tensors
from shardinit.torch._sharding import _layouts, _placements, _tensor_parallel, _wrappers, _zero
from shardinit.torch._sharding._layouts import Layout, row_major
from shardinit.torch._sharding._placements import Segments

Tensor = TypeVar("Tensor", bound=torch.Tensor)
ShardIndex = int | slice | Sequence[slice | Sequence[slice]]

_MARK = "_shardinit_shard"
_FIELDS = ("global_shape", "global_offsets", "local_offsets", "local_sizes")
_SIGNS_OF_A_SPLIT = frozenset({_MARK, *_FIELDS, _zero.PARTITION, _tensor_parallel.SPLIT_FLAG})


class Part(NamedTuple):
    """Some elements of a shard, by their row-major indices in it and in the global tensor."""

    local: Layout
    index: Layout  # type: ignore[assignment]


class Shard(NamedTuple):
    global_shape: tuple[int, ...]
    local_shape: tuple[int, ...]
    parts: tuple[Part, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Shard":
        layout = row_major(shape)
        return cls(shape, shape, () if 0 in shape else (Part(layout, layout),))

    @classmethod
    def flat(cls, shape: tuple[int, ...], local: tuple[int, ...], offset: int) -> "Shard":
        """A range in row-major order. What lies beyond the end is padding."""
        count = min(math.prod(local), math.prod(shape) - offset)
        part = Part(Layout((count,), (1,)), Layout((count,), (1,), offset))
        return cls(shape, local, (part,) if count > 0 else ())

    @classmethod
    def of_segments(
        cls, shape: tuple[int, ...], local: tuple[int, ...], held: Sequence[Segments]
    ) -> "Shard":
        placed = []
        for segments in held:
            starts = itertools.accumulate(map(len, segments), initial=0)
            pairs = zip(starts, segments, strict=False)
            placed.append(
                [(range(at, at + len(segment)), segment) for at, segment in pairs if segment]
            )
        parts = (
            Part(
                _layouts.block(local, [place for place, _ in choice]),
                _layouts.block(shape, [indices for _, indices in choice]),
            )
            for choice in itertools.product(*placed)
        )
        return cls(shape, local, tuple(parts))


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def at(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Those positions of a tensor's storage."""
    return tensor.as_strided(layout.shape, layout.strides, layout.offset)


def part_at(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """As `at`, but it may be the tensor itself, since `as_strided` releases the GIL."""
    return tensor if layout == layout_of(tensor) else at(tensor, layout)


def pieces(local: torch.Tensor, shard: Shard) -> list[tuple[torch.Tensor, Layout]]:
    """Views that together are the local tensor, each with its global row-major indices."""
    local, order = local.detach() if local.requires_grad else local, row_major(shard.local_shape)
    if len(shard.parts) == 1 and shard.parts[0].local == order:
        return [(local, shard.parts[0].index)]
    return [
        (at(local, positions), index)
        for part in shard.parts
        for positions, index in _layouts.translate(part, order, layout_of(local))
    ]


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that has this rank's values."""
    partition = _zero.zero_partition(tensor)
    return _wrappers.unwrap(tensor) if partition is None else partition


def is_plainly_whole(tensor: torch.Tensor, owner: torch.nn.Module | None = None) -> bool:
    """Quick, and true only of a plain dense tensor that has nothing for `shard_of` to look into."""
    return (
        type(tensor) in _wrappers.PLAIN_CLASSES
        and _SIGNS_OF_A_SPLIT.isdisjoint(tensor.__dict__)
        and (owner is None or owner.__dict__.keys().isdisjoint(_tensor_parallel.LAYER_ATTRIBUTES))
        and tensor.layout == torch.strided
        and _MARK not in tensor.untyped_storage().__dict__
    )


def shard_of(tensor: torch.Tensor, owner: torch.nn.Module | None = None) -> Shard | None:
    """What `local_of(tensor)` holds, or None for a tensor that is simply all there is."""
    if _tensors.is_dtensor(tensor):
        held = _placements.segments_of(tensor)
        shapes = tuple(tensor.shape), tuple(_tensors.unwrap_dtensor(tensor).shape)
        return Shard(*shapes, ()) if held is None else Shard.of_segments(*shapes, held)
    if (mark := getattr(tensor, _MARK, None)) is not None:
        return _marked(tuple(tensor.shape), *mark)
    if (mark := _mark_of_alias(tensor)) is not None:
        return _marked(tuple(tensor.shape), *mark)
    if _is_checkpointable(tensor):
        return _checkpointed(tensor)
    if _zero.zero_partition(tensor) is not None:
        shape, offset = _zero.zero_range(tensor)
        return Shard.flat(shape, tuple(local_of(tensor).shape), offset)
    if (split := _tensor_parallel.split_of(tensor, owner)) is not None:
        return _marked(tuple(tensor.shape), *split)
    return None


def has_mark(tensor: torch.Tensor) -> bool:
    """Whether `mark_shard`, or the fields for PyTorch's checkpoints, say what it is."""
    return _MARK in vars(tensor) or _is_checkpointable(tensor) or _mark_of_alias(tensor) is not None


def is_marked(tensor: torch.Tensor, owner: torch.nn.Module) -> bool:
    """Whether it is a shard by its attributes, which a tensor computed from it would lack."""
    is_described = _MARK in vars(tensor) or _is_checkpointable(tensor)
    if not is_described and not _tensor_parallel.says_it_is_split(tensor):
        return False
    try:
        shard = shard_of(tensor, owner)
    except ValueError:
        return True
    return shard is not None and shard.local_shape != shard.global_shape


def marks_on_storage(tensor: torch.Tensor) -> dict[Layout, Any]:
    """`weight.data` is another object than `weight`, so the storage knows the marks on it too."""
    marks: dict[Layout, Any] = vars(tensor.untyped_storage()).get(_MARK, {})
    return marks


def _mark_of_alias(tensor: torch.Tensor) -> Any:
    if torch.compiler.is_compiling() or tensor.layout != torch.strided:
        return None
    marks = marks_on_storage(tensor)
    return marks.get(layout_of(tensor)) if marks else None


def outputs(tensor: torch.Tensor, shard: Shard) -> list[tuple[torch.Tensor, Layout]]:
    """All the memory that a fill of a sharded tensor must write."""
    found = pieces(local_of(tensor), shard)
    if _zero.is_gathered(tensor):
        found.append((tensor.detach(), row_major(shard.global_shape)))
    return found


def _segments(entry: Any, size: int) -> Segments:
    slices: Sequence[slice] = entry if isinstance(entry, list | tuple) else [entry]
    if not all(isinstance(cut, slice) for cut in slices):
        raise TypeError(
            f"index must have a slice or a list of slices for each dimension, not {entry!r}"
        )
    segments = [range(size)[cut] for cut in slices]
    for given, segment in zip(slices, segments, strict=True):
        if segment.step < 0:
            raise ValueError(f"index must rise, but has {given}")
    return segments


def _marked(local: tuple[int, ...], shape: tuple[int, ...], index: Any) -> Shard:
    if isinstance(index, int):
        if index < 0 or index + math.prod(local) > math.prod(shape):
            raise ValueError(
                f"flat offset {index} plus {math.prod(local)} elements is outside global shape "
                f"{shape}; mark a padded shard without its padding"
            )
        return Shard.flat(shape, local, index)
    if len(index) > len(shape):
        raise ValueError(f"index {index} has more entries than global shape {shape} has dimensions")
    entries = [*index, *[slice(None)] * (len(shape) - len(index))]
    held = [_segments(entry, size) for entry, size in zip(entries, shape, strict=True)]
    selected = tuple(sum(map(len, segments)) for segments in held)
    if selected != local:
        raise ValueError(
            f"index {index} selects shape {selected} of global shape {shape}, "
            f"but the tensor has shape {local}"
        )
    return Shard.of_segments(shape, local, held)


def _is_checkpointable(tensor: torch.Tensor) -> bool:
    """Whether it has the fields of `torch.distributed.checkpoint`'s `CheckpointableTensor`."""
    return hasattr(tensor, "global_offsets") and all(hasattr(tensor, name) for name in _FIELDS)


def _checkpointed(tensor: Any) -> Shard:
    """Elements outside its blocks are padding."""
    shape, local, parts = tuple(tensor.global_shape), tuple(tensor.shape), []
    blocks = tensor.global_offsets, tensor.local_offsets, tensor.local_sizes
    if len(set(map(len, blocks))) > 1 or any(isinstance(b, int) for one in blocks for b in one):
        raise ValueError(
            "global_offsets, local_offsets and local_sizes must each have a tuple for every block"
        )
    for start, local_start, sizes in zip(*blocks, strict=True):
        parts.append(Part(_block_in(local, local_start, sizes), _block_in(shape, start, sizes)))
    return Shard(shape, local, tuple(part for part in parts if part.local.count))


def _block_in(shape: tuple[int, ...], start: Sequence[int], sizes: Sequence[int]) -> Layout:
    ranges = [range(first, first + size) for first, size in zip(start, sizes, strict=False)]
    fits = (0 <= at.start <= at.stop <= end for at, end in zip(ranges, shape, strict=False))
    if not len(start) == len(sizes) == len(shape) or not all(fits):
        raise ValueError(f"a block of local_sizes {sizes} at offsets {start} is outside {shape}")
    return _layouts.block(shape, ranges)


def mark_shard(tensor: Tensor, global_shape: Sequence[int], index: ShardIndex) -> Tensor:
    """Declares a plain tensor to be `global[index]`, and returns it.

    `fill_`, the init functions and `materialize` then give it that part of the global values, with
    the global fans. The mark holds for `.data` and `.detach()`, but not for a copy, nor for a
    slice or another view, whose random fill is an error.

    Args:
        tensor: A tensor or parameter, real or on meta.
        global_shape: The shape of the unsplit tensor.
        index: A slice or a list of slices for each dimension, whole if left out; or an integer,
            the offset of a flat row-major range.

    Returns:
        `tensor` itself.

    Raises:
        ValueError: The index does not select the tensor's shape.
        TypeError: The index has another form, or the tensor is a DTensor.

    Examples:
        >>> gate_and_up = [slice(0, 6), slice(12, 18)]
        >>> _ = mark_shard(torch.empty(12, 8), (24, 8), (gate_and_up, slice(None)))
    """
    if not isinstance(tensor, torch.Tensor) or _tensors.is_dtensor(tensor):
        raise TypeError(f"tensor must be a plain torch.Tensor, not {type(tensor).__name__}")
    shape = tuple(_core.checked_shape(global_shape))
    entries: Any
    if isinstance(index, slice):
        entries = (index,)
    elif isinstance(index, list | tuple):
        entries = tuple(index)
    else:
        entries = operator.index(index)  # type: ignore[arg-type]
    _marked(tuple(tensor.shape), shape, entries)
    vars(tensor)[_MARK] = shape, entries
    vars(tensor.untyped_storage()).setdefault(_MARK, {})[layout_of(tensor)] = shape, entries
    return tensor

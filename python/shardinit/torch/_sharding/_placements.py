"""Which global indices a DTensor's local tensor holds."""

import math
from typing import Any

from shardinit.torch._compat import _tensors

Segments = list[range]
"""Along one dimension, the global indices that a local tensor holds, in its own order."""


def _chunk(segments: Segments, count: int, index: int) -> Segments:
    """Piece `index` of `torch.chunk`, which is empty where that gives too few."""
    size = -(-sum(map(len, segments)) // count)
    start, piece = index * size, []
    for segment in segments:
        piece.append(segment[max(0, start) : max(0, start + size)])
        start -= len(segment)
    return [segment for segment in piece if segment]


Cut = tuple[int, int, int]
"""One mesh dimension's cut of a tensor dimension: its size, this rank's index, its split factor."""


def _in_mesh_order(length: int, cuts: list[Cut]) -> Segments:
    """As `distribute_tensor` cuts: a strided shard takes its piece of each of `factor` chunks."""
    segments = [range(length)]
    for count, index, factor in cuts:
        chunks = (_chunk(segments, factor, part) for part in range(factor))
        segments = [segment for chunk in chunks for segment in _chunk(chunk, count, index)]
    return segments


def _as_fsdp_cuts(length: int, cuts: list[Cut]) -> Segments | None:
    """FSDP2 cuts what tensor parallelism has left, and records that order as a split factor. With
    uneven sizes that is not always what `_in_mesh_order` makes of the same placements."""
    for i, (count, index, factor) in enumerate(cuts):
        if factor > 1:
            if factor != math.prod(later for later, _, _ in cuts[i + 1 :]):
                return None
            return _as_fsdp_cuts(length, [*cuts[:i], *cuts[i + 1 :], (count, index, 1)])
    return _in_mesh_order(length, cuts)


def segments_of(tensor: Any) -> list[Segments] | None:
    """For each dimension; None on a rank that is not in the mesh."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    cuts: list[list[Cut]] = [[] for _ in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if mesh.size(axis) == 1 or placement.is_replicate():
            continue
        if placement.is_partial():
            raise ValueError(
                f"placement {placement!r} on mesh dimension {axis} makes each value a sum over "
                f"{mesh.size(axis)} ranks: fill a Replicate or Shard tensor and redistribute it"
            )
        factor = _tensors.split_factor(placement)
        if factor is None and not placement.is_shard():
            raise ValueError(f"placement {placement!r} is not Shard, _StridedShard or Replicate")
        if coordinate is not None:
            cuts[placement.dim].append((mesh.size(axis), coordinate[axis], factor or 1))
    if coordinate is None:
        return None

    local_shape = _tensors.unwrap_dtensor(tensor).shape
    for cut_up in (_as_fsdp_cuts, _in_mesh_order):
        held = [cut_up(*axis_cuts) for axis_cuts in zip(tensor.shape, cuts, strict=True)]
        found = [segments for segments in held if segments is not None]
        shape = tuple(sum(map(len, segments)) for segments in found)
        if len(found) == len(held) and (
            shape == local_shape or math.prod(shape) == 0 == local_shape.numel()
        ):
            return found
    raise ValueError(
        f"the local shape {tuple(local_shape)} is not the {shape} that placements "
        f"{tensor.placements} give global shape {tuple(tensor.shape)} on this rank"
    )

"""From what each rank and device holds to the summary of the model, the same on all of them."""

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from shardinit import _core, _rules
from shardinit._model_plan import ModelPlan
from shardinit._summary import reading
from shardinit._summary.reading import Held
from shardinit._summary.report import Summary
from shardinit._summary.tensor import TensorSummary

Exchange = Callable[[Any], list[Any]]
"""Every process calls it with an object, and gets those of all, in one order."""

# A part is about 1 KiB, and a process has at most about this many of the others' at once.
_PARTS_IN_A_ROUND = 4096


class _Region(NamedTuple):
    """Tells the shards of a tensor apart, however each holder has cut its own into blocks."""

    first: int
    size: int
    index_sum: int


class _Part(NamedTuple):
    position: int
    held: Held  # without its blocks
    region: _Region
    summary: _core.ShardSummary
    planned_std: float | None


def combine(
    holdings: Iterable[Held], plan: ModelPlan | None, exchange: Exchange = lambda own: [own]
) -> Summary:
    """`holdings` should be lazy: an error in it is then raised on every process, and none waits."""
    try:
        parts = _parts_of(holdings, plan)
    except Exception as error:
        exchange(f"{type(error).__name__}: {error}")
        raise
    sizes = exchange(len(parts))
    for rank, size in enumerate(sizes):
        if isinstance(size, str):
            raise RuntimeError(f"the summary has failed in process {rank}, with {size}")
    if not any(sizes):
        raise ValueError("the model has no tensors to summarize")

    rounds: list[list[_Part]] = [[] for _ in range(0, sum(sizes), _PARTS_IN_A_ROUND)]
    for part in parts:
        rounds[zlib.crc32(part.held.name.encode()) % len(rounds)].append(part)
    del parts
    tensors, saved = [], []
    order: dict[str, tuple[int, int]] = {}
    while rounds:
        by_name = defaultdict(list)
        for rank, theirs in enumerate(exchange(rounds.pop())):
            for part in theirs:
                order.setdefault(part.held.name, (rank, part.position))
                by_name[part.held.name].append(part)
        for name, its_parts in by_name.items():
            with _rules.naming(name):
                tensor, checksum = _whole(its_parts)
            tensors.append(tensor)
            if tensor.is_saved:
                saved.append((name, tensor.dtype, tensor.shape, checksum))
    tensors.sort(key=lambda tensor: order[tensor.name])
    return Summary(tensors, f"{_core.model_digest(saved):016x}")


def _parts_of(holdings: Iterable[Held], plan: ModelPlan | None) -> list[_Part]:
    if not isinstance(plan, ModelPlan | None):
        raise TypeError(f"plan must be what plan() returns, not {type(plan).__name__}")
    planned = {
        name: tensor.std for tensor in plan or () for name in tensor.layer_names or (tensor.name,)
    }
    parts: list[_Part] = []
    for held in holdings:
        with _rules.naming(held.name):
            summary = reading.summarize(held)
        blocks = [block for block in held.blocks if block.size]
        region = _Region(
            min((block.first for block in blocks), default=0),
            sum(block.size for block in blocks),
            sum(block.index_sum for block in blocks),
        )
        described = held._replace(blocks=())
        parts.append(_Part(len(parts), described, region, summary, planned.get(held.name)))
    # Either may have more than the other. If both do, equal names may mean different tensors.
    names = {part.held.name for part in parts}
    missing = sorted(name for name in planned.keys() - names if planned[name] is not None)
    if missing and (unplanned := sorted(names - planned.keys())):
        raise ValueError(
            f"the plan has {_rules.listed(missing, 3)}, and the model "
            f"{_rules.listed(unplanned, 3)}: give summary the prefix, aliases and stacked that "
            "plan had, and aliases for layers that have moved"
        )
    return parts


def _whole(parts: list[_Part]) -> tuple[TensorSummary, int]:
    """With its checksum, which has that of each different replica. So a tensor whose replicas
    disagree has the digest of none of them."""
    held = parts[0].held
    replicas: dict[_Region, dict[int, list[_Part]]] = defaultdict(lambda: defaultdict(list))
    for part in parts:
        if (part.held.dtype, part.held.shape) != (held.dtype, held.shape):
            raise ValueError(
                f"it is {held.dtype} {held.shape} on {held.holder}, but {part.held.dtype} "
                f"{part.held.shape} on {part.held.holder}: give different tensors different names"
            )
        replicas[part.region][part.summary.checksum].append(part)
    _check_cover(replicas, held.shape)

    total, checksum = _core.ShardSummary(), 0
    disagreements = []
    for region in sorted(replicas):
        versions = list(replicas[region].values())
        # The statistics are those of the worst replica, so that no NaN is hidden.
        total.add(max((same[0].summary for same in versions), key=lambda one: one.nonfinite))
        checksum = (checksum + sum(replicas[region])) % 2**64
        if len(versions) > 1:
            holders = ([part.held.holder for part in same] for same in versions)
            disagreements.append(" against ".join(map(_listed_holders, holders)))
    digest = _core.tensor_digest((held.name, held.dtype, held.shape, checksum))
    return TensorSummary(
        name=held.name,
        shape=held.shape,
        dtype=held.dtype,
        digest=f"{digest:016x}",
        count=total.count,
        mean=total.mean,
        std=math.sqrt(total.variance),
        min=total.min,
        max=total.max,
        zeros=total.zeros,
        nonfinite=total.nonfinite,
        histogram=tuple(total.counts),
        histogram_exponent=total.exponent,
        disagreements=tuple(disagreements),
        planned_std=next((p.planned_std for p in parts if p.planned_std is not None), None),
        is_buffer=held.is_buffer,
        is_saved=held.is_saved,
    ), checksum


def _listed_holders(holders: list[str]) -> str:
    more = f" and {len(holders) - 3} more" if len(holders) > 3 else ""
    return ", ".join(holders[:3]) + more


def _check_cover(regions: Iterable[_Region], shape: tuple[int, ...]) -> None:
    size, found = math.prod(shape), sum(region.size for region in regions)
    if found < size:
        raise ValueError(
            f"the shards have {found:,} of the {size:,} elements of shape {shape}: call summary "
            "on every rank that holds a part, with a group that has them all"
        )
    if found > size or sum(region.index_sum for region in regions) != size * (size - 1) // 2:
        raise ValueError(
            f"its shards of shape {shape} overlap without being equal: mend their marks, or "
            "summarize ranks that cut it differently in groups of their own"
        )

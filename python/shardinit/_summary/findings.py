"""What needs a look in a model's tensors, worst first."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator

from shardinit import _rules
from shardinit._model_plan import folded_names, layer_numbers, without_layer_numbers
from shardinit._summary.tensor import TensorSummary


def grouped(
    tensors: Iterable[TensorSummary], key: Callable[[TensorSummary], Hashable]
) -> list[list[TensorSummary]]:
    groups: dict[Hashable, list[TensorSummary]] = {}
    for tensor in tensors:
        groups.setdefault(key(tensor), []).append(tensor)
    return list(groups.values())


def kind_of(tensor: TensorSummary) -> str:
    return without_layer_numbers(tensor.name)


def spread_of(tensors: Iterable[TensorSummary]) -> str:
    """One figure where the layers agree within a twentieth, and otherwise their range."""
    stds = sorted(tensor.std for tensor in tensors if not math.isnan(tensor.std)) or [math.nan]
    if stds[-1] > 1.05 * stds[0]:
        return f"{stds[0]:.3g} to {stds[-1]:.3g}"
    return f"{stds[len(stds) // 2]:.3g}"


def findings_in(tensors: Collection[TensorSummary]) -> Iterator[str]:
    for group in grouped((tensor for tensor in tensors if tensor.nonfinite), kind_of):
        found, count = sum(t.nonfinite for t in group), sum(t.count for t in group)
        yield f"non-finite values: {_names_of(group)} ({found:,} of {count:,})"

    torn = (tensor for tensor in tensors if tensor.disagreements)
    for group in grouped(torn, lambda tensor: (kind_of(tensor), tensor.disagreements)):
        first, *others = group[0].disagreements
        more = f", and in {len(others)} more of the shards" if others else ""
        yield f"replicas disagree: {_names_of(group)} ({first}{more})"

    for group in grouped(filter(_looks_random, tensors), lambda tensor: tensor.digest):
        if len(group) > 1:
            yield f"equal to one another: {_names_of(group)}"

    for group in grouped(filter(_is_off_plan, tensors), lambda t: (kind_of(t), t.planned_std)):
        figures = f"std {spread_of(group)}, planned {group[0].planned_std:.3g}"
        yield f"not the planned spread: {_names_of(group)} ({figures})"


def _names_of(tensors: Collection[TensorSummary]) -> str:
    """Ranges of both layers and experts may take in other tensors, and are not used then."""
    texts = []
    for kind in grouped(tensors, kind_of):
        names = [tensor.name for tensor in kind]
        numbers = zip(*map(layer_numbers, names), strict=True)
        is_exact = math.prod(len(set(column)) for column in numbers) == len(names)
        texts.append(folded_names(names) if is_exact else _rules.listed(names, 4))
    return ", ".join(texts)


def _looks_random(tensor: TensorSummary) -> bool:
    """Tables, masks and constants are often equal by design."""
    is_varied = len(tensor.histogram) - tensor.histogram.count(0) > 2
    is_weight = "float" in tensor.dtype and not tensor.is_buffer
    return tensor.std > 0 and bool(tensor.planned_std or (is_varied and is_weight))


def _is_off_plan(tensor: TensorSummary) -> bool:
    """It allows a hundredth for rounding, 7 standard errors of a normal sample's spread, and one
    row of zeros, such as an embedding's padding."""
    if tensor.planned_std is None or tensor.count == 0:
        return False
    padding = min(tensor.zeros / tensor.count, 1 / max((2, *tensor.shape[:1])))
    allowed = 0.01 + 5 / math.sqrt(tensor.count) + padding
    return abs(tensor.std - tensor.planned_std) > allowed * tensor.planned_std

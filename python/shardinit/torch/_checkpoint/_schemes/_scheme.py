"""What all schemes have in common: the layers that they choose among, and checks of options."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from shardinit.torch._checkpoint._encodings import Encoding, UnquantizableError
from shardinit.torch._checkpoint._safetensors import Stored

Options = Mapping[str, Any]
Known = Mapping[str, tuple[object, ...] | None]
"""Each option that we know, with the values that we can honour; None where that is any."""
Constant = tuple[Stored, tuple[float, ...]]


class Layer(NamedTuple):
    """A saved matrix that multiplies activations, or a stack of them."""

    name: str
    """In the files, without ".weight". Each expert has its own, if they are saved apart."""
    path: str
    """Of its module in the model."""
    module: Module
    weight: Stored
    is_head: bool
    is_in_language_model: bool

    @property
    def is_expert(self) -> bool:
        return self.path.endswith(".experts")

    @property
    def scale_dtype(self) -> torch.dtype:
        """For a scale that has the weight's precision."""
        return self.weight.dtype if self.weight.dtype.itemsize == 2 else torch.float32


class Scheme:
    """A declaration that has been checked."""

    def encoding_of(self, layer: Layer) -> Encoding | None:
        """None spares the layer."""
        raise NotImplementedError

    def constants_of(self, layer: Layer, is_quantized: bool) -> list[Constant]:
        """What a file has beside the layer's weight."""
        return []

    def amendments(self, plain: Sequence[Layer]) -> dict[str, Any]:
        """The options to set, so that every reader knows that these layers are not quantized."""
        return {}

    def files(self, amendments: Options) -> dict[str, bytes]:
        """Those beside config.json that declare it."""
        return {}


def unit_scale(name: str, dtype: torch.dtype, shape: tuple[int, ...] = ()) -> Constant:
    """A static scale of activations. No model is run to calibrate it."""
    return Stored(name, dtype, shape), (1.0,)


def check(where: str, options: object, known: Known) -> Options:
    """Refuses an unknown option, unless it is null. Returns those that are not null."""
    if not isinstance(options, Mapping):
        raise UnquantizableError(f"{where} must be a JSON object, not {options!r}")
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        allowed = known.get(name, ())
        if allowed is not None and value not in allowed:
            cure = f"choose {' or '.join(map(repr, allowed))}" if allowed else "leave it out"
            raise UnquantizableError(f"{where} with {name}={value!r} cannot be written: {cure}")
    return given


def names_in(options: Options, field: str) -> list[str]:
    names = options.get(field, [])
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise UnquantizableError(f"{field} must list patterns of names, not {names!r}")
    return list(names)


def any_of(field: str, expressions: Iterable[str], ending: str = "") -> re.Pattern[str]:
    """One expression for all. A real config has more than Python's cache of them holds."""
    alternatives = [f"(?:{expression})" for expression in expressions]
    try:
        return re.compile(f"(?:{'|'.join(alternatives) or '(?!)'}){ending}")
    except re.error as error:
        raise UnquantizableError(f"{field} must list patterns of names, but {error.msg}") from None


def block_in(options: Options, field: str) -> tuple[int, int]:
    block = options.get(field)
    is_pair = isinstance(block, list | tuple) and len(block) == 2
    if (
        not block
        or not is_pair
        or not all(type(side) is int and 0 < side < 2**31 for side in block)
    ):
        raise UnquantizableError(f"{field} must be two sizes such as [128, 128], not {block!r}")
    return block[0], block[1]


def extended(field: str, listed: Sequence[str], missing: Iterable[str]) -> dict[str, Any]:
    """The amendment that adds names to a list, if it lacks any."""
    known = set(listed)
    added = [name for name in dict.fromkeys(missing) if name not in known]
    return {field: [*listed, *added]} if added else {}


def float32_modules(model: Any) -> re.Pattern[str]:
    """Finds, in a weight's name, a module that the model's makers keep in float32."""
    names = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]
    return any_of("_keep_in_fp32_modules", map(re.escape, names), r"(?=\.|$)")

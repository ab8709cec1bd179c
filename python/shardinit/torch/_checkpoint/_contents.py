"""What a model's checkpoint holds: each saved tensor's recipe and encoding, and the config.

A library may save other names and shapes than its model has. So its own code is run on stand-ins
for the model's tensors, and recorded, which gives each saved tensor a recipe like any other.
"""

from collections.abc import Container, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
from torch.nn import Module

from shardinit import _rules
from shardinit.torch._checkpoint import _libraries, _quantization, _recipes
from shardinit.torch._checkpoint._encodings import Encoding, UnquantizableError, Unquantized
from shardinit.torch._checkpoint._libraries import Library, State
from shardinit.torch._checkpoint._quantization import Scheme
from shardinit.torch._checkpoint._recipes import Unreadable, Weight
from shardinit.torch._checkpoint._safetensors import Stored
from shardinit.torch._compat import _modes, _modules
from shardinit.torch._model import _slots
from shardinit.torch._model._job import Request
from shardinit.torch._model._slots import Kind
from shardinit.torch._record import _initial_values, _session, _too_early
from shardinit.torch._record._places import CPU, META
from shardinit.torch._record._session import Session
from shardinit.torch._sharding import _layouts
from shardinit.torch._sharding._layouts import row_major
from shardinit.torch._tape import _needs, _steps
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Memory


class SavedTensor(NamedTuple):
    name: str
    recipe: Recipe
    encoding: Encoding

    @property
    def unencoded(self) -> Stored:
        return Stored(self.name, self.recipe.view.dtype, self.recipe.view.layout.shape)


class Contents(NamedTuple):
    tensors: list[SavedTensor]
    config_files: dict[str, bytes]
    stem: str
    index_metadata: dict[str, int]


def contents_of(model: Module, request: Request, quantizes: bool) -> Contents:
    def describe(weights: list[Weight]) -> Contents:
        snapshot = _slots.Snapshot(_slots.modules(model))
        return _session.then_always(lambda: _describe(model, weights, quantizes), snapshot.restore)

    return _recipes.with_weights(model, request, describe)


def _describe(wrapped: Module, weights: Sequence[Weight], quantizes: bool) -> Contents:
    session, start = Session(_too_early.refuse_to_look), _steps.now()
    with torch.inference_mode(False), _modes.without_modes():
        names = _put_stand_ins(session, weights)
    library = _libraries.library_of(_slots.modules(wrapped, only_wrappers=True)[-1][1])
    if not quantizes:
        library.drop_quantization()
    scheme = library.scheme()
    config_files, index_metadata = library.config_files(), library.index_metadata()

    with closing(session), torch.inference_mode(False), torch.no_grad(), session.recording(CPU):
        saved = _saved_state(library)

    keyed = {step for _, recipe in weights if isinstance(recipe, Recipe) for step in recipe.steps}
    tensors = []
    with _modes.without_modes():
        for name, tensor in saved.items():
            recipe = Recipe(session.storages.view(tensor), _steps.now())
            if recipe.fault is not None:
                raise ValueError(f"the saved tensor {name!r} {recipe.fault.value}")
            earlier = (step for step in recipe.steps if step.time < start and step not in keyed)
            if any(step.writes[0].memory not in names for step in earlier):
                raise ValueError(
                    f"the saved tensor {name!r} comes from one that a module keeps in a list or "
                    "another container: make that one a buffer"
                )
            tensors.append(SavedTensor(name, recipe, _encoding_of(name, recipe, names, scheme)))
    if scheme is not None:
        quantized = [saved.unencoded for saved in tensors if saved.encoding is scheme.encoding]
        _quantization.warn_of_partial_blocks(scheme.encoding, {t.name: t.shape for t in quantized})
    return Contents(tensors, config_files, library.stem, index_metadata)


def _put_stand_ins(session: Session, weights: Sequence[Weight]) -> dict[Memory, list[str]]:
    """Returns the model's names for each stand-in."""
    names = {}
    for slots, recipe in weights:
        if (wrapping := slots[0].wrapping) is not None and _recipes.is_in_state_dict(slots[0]):
            raise TypeError(
                f"{wrapping.path!r} is a {type(wrapping.tensor).__name__}, and safetensors holds "
                "only plain tensors: save the model before it is converted"
            )
        if isinstance(recipe, Unreadable):
            if any(map(_recipes.is_in_state_dict, slots)):
                raise ValueError(f"{slots[0].path!r} {recipe.reason}")
            continue
        tensor = torch.empty(recipe.view.layout.shape, dtype=recipe.view.dtype, device=META)
        view = session.storages.add(tensor)
        _initial_values.from_recording(view, recipe)
        names[view.memory] = [slot.path for slot in slots]
        if slots[0].kind is Kind.PARAMETER:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        for slot in slots:
            if "." not in slot.attribute:
                slot.store[slot.attribute] = tensor
    return names


def _saved_state(library: Library) -> State:
    state = {}
    for path, value in library.model.state_dict().items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"the state dict's {path!r} is a {type(value).__name__}, and safetensors holds "
                "only tensors"
            )
        state[".".join(p for p in path.split(".") if p not in _modules.WRAPPER_ATTRIBUTES)] = value
    try:
        return library.as_saved(state)
    except Exception as error:
        name = type(library.model).__name__
        raise ValueError(f"{name} cannot be put in its saved layout: {error}") from error


def _encoding_of(
    name: str, recipe: Recipe, names: dict[Memory, list[str]], scheme: Scheme | None
) -> Encoding:
    if scheme is None:
        return Unquantized()
    sources = {n for step in recipe.steps for n in names.get(step.writes[0].memory, ())}
    quantized = sources & scheme.parameters
    if quantized and quantized != sources:
        raise UnquantizableError(
            f"{name!r} holds both {_rules.listed(sorted(quantized), 3)}, which the config "
            f"quantizes, and {_rules.listed(sorted(sources - quantized), 3)}, which it does not "
            "(modules_to_not_convert can spare the former)"
        )
    if not quantized:
        return Unquantized()
    scheme.encoding.stored(Stored(name, recipe.view.dtype, recipe.view.layout.shape))  # may refuse
    if not _is_one_stretch(recipe, names):
        raise UnquantizableError(
            f"{name!r} is saved fused or rearranged, so its scales would not fit the model's "
            f"{_rules.listed(sorted(quantized), 3)} (modules_to_not_convert can spare them)"
        )
    return scheme.encoding


def _is_one_stretch(recipe: Recipe, stand_ins: Container[Memory]) -> bool:
    """Whether it has consecutive elements of one stand-in, in their order, as one expert does."""
    for step, positions in _needs.sources(recipe, [row_major(recipe.view.layout.shape)]):
        if step.writes[0].memory in stand_ins:
            in_order = row_major(positions.shape)
            is_all = positions.count == recipe.view.layout.count
            return is_all and _layouts.merged((positions, in_order))[0].strides == (1,)
    return False

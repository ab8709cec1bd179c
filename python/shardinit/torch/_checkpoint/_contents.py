"""What a model's checkpoint holds: each saved tensor's recipe and encoding, and the config.

A library may save other names and shapes than its model has. So its own code is run on stand-ins
for the model's tensors, and recorded, which gives each saved tensor a recipe like any other.
"""

import copy
import functools
from collections.abc import Container, Sequence
from contextlib import closing
from typing import NamedTuple

import torch
from torch.nn import Module

from shardinit.torch._checkpoint import _float16, _libraries, _limits, _quantization, _recipes
from shardinit.torch._checkpoint._encodings import Encoding, Unquantized
from shardinit.torch._checkpoint._libraries import Library, State
from shardinit.torch._checkpoint._recipes import Unreadable, Weight
from shardinit.torch._checkpoint._safetensors import Stored
from shardinit.torch._checkpoint._schemes._declarations import Declared, Files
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
from shardinit.torch._tape._steps import Memory, View


class SavedTensor(NamedTuple):
    name: str
    recipe: Recipe
    encoding: Encoding
    sources: tuple[str, ...]
    """The model's names for the tensors that it is made of."""

    @property
    def unencoded(self) -> Stored:
        return Stored(self.name, self.recipe.view.dtype, self.recipe.view.layout.shape)


class Contents(NamedTuple):
    tensors: list[SavedTensor]
    config_files: dict[str, bytes]
    stem: str
    index_metadata: dict[str, int]


def contents_of(model: Module, request: Request, quantizes: bool, beside: Files) -> Contents:
    """`beside` has the files next to the model's config that declare a quantization."""

    def describe(weights: list[Weight]) -> Contents:
        snapshot = _slots.Snapshot(_slots.modules(model))
        work = functools.partial(_describe, model, weights, quantizes, beside)
        return _session.then_always(work, snapshot.restore)

    return _recipes.with_weights(model, request, describe)


def _describe(
    wrapped: Module, weights: Sequence[Weight], quantizes: bool, beside: Files
) -> Contents:
    session, start = Session(_too_early.refuse_to_look), _steps.now()
    with torch.inference_mode(False), _modes.without_modes():
        names = _put_stand_ins(session, weights)
    library = _libraries.library_of(_slots.modules(wrapped, only_wrappers=True)[-1][1])
    if not quantizes:
        library.drop_quantization()
    declared = library.quantization(beside) if quantizes else None
    config_files, index_metadata = library.config_files(), library.index_metadata()

    with closing(session), torch.inference_mode(False), torch.no_grad(), session.recording(CPU):
        saved = _saved_state(library, declared is not None)

    _limits.check_count(len(saved))
    keyed = {step for _, recipe in weights if isinstance(recipe, Recipe) for step in recipe.steps}
    tensors = []
    of_parts: dict[Memory, Recipe] = {}
    with _modes.without_modes():
        for name, tensor in saved.items():
            recipe = _recipe_of(session.storages.view(tensor), of_parts)
            if recipe.fault is not None:
                raise ValueError(f"the saved tensor {name!r} {recipe.fault.value}")
            earlier = (step for step in recipe.steps if step.time < start and step not in keyed)
            if any(step.writes[0].memory not in names for step in earlier):
                raise ValueError(
                    f"the saved tensor {name!r} comes from one that a module keeps in a list or "
                    "another container: make that one a buffer"
                )
            sources = tuple(ties[0] for ties in _names_of_sources(recipe, names))
            tensors.append(SavedTensor(name, recipe, Unquantized(), sources))
        contents = Contents(tensors, config_files, library.stem, index_metadata)
        if declared:
            contents = _quantized(contents, library.model, declared, names)
            _check_scales(contents, weights)
        return contents


def _recipe_of(view: View, of_parts: dict[Memory, Recipe]) -> Recipe:
    """All parts of a memory that one step has filled have the same steps. A layer's hundreds of
    experts are such parts, so only the first is traced."""
    memory = view.memory
    is_filled = len(memory.writes) == 1 and memory.writes[0].view.layout == memory.layout
    if not is_filled or not 0 < view.layout.count < memory.layout.count or memory.is_reinterpreted:
        return Recipe(view, _steps.now())
    if memory not in of_parts:
        of_parts[memory] = Recipe(view, _steps.now())
    recipe = copy.copy(of_parts[memory])
    recipe.view = view
    return recipe


def _names_of_sources(recipe: Recipe, names: dict[Memory, list[str]]) -> list[list[str]]:
    """Those of each stand-in that it is made of. A tied one has several."""
    made_of = dict.fromkeys(step.writes[0].memory for step in recipe.steps)
    return [names[memory] for memory in made_of if memory in names]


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
        _float16.check_weights(slots[0].path, recipe)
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


def _saved_state(library: Library, is_quantized: bool) -> State:
    state = {}
    for path, value in library.model.state_dict().items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"the state dict's {path!r} is a {type(value).__name__}, and safetensors holds "
                "only tensors"
            )
        state[".".join(p for p in path.split(".") if p not in _modules.WRAPPER_ATTRIBUTES)] = value
    try:
        return library.as_saved(state, is_quantized)
    except Exception as error:
        name = type(library.model).__name__
        raise ValueError(f"{name} cannot be put in its saved layout: {error}") from error


def _quantized(
    contents: Contents, model: Module, declared: Declared, names: dict[Memory, list[str]]
) -> Contents:
    saved = []
    for tensor in contents.tensors:
        sources = [name for ties in _names_of_sources(tensor.recipe, names) for name in ties]
        is_one_stretch = functools.partial(_is_one_stretch, tensor.recipe, names)
        saved.append(_quantization.Saved(tensor.unencoded, sources, is_one_stretch))
    encodings, files = _quantization.apply(model, declared, saved, contents.config_files)
    tensors = [tensor._replace(encoding=encodings[tensor.name]) for tensor in contents.tensors]
    return contents._replace(tensors=tensors, config_files=files)


def _check_scales(contents: Contents, weights: Sequence[Weight]) -> None:
    recipes = {slots[0].path: recipe for slots, recipe in weights}
    for tensor in contents.tensors:
        for source in tensor.sources:
            if isinstance(recipe := recipes[source], Recipe):
                _float16.check_scales(source, recipe, tensor.encoding)


def _is_one_stretch(recipe: Recipe, stand_ins: Container[Memory]) -> bool:
    """Whether it has consecutive elements of one stand-in, in their order, as one expert does."""
    for step, positions in _needs.sources(recipe, [row_major(recipe.view.layout.shape)]):
        if step.writes[0].memory in stand_ins:
            in_order = row_major(positions.shape)
            is_all = positions.count == recipe.view.layout.count
            return is_all and _layouts.merged((positions, in_order))[0].strides == (1,)
    return False

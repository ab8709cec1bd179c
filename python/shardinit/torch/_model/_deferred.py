"""Builds a model on meta, with all that its constructor does recorded."""

from collections.abc import Callable, Container
from typing import ParamSpec, TypeVar

import torch
from torch.nn import Module

import shardinit
from shardinit import Key, _callers, _rules
from shardinit.torch import _compat
from shardinit.torch._model import _slots
from shardinit.torch._model._slots import Kind, ModuleRecord, Slot
from shardinit.torch._record import _function_mode, _initial_values, _watch
from shardinit.torch._record._function_mode import FunctionMode
from shardinit.torch._record._operator_mode import OperatorMode
from shardinit.torch._record._storages import CPU, META, Storages, is_small_constant, unseen_writes
from shardinit.torch._record._watch import Binding, Recording, Watched
from shardinit.torch._tape import _labels, _steps
from shardinit.torch._tape._labels import Labeller
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys
from shardinit.torch._tape._steps import Draw, Label, Memory, Random, Step, View

Parameters = ParamSpec("Parameters")
Model = TypeVar("Model", bound=Module)

# The n-th draw that a constructor looks at has this key with n folded in.
_FIXED_KEY = shardinit.key(0).fold_in("deferred")


def deferred(
    build: Callable[Parameters, Model], /, *args: Parameters.args, **kwargs: Parameters.kwargs
) -> Model:
    """`build(*args, **kwargs)`, on the meta device, with its initialization recorded.

    Shard the model, cast it, wrap its layers or drop some, and then call `materialize`: each rank
    gets its shards of what `build` would have made. Nothing large is allocated before that.

    Args:
        build: A model's class, or any function that returns a module. Whatever else initializes
            the model belongs inside it. It need not, and should not, ask for the meta device.
        *args: The arguments of `build`.
        **kwargs: Its keyword arguments.

    Returns:
        The module, whose parameters, buffers and tensor attributes are on meta. Real tensors that
        were passed in stay as they are.

    Raises:
        TypeError: `build` did not return a module.
        ValueError: It draws with invalid parameters, or needs values that were never recorded.
        NotImplementedError: It calls a random operator that has no meta kernel.

    >>> from shardinit.torch import materialize
    >>> def build():
    ...     layer = torch.nn.Linear(4, 2)
    ...     torch.nn.init.zeros_(layer.bias)
    ...     return layer
    >>> materialize(deferred(build), 42).bias.tolist()
    [0.0, 0.0]
    """
    if _function_mode.active() is not None:
        return build(*args, **kwargs)
    return Construction().run(lambda: build(*args, **kwargs))


class Construction:
    """One recording, from the call of `build` to the binding of its tensors."""

    def __init__(self) -> None:
        self._storages = Storages(self._look)
        self._storages.on_outside_write = self._note_outside_write
        self.recorder = OperatorMode(self._storages)
        self._recording = Recording()
        self._looks: dict[Random, str] = {}  # where the code looked at each
        self._adopted: dict[Memory, Binding] = {}
        self._drawn_outside: list[torch.Tensor] = []

    def run(self, build: Callable[[], Model]) -> Model:
        default = torch.get_default_device()
        disguise = FunctionMode(self.recorder, self._adopt)
        try:
            with _function_mode.recording(disguise, CPU if default == META else default) as notes:
                model = build()
            if not isinstance(model, Module):
                raise TypeError(
                    f"build must return a torch.nn.Module, not {type(model).__name__}: "
                    "put several in a ModuleList or a ModuleDict"
                )
        except Exception:
            with _compat.without_modes():
                # The traceback holds all of a half-built model, which is not worth computing.
                self._storages.release_strays((), is_small_constant)
            raise
        finally:
            for memory, binding in self._adopted.items():
                if len(memory.writes) > 1:
                    binding.change = "written by a later call of deferred"
        with _compat.without_modes():
            notes += self._bind(model)
        for note in notes:
            _rules.warn(note)
        return model

    def _look(self, recipe: Recipe) -> Keys:
        for step in recipe.random:
            if step.key is None and step.label is None:
                step.key, step.is_settled = _FIXED_KEY.fold_in(len(self._looks)), True
                if isinstance(step, Draw):
                    step.numbering, step.algorithm = _labels.own_numbering(step), "philox"
                self._looks[step] = _calling_line()
        return Keys(_refuse_label, "philox")

    def _note_outside_write(self, tensor: torch.Tensor, recipe: Recipe) -> None:
        if any(step in self._looks for step in recipe.random):
            self._drawn_outside.append(tensor)

    def _adopt(self, tensor: Watched) -> None:
        """Continues an earlier recording, as when an adapter is added to a deferred model."""
        if self._storages.find(tensor) is None and (binding := _watch.binding_of(tensor)):
            with _compat.without_modes():
                view = self._storages.add(tensor, CPU)
            _initial_values.continue_recording(
                view, binding, _initial_values.fault_of(binding, tensor)
            )
            self._storages.given.add(view.memory)
            view.memory.expected_version = _compat.version(tensor)
            self._adopted[view.memory] = binding

    def _view_of(self, tensor: torch.Tensor) -> View | None:
        """That of a tensor that this recording has made or written."""
        local = _compat.local_of(tensor)
        if torch.nn.parameter.is_lazy(tensor) or local.layout != torch.strided:
            return None
        if not local.is_meta:
            if local.untyped_storage() not in self._storages.borrowed:
                return None
            _compat.become(local, self._storages.constant(local.detach().clone()))
        memory = self._storages.find(local)
        if memory is None or (memory in self._storages.given and len(memory.writes) <= 1):
            return None
        return self._storages.view(local)

    def _bind(self, model: Module) -> list[str]:
        """Names each tensor, ties it to the tape, and returns what there is to warn of."""
        named = _slots.modules(model)
        found = _slots.tensors(named, search_all=True).values()
        views = [self._view_of(tensor) for tensor, _ in found]
        for path, module in named:
            if _slots.record_of(module) is None:
                vars(module)[_slots.RECORD] = ModuleRecord(self._recording, path)

        _note_unrecorded(named, [each for each, view in zip(found, views, strict=True) if not view])

        labeller, time = Labeller(self._recording), _steps.now()
        recipes: list[tuple[str, Recipe]] = []
        unseen = []
        for (tensor, slots), view in zip(found, views, strict=True):
            if view is None:
                continue
            name, recipe = slots[0].path, Recipe(view, time)
            recipes.append((name, recipe))
            labeller.own(name, view)
            if _compat.version(tensor) > view.memory.expected_version:
                unseen.append(name)
            if (earlier := _watch.binding_of(tensor)) is not None:
                labeller.inherit(name, earlier.recording.draws.get(earlier.name, ()))
            _attach(tensor, slots, Binding(self._recording, name, recipe))
        labeller.label(recipes)
        self._recording.draws = labeller.draws

        owned = {recipe.view.memory for _, recipe in recipes}
        strays = self._storages.release_strays(owned, lambda recipe: not recipe.random)
        outside = {id(each.untyped_storage()) for each in self._drawn_outside}
        drawn_outside = [
            slots[0].path
            for tensor, slots in (found if outside else ())
            if id(_compat.local_of(tensor).untyped_storage()) in outside
        ]
        return unseen_writes(unseen) + self._warnings(recipes, drawn_outside, strays)

    def _warnings(
        self, recipes: list[tuple[str, Recipe]], fixed: list[str], strays: list[torch.Tensor]
    ) -> list[str]:
        def reaching(steps: Container[Step]) -> list[str]:
            return [name for name, each in recipes if any(s in steps for s in each.steps)]

        notes = []
        if self._looks:
            fixed = fixed + reaching(self._looks)
            what = _rules.listed(fixed) if fixed else "whatever it computed from them"
            notes.append(
                f"build needed random values before the key was known, at "
                f"{_rules.listed(dict.fromkeys(self._looks.values()), 3)}, so {what} will be the "
                "same for every key: do that step in materialize's init_fn, or give a rule"
            )
        if self.recorder.ignored_generators and (
            names := reaching(self.recorder.ignored_generators)
        ):
            notes.append(
                f"the GPU generator that build drew {_rules.listed(names)} with is ignored, and "
                "the key decides the values: pass a CPU generator if its very numbers matter"
            )
        if names := [name for name, recipe in recipes if _was_asked_for_on_meta(recipe)]:
            notes.append(
                f"build itself asks for the meta device for {_rules.listed(names, 5)}, and a "
                "constructor that sees this may skip its initialization: leave that to deferred"
            )
        if strays:
            shapes = ", ".join(str(tuple(each.shape)) for each in strays[:5])
            notes.append(
                f"random tensors that build left outside the model stay on meta (shapes {shapes}): "
                "if the model needs them, make them its buffers or attributes"
            )
        return notes


def _note_unrecorded(
    named: list[tuple[str, Module]], untouched: list[tuple[torch.Tensor, list[Slot]]]
) -> None:
    """A model that was passed in was made by constructors that we have not seen."""
    holders = {
        slot.module
        for tensor, slots in untouched
        if _watch.binding_of(tensor) is None
        for slot in slots
        if slot.kind is Kind.PARAMETER
    }
    for module in _slots.with_ancestors(named, holders):
        vars(module)[_slots.RECORD].was_seen = False


def _attach(tensor: torch.Tensor, slots: list[Slot], binding: Binding) -> None:
    _watch.watch(tensor, binding)
    for slot in slots:
        record = _slots.record_of(slot.module)
        assert record is not None
        record.bindings[slot.attribute] = binding
        record.has_nested |= "." in slot.attribute


def _was_asked_for_on_meta(recipe: Recipe) -> bool:
    written = (view.memory for step in recipe.steps for view in step.writes)
    return recipe.view.memory.asked_for_meta or any(each.asked_for_meta for each in written)


def _refuse_label(label: Label) -> Key:
    raise ValueError(
        f"build needs the values of {label.name!r}, which an earlier call of deferred has drawn: "
        "build all of the model in one call, or materialize that part first"
    )


def _calling_line() -> str:
    _, frame = _callers.first_outside("torch", "shardinit")
    return "an unknown place" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"

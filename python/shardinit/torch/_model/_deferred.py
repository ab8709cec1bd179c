"""Builds a model on meta, with all that its constructor does recorded."""

import contextlib
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import ParamSpec, TypeVar

import torch
from torch.nn import Module

import shardinit
from shardinit import _callers, _rules
from shardinit._warnings import (
    GuessedInitializationWarning,
    Note,
    RandomSourceWarning,
    UninitializedWarning,
    warn,
)
from shardinit.torch import _compat
from shardinit.torch._model import _hugging_face, _megatron, _names, _slots
from shardinit.torch._model._slots import Held, Kind, ModuleRecord, Remembered, Slot
from shardinit.torch._record import (
    _holders,
    _init_hooks,
    _left_outside,
    _plain_code,
    _recorded,
    _session,
)
from shardinit.torch._record._places import CPU, META
from shardinit.torch._record._recorded import Identity, Recorded, Recording
from shardinit.torch._record._session import NamedRecipes, Session
from shardinit.torch._record._storages import (
    NotMaterializedError,
    published,
    recorded_view,
)
from shardinit.torch._sharding import _shards, _wrappers
from shardinit.torch._tape import _labels, _steps, _unshard
from shardinit.torch._tape._labels import Labeller
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import OWN_KEYS, Keys
from shardinit.torch._tape._steps import Draw, Label, Memory, Moment, Numbering, Random

Parameters = ParamSpec("Parameters")
Model = TypeVar("Model", bound=Module)

# The n-th draw that a constructor looks at has this key with n folded in.
_FIXED_KEY = shardinit.key(0).fold_in("deferred")


def deferred(
    build: Callable[Parameters, Model], /, *args: Parameters.args, **kwargs: Parameters.kwargs
) -> Model:
    """`build(*args, **kwargs)`, on the meta device, with its initialization recorded.

    Edit the model, shard it, cast it, wrap its layers or drop some, and then call `materialize`:
    each rank gets its shards of what that code would have made. Nothing large is allocated before.

    Args:
        build: A model's class, or any function that returns a module. It need not, and should not,
            ask for the meta device.
        *args: The arguments of `build`.
        **kwargs: Its keyword arguments.

    Returns:
        The module, whose parameters, buffers and tensor attributes are on meta. Real tensors that
        were passed in stay as they are.

    Raises:
        TypeError: `build` did not return a module.
        ValueError: It draws with invalid parameters, or needs values that were never recorded.
        NotImplementedError: It calls a random operator that has no meta kernel.

    Examples:
        >>> from shardinit.torch import materialize
        >>> def build():
        ...     layer = torch.nn.Linear(4, 2)
        ...     torch.nn.init.zeros_(layer.bias)
        ...     return layer
        >>> materialize(deferred(build), 42).bias.tolist()
        [0.0, 0.0]
    """
    if _session.is_recording():
        return build(*args, **kwargs)
    construction = Construction()
    return _session.then_always(
        lambda: construction.run(lambda: build(*args, **kwargs)), construction.close
    )


class Construction:
    """One recording, from the call of `build` to the naming of its tensors."""

    def __init__(self) -> None:
        self.session = Session(self._look)
        self._storages = self.session.storages
        self._storages.on_outside_write = self._note_outside_write
        self.session.functions.carries_over = True
        self.session.functions.is_loading = _hugging_face.is_loading
        self._recording = Recording()
        self._had_collector = gc.isenabled()
        self._looks: dict[Random, str] = {}  # where the code looked at each
        self._on_trial: list[tuple[Random, Numbering | None]] = []
        """The draws that have a key only for one look, and how they were numbered before."""
        self._has_resized_by_the_mean = False
        self._drawn_outside: list[torch.Tensor] = []

    def run(self, build: Callable[[], Model]) -> Model:
        default = _compat.default_device() or CPU
        try:
            with (
                _megatron.drawing_shared_embeddings(),
                self.session.recording(CPU if default == META else default),
            ):
                model = build()
            if not isinstance(model, Module):
                raise TypeError(
                    f"build must return a torch.nn.Module, not {type(model).__name__}: "
                    "put several in a ModuleList or a ModuleDict"
                )
        except Exception:
            with _compat.without_modes():
                # The traceback holds all of a half-built model, which is not worth computing.
                _left_outside.make_real(self._storages, (), _left_outside.is_small_constant)
            raise
        _init_hooks.keep_installed()
        _plain_code.allow_data_assignments()
        gc.disable()  # We make a few lasting objects for each tensor, and none is garbage.
        with _compat.without_modes():
            notes = self._finish(model)
        for note in notes:
            warn(*note)
        return model

    def close(self) -> None:
        self._end_trial()
        if self._had_collector:
            gc.enable()

    def _look(self, recipe: Recipe) -> Keys:
        self._end_trial()
        unkeyed = [step for step in recipe.random if step.key is None]
        if unkeyed and recipe.view.dtype == torch.bool and _hugging_face.is_resizing_by_the_mean():
            self._has_resized_by_the_mean = True
            return self._start_trial(unkeyed)
        if any(step.time < self.session.start for step in unkeyed):
            raise NotMaterializedError(recipe)
        for step in unkeyed:
            step.key, step.is_settled = _FIXED_KEY.fold_in(len(self._looks)), True
            if isinstance(step, Draw):
                step.numbering, step.algorithm = _labels.own_numbering(step), "philox"
            self._looks[step] = _calling_line()
        return OWN_KEYS

    def _start_trial(self, steps: list[Random]) -> Keys:
        """For a question whose answer is the same for nearly every key, such as whether a
        covariance is positive definite. The draws go on to follow the real key."""
        for number, step in enumerate(steps):
            self._on_trial.append((step, step.numbering if isinstance(step, Draw) else None))
            step.key = _FIXED_KEY.fold_in("trial").fold_in(number)
            if isinstance(step, Draw):
                step.numbering = step.numbering or _labels.own_numbering(step)
        return OWN_KEYS

    def _end_trial(self) -> None:
        for step, numbering in self._on_trial:
            step.key = None
            if isinstance(step, Draw):
                step.numbering = numbering
        self._on_trial.clear()

    def _note_outside_write(self, tensor: torch.Tensor, recipe: Recipe) -> None:
        if any(step in self._looks for step in recipe.random):
            self._drawn_outside.append(tensor)

    def _finish(self, model: Module) -> list[Note]:
        """Ties the tensors to the tape, names them, and returns what there is to warn of."""
        self._end_trial()
        named = _slots.modules(model)
        _hugging_face.record_resizing((module for _, module in named), deferred)
        if (earlier := _slots.record_of(model)) is not None and not earlier.path:
            self._recording.namespace = earlier.recording.namespace
        is_edit = any(map(_slots.record_of, _slots.stateful(named)))
        for path, module in named:
            if _slots.record_of(module) is None:
                vars(module)[_slots.RECORD] = ModuleRecord(self._recording, path, was_added=is_edit)
        _names.remember_renaming(self._recording, named)
        ours: list[Held] = []
        others: list[Held] = []
        for held in _slots.tensors(named, search_all=True).values():
            (ours if self._is_ours(held.tensor) else others).append(held)
        _note_unrecorded(named, others)

        locals_ = [(slots[0].path, _wrappers.unwrap(tensor)) for tensor, slots in ours]
        notes = self.session.unseen_writes(locals_)
        for _, local in locals_:
            self._storages.part_from_twins(local)
        owned = set(self._follow([local for _, local in locals_]))
        for held in ours:
            _wrappers.move_to_inner_device(held.outermost)
        ours += self._follow_aliases(ours)
        recipes = self._name(ours, others)

        outside = _left_outside.make_real(self._storages, owned, lambda recipe: not recipe.random)
        drawn = {id(each.untyped_storage()) for each in self._drawn_outside}
        drawn_outside = [
            slots[0].path
            for tensor, slots in (others if drawn else ())
            if id(_wrappers.unwrap(tensor).untyped_storage()) in drawn
        ]
        self._storages.keep()
        notes += self.session.notes_on_randomness(recipes)
        return [*notes, *self._notes(recipes, drawn_outside, outside)]

    def _is_ours(self, tensor: torch.Tensor) -> bool:
        """Whether this recording has made or written it, or is the first to give it a name."""
        local = _wrappers.unwrap(tensor)
        if torch.nn.parameter.is_lazy(tensor) or local.layout != torch.strided:
            return False
        if not _recorded.has_own_memory(type(local)):
            return False
        if not local.is_meta:
            if local.untyped_storage() not in self._storages.borrowed:
                return False
            _compat.become(local, self._storages.constant(local.detach().clone()))
        memory = self._storages.find(local)
        if memory is None or memory in self._storages.written:
            return memory is not None
        if memory in self._storages.inherited:
            identity = _recorded.identity_of(local)
            return identity is None or identity.shape != tensor.shape
        return memory not in self._storages.given

    def _follow(self, tensors: list[torch.Tensor]) -> list[Memory]:
        memories = list(map(self._storages.publish, tensors))
        # A tensor comes twice if one module holds it, and another a wrapper round it.
        plain = {id(each): each for each in tensors if not isinstance(each, Recorded)}
        _recorded.follow_all(list(plain.values()))
        return memories

    def _follow_aliases(self, ours: list[Held]) -> list[Held]:
        """Views of the model's tensors that the code keeps elsewhere, as in a closure, become
        attributes of a kind, so that they get their memory too."""
        owners: dict[torch.UntypedStorage, list[Held]] = defaultdict(list)
        for held in ours:
            if not _compat.is_dtensor(held.tensor):
                owners[_wrappers.unwrap(held.tensor).untyped_storage()].append(held)

        def shared() -> list[torch.UntypedStorage]:
            return [each for each in owners if _compat.holder_count(each) > len(owners[each])]

        if not shared():
            return []
        gc.collect()
        found = [
            each
            for tensors in _holders.tensors_on(shared()).values()
            for each in tensors
            if not isinstance(each, Recorded)
        ]
        self._follow(found)
        # The base of a view was alive only for the view's sake, and goes now.
        references = list(map(weakref.ref, found))
        found.clear()
        aliases = []
        for reference in references:
            if (alias := reference()) is not None:
                path, module, attribute, *_ = owners[alias.untyped_storage()][0].slots[0]
                record = vars(module)[_slots.RECORD]
                suffix = f".<alias {len(record.aliases)}>"
                record.aliases[attribute + suffix] = reference
                slot = Slot(path + suffix, module, attribute + suffix, Kind.ATTRIBUTE)
                aliases.append(Held(alias, [slot]))
        return aliases

    def _name(self, ours: list[Held], others: list[Held]) -> NamedRecipes:
        earlier = [_recorded.identity_of(_wrappers.unwrap(each.tensor)) for each in others]
        still_named = {
            (each.recording, each.name)
            for each in earlier
            if each is not None and each.recording.namespace is not self._recording.namespace
        }

        def name_of(label: Label) -> str | None:
            """If a tensor of another model still has the name, `materialize` will rename one."""
            return None if (label.recording, label.name) in still_named else label.name

        labeller, time = Labeller(self._recording, name_of), _steps.now()
        recipes, identities = [], []
        named_locals: dict[int, Identity] = {}
        for tensor, slots in ours:
            name, local = slots[0].path, _wrappers.unwrap(tensor)
            recipe = self._recipe_of(tensor, time)
            assert recipe is not None
            # A weight has the draws that it would have if nothing had wrapped it.
            key_name = name if slots[0].wrapping is None else slots[0].wrapping.path
            recipes.append((key_name, recipe))
            for view in (recipe.view, *_unshard.before_sharding(recipe.view)):
                labeller.own(key_name, view)
            if (identity := _recorded.identity_of(local)) is not None:
                labeller.inherit(key_name, identity.draws)
            identity = Identity(self._recording, name, tuple(tensor.shape))
            identity = named_locals.setdefault(id(local), identity)
            _recorded.set_identity(local, identity)
            identities.append((identity, published[local.untyped_storage()]))
            is_marked = _shards.is_marked(tensor, slots[0].module)
            for slot in slots:
                record = vars(slot.module)[_slots.RECORD]
                record.tensors[slot.attribute] = Remembered(identity, recipe.view, None, is_marked)
        untouched = list(filter(None, (self._recipe_of(each.tensor, time) for each in others)))
        labeller.label(recipes, untouched)
        self._recording.draws, self._recording.builds_on = (
            labeller.draws,
            labeller.earlier_recordings,
        )

        # What plain code must know, to give its draws keys. A later recording may read anything.
        is_later = bool(self._storages.inherited)
        before = [*(memory.named_after for memory in self._storages.inherited), *earlier]
        if (first := next(filter(None, before), None)) is not None:
            self._recording.edits = first.recording.edits
        for identity, memory in identities:
            is_shared = memory.named_after is not None or any(s.is_shared for s in identity.draws)
            identity.was_read = is_later or is_shared or memory.last_read >= 0
            memory.named_after, memory.is_its_own = identity, True
        for each in filter(None, earlier):
            each.was_read = True
        return recipes

    def _recipe_of(self, tensor: torch.Tensor, time: int) -> Recipe | None:
        local = _wrappers.unwrap(tensor)
        if not isinstance(local, Recorded) or (view := recorded_view(local)) is None:
            return None
        shard = None
        if _compat.is_dtensor(tensor):
            with contextlib.suppress(ValueError):  # `materialize` refuses such placements by name.
                shard = _shards.shard_of(tensor)
        return _unshard.recipe_of(Moment(view, time), shard, since=self.session.start)

    def _notes(
        self, recipes: NamedRecipes, drawn_outside: list[str], left: list[torch.Tensor]
    ) -> Iterator[Note]:
        if self._looks:
            fixed = drawn_outside + _session.reaching(recipes, self._looks)
            what = _rules.listed(fixed) if fixed else "whatever it computed from them"
            yield Note(
                RandomSourceWarning,
                f"build needed random values before the key was known, at "
                f"{_rules.listed(dict.fromkeys(self._looks.values()), 3)}, so {what} will be the "
                "same for every key: do that step in materialize's init_fn, or give a rule",
            )
        if self._has_resized_by_the_mean:
            yield Note(
                RandomSourceWarning,
                "resize_token_embeddings takes the new rows from statistics of the old ones, which "
                "are random and not drawn yet. So the whole table is computed on the CPU, now with "
                "another key and again in materialize: pass mean_resizing=False",
            )
        if names := [name for name, recipe in recipes if self._asked_for_meta(recipe)]:
            yield Note(
                GuessedInitializationWarning,
                f"build itself asks for the meta device for {_rules.listed(names, 5)}, and a "
                "constructor that sees this may skip its initialization: leave that to deferred",
            )
        if left:
            shapes = ", ".join(str(tuple(each.shape)) for each in left[:5])
            yield Note(
                UninitializedWarning,
                f"random tensors that build left outside the model stay on meta (shapes {shapes}): "
                "if the model needs them, make them its buffers or attributes",
            )

    def _asked_for_meta(self, recipe: Recipe) -> bool:
        asked = self.session.functions.asked_for_meta
        written = (view.memory for step in recipe.steps for view in step.writes)
        return bool(asked) and (recipe.view.memory in asked or not asked.isdisjoint(written))


def _note_unrecorded(named: list[tuple[str, Module]], others: list[Held]) -> None:
    """A model that was passed in was made by constructors that we have not seen."""
    holders = {
        slot.module
        for tensor, slots in others
        if not isinstance(_wrappers.unwrap(tensor), Recorded)
        for slot in slots
        if slot.kind is Kind.PARAMETER
    }
    for module in _slots.with_ancestors(named, holders):
        vars(module)[_slots.RECORD].was_seen = False


def _calling_line() -> str:
    _, frame = _callers.first_outside("torch", "shardinit")
    return "an unknown place" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"

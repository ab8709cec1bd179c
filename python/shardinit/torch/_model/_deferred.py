"""Builds a model on meta, with all that its constructor does recorded."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch.nn import Module

from shardinit.torch._compat import _modes, _tensors
from shardinit.torch._compat._process import paused_collector
from shardinit.torch._model import (
    _equal_keys,
    _hugging_face,
    _megatron,
    _probe,
    _shared_memory,
    _slots,
    _transformer_engine,
)
from shardinit.torch._model._looks import Looks
from shardinit.torch._model._slots import Held, ModuleRecord, SlotRecord
from shardinit.torch._record import (
    _edit_keys,
    _holders,
    _hooks,
    _left_outside,
    _plain_code,
    _session,
    _subclass,
)
from shardinit.torch._record._edit_keys import Provenance
from shardinit.torch._record._identities import Identity, Recording, identity_of, set_identity
from shardinit.torch._record._places import CPU, META
from shardinit.torch._record._published import published, recorded_view
from shardinit.torch._record._session import Session
from shardinit.torch._record._subclass import DeferredTensor
from shardinit.torch._sharding import _shards, _wrappers
from shardinit.torch._tape import _steps, _unshard
from shardinit.torch._tape._faults import Fault
from shardinit.torch._tape._labels import Labeller
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Label, Memory, Moment, Unknown

Parameters = ParamSpec("Parameters")
Model = TypeVar("Model", bound=Module)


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
        ValueError: It draws with invalid parameters or into a real tensor, needs values that were
            never recorded, or keeps random tensors outside the model.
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
    _session.then_always(lambda: _probe.check_pytorch(_record), lambda: None)
    return _record(lambda: build(*args, **kwargs))


def _record(build: Callable[[], Model]) -> Model:
    construction = Construction()
    return _session.then_always(lambda: construction.run(build), construction.close)


class Construction:
    """One recording, from the call of `build` to the naming of its tensors."""

    def __init__(self) -> None:
        self.session = Session(lambda recipe: self._looks.keys_for(recipe))
        self._looks: Looks = Looks(self.session)
        self._storages = self.session.storages
        self._storages.before_outside_write = self._looks.refuse_draw_into_real_tensor
        self.session.on_attach = self._meet_module
        self._shares_embedding: Callable[[type], bool] = functools.cache(
            lambda kind: hasattr(kind, _megatron.SHARE)
        )
        self.session.functions.carries_over = True
        self.session.functions.is_loading = _hugging_face.is_loading
        self._recording = Recording()
        weakref.finalize(self._recording, _hooks.while_deferred.release, None)  # if it is dropped

    def run(self, build: Callable[[], Model]) -> Model:
        default = _modes.default_device() or CPU
        try:
            with self.session.recording(CPU if default == META else default):
                model = build()
            if not isinstance(model, Module):
                raise TypeError(
                    f"build must return a torch.nn.Module, not {type(model).__name__}: "
                    "put several in a ModuleList or a ModuleDict"
                )
        except Exception:
            # The traceback holds all of a half-built model, which is not worth computing.
            is_wanted = _left_outside.is_small_constant
            with _modes.without_modes():
                _holders.lock.run(lambda: _left_outside.make_real(self._storages, (), is_wanted))
            raise
        _plain_code.allow_data_assignments()
        paused_collector.hold(self)
        with _modes.without_modes():
            _holders.lock.run(lambda: self._finish(model))
        return model

    def close(self) -> None:
        self.session.close()
        paused_collector.release(self)

    def _meet_module(self, module: Module) -> None:
        """Runs whenever the code that is recorded sets an attribute of a module."""
        _transformer_engine.refuse_quantized(module)
        if self._shares_embedding(type(module)):
            _megatron.draw_shared_embedding(module)

    def _finish(self, model: Module) -> None:
        """Ties the tensors to the tape, and names them."""
        named = _slots.modules(model)
        _hugging_face.record_resizing((module for _, module in named), deferred)
        if (earlier := _slots.record_of(model)) is not None and not earlier.path:
            self._recording.namespace = earlier.recording.namespace
        is_edit = _slots.is_recorded(named)
        for path, module in named:
            vars(module).pop(_megatron.SHARE, None)
            if _slots.record_of(module) is None:
                vars(module)[_slots.RECORD] = ModuleRecord(self._recording, path)
        self._recording.renaming = _megatron.renaming_of(named)
        ours: list[Held] = []
        others: list[Held] = []
        for held in _slots.tensors(named, search_all=True).values():
            (ours if self._is_ours(held.tensor) else others).append(held)
        self._recording.keys_in_use = _equal_keys.keys_in_use(others)
        for tensor, slots in () if is_edit else others:
            for slot in () if self.session.is_from_another_thread(tensor) else slots:
                vars(slot.module)[_slots.RECORD].passed_in |= {slot.attribute}

        locals_ = [_wrappers.unwrap(held.tensor) for held in ours]
        for local in [*locals_, *(_wrappers.unwrap(held.tensor) for held in others)]:
            if local.is_meta and self.session.was_bypassed(local):
                _steps.append(Unknown(self._storages.add(local), Fault.OTHER_THREAD))
        for local in locals_:
            self._storages.part_from_twins(local)
        owned = set(map(self._storages.publish, locals_))
        # A tensor comes twice if one module holds it, and another a wrapper round it.
        plain = {id(local): local for local in locals_ if not isinstance(local, DeferredTensor)}
        _subclass.follow_all(list(plain.values()))
        for held in ours:
            _wrappers.move_to_inner_device(held.outermost)
        self.session.add_late_doubts(self._name(ours, others))
        _shared_memory.note_recorded(model, ours + others)

        left = _left_outside.make_real(self._storages, owned, lambda recipe: not recipe.random)
        self._storages.keep()
        # FSDP keeps views of its own, and renews them.
        unsharded = (held.tensor for held in ours if not _tensors.is_dtensor(held.outermost))
        if left := left + _left_outside.aliases_of([t for t in unsharded if id(t) in plain]):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in left[:5])
            raise ValueError(
                f"build keeps random tensors or views of weights outside the model, where they get "
                f"no values (shapes {shapes}): make them its buffers or attributes, or drop them"
            )

    def _is_ours(self, tensor: torch.Tensor) -> bool:
        """Whether this recording has made or written it, or is the first to give it a name."""
        local = _wrappers.unwrap(tensor)
        if torch.nn.parameter.is_lazy(tensor) or local.layout != torch.strided:
            return False
        if not _subclass.has_own_memory(type(local)):
            return False
        if not local.is_meta:
            if local.untyped_storage() not in self._storages.borrowed:
                return False
            _tensors.become(local, self._storages.constant(local.detach().clone()))
        memory = self._storages.find(local)
        if memory is None or memory in self._storages.written:
            return memory is not None
        if memory in self._storages.inherited:
            identity = identity_of(local)
            return identity is None or identity.shape != tensor.shape
        return memory not in self._storages.given

    def _name(self, ours: list[Held], others: list[Held]) -> list[Recipe]:
        earlier = [identity_of(_wrappers.unwrap(held.tensor)) for held in others]
        still_named = {
            (old.recording, old.name)
            for old in earlier
            if old is not None and old.recording.namespace is not self._recording.namespace
        }

        def name_of(label: Label) -> str | None:
            """None if another model's tensor still has that name: `materialize` renames it."""
            return None if (label.recording, label.name) in still_named else label.name

        labeller, time = Labeller(self._recording, name_of), _steps.now()
        recipes, identities = [], []
        named_locals: dict[int, Identity] = {}
        for tensor, slots in ours:
            name, local = slots[0].path, _wrappers.unwrap(tensor)
            recipe = self._recipe_of(tensor, time)
            assert recipe is not None
            recipe.keep()
            # A weight has the draws that it would have if nothing had wrapped it.
            key_name = name if slots[0].wrapping is None else slots[0].wrapping.path
            recipes.append((key_name, recipe))
            for view in (recipe.view, *_unshard.before_sharding(recipe.view)):
                labeller.own(key_name, view)
            if (identity := identity_of(local)) is not None:
                labeller.inherit(key_name, identity.draws)
            identity = Identity(self._recording, name, tuple(tensor.shape))
            identity = named_locals.setdefault(id(local), identity)
            set_identity(local, identity)
            identities.append((identity, published[local.untyped_storage()]))
            is_marked = _shards.is_marked(tensor, slots[0].module)
            for slot in slots:
                record = vars(slot.module)[_slots.RECORD]
                record.tensors[slot.attribute] = SlotRecord(identity, recipe.view, None, is_marked)
        untouched = list(filter(None, (self._recipe_of(held.tensor, time) for held in others)))
        # This recording may have read any earlier tensor, before another thread drew that again.
        met = [Provenance.of(memory).identity for memory in self._storages.inherited]
        for old in filter(None, reversed(met + earlier)):
            old.first_read = min(old.first_read, self.session.start)
            self._recording.edits = old.recording.edits
        _edit_keys.settle([*(recipe for _, recipe in recipes), *untouched])
        labeller.label(recipes, untouched)
        self._recording.names = [name for name, _ in recipes]
        self._recording.draws = labeller.draws
        self._recording.builds_on = labeller.earlier_recordings

        self._prepare_for_edits(identities)
        return [recipe for _, recipe in recipes]

    def _prepare_for_edits(self, named: list[tuple[Identity, Memory]]) -> None:
        """Notes which tensors' values have been read for the sake of a weight, since plain code's
        draws cannot take over their keys. A later recording counts as reading them all."""
        behind = _steps.steps_behind(memory for _, memory in named)
        read = {view.memory for step in behind for view in step.reads}
        for identity, memory in named:
            provenance = Provenance.of(memory)
            is_shared = provenance.identity is not None or any(s.is_shared for s in identity.draws)
            if self._storages.inherited or is_shared or memory in read:
                identity.first_read = -1
            memory.attachments[Provenance] = Provenance(identity, True, is_in_model=True)

    def _recipe_of(self, tensor: torch.Tensor, time: int) -> Recipe | None:
        local = _wrappers.unwrap(tensor)
        if not isinstance(local, DeferredTensor) or (view := recorded_view(local)) is None:
            return None
        shard = None
        if _tensors.is_dtensor(tensor):
            with contextlib.suppress(ValueError):  # `materialize` refuses such placements by name.
                shard = _shards.shard_of(tensor)
        return _unshard.recipe_of(Moment(view, time), shard, since=self.session.start)

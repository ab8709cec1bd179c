"""Records what ordinary code does to a deferred model's tensors, one call at a time.

Such code runs outside any session: it swaps modules, rescales a weight, casts or shards. The steps
are those of a session, but the tensors say that they are on meta, and tensors that the code makes
by itself are left alone.
"""

import copy
import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from shardinit.torch._compat import DTENSOR, FSDP, _aten, _frames, _modes
from shardinit.torch._record import (
    _device_functions,
    _edit_keys,
    _function_mode,
    _holders,
    _memory_functions,  # noqa: F401 (its handlers)
    _places,
    _subclass,
    _too_early,
    _value_functions,  # noqa: F401 (its handlers)
)
from shardinit.torch._record._edit_keys import Provenance, Source
from shardinit.torch._record._function_mode import GET_DATA, SET_DATA, FunctionMode
from shardinit.torch._record._identities import Identity, identity_of, set_identity
from shardinit.torch._record._operator_mode import Args, Kwargs, OperatorMode
from shardinit.torch._record._places import CPU, META, Place
from shardinit.torch._record._published import note_emptied, recorded_view
from shardinit.torch._record._storages import Storages
from shardinit.torch._record._subclass import DeferredTensor
from shardinit.torch._record._write_counts import Writes
from shardinit.torch._sharding import _wrappers
from shardinit.torch._tape import _operators, _steps
from shardinit.torch._tape._faults import Fault
from shardinit.torch._tape._operators import Operator, tensors_in
from shardinit.torch._tape._steps import Carry, Copy, Random, Step, Unknown, View
from shardinit.torch._tape._unshard import Sharding

T: Any = torch.Tensor

# These neither read values nor make a tensor, and neither do most attributes.
_DESCRIPTIONS = frozenset([
    T.size, T.stride, T.dim, T.numel, T.storage_offset, T.is_contiguous, T.is_floating_point,
    T.is_complex, T.element_size, T.requires_grad_, T.__hash__, T.__len__, T.__repr__,
    T.untyped_storage,
])  # fmt: skip

_CONVERSIONS = frozenset({_aten.TO_COPY.__name__, "clone"})


class PlainOperators(OperatorMode):
    """Each result is a recorded tensor too.

    Args:
        sharder: The package of PyTorch's that makes this call to shard a tensor, if any. What it
            copies is still the same tensor.
        is_wrapped: Whether the call comes by way of a wrapper subclass.
    """

    def __init__(self, sharder: str | None = None, is_wrapped: bool = False) -> None:
        super().__init__(Storages(_too_early.refuse_to_look))
        self.storages.watch = _note_writes
        self.is_autocasting = _modes.is_inside_autocast()
        self._sharder, self._is_sharding = sharder, sharder is not None
        self._is_wrapped = is_wrapped
        self._named_after: Identity | None = None
        self._adopted: list[torch.UntypedStorage] = []
        """The storages of unrecorded meta tensors that recorded values were written to."""

    def _dispatch(self, func: Any, described: Operator, args: Args, kwargs: Kwargs) -> Any:
        if func is _aten.CAN_TAKE_DATA_OPERATOR:
            return _before_taking_data(*args)
        tensors = tensors_in([*args, *kwargs.values()])
        if not self._is_sharding:
            _too_early.refuse_training(described.name)
        device = kwargs.get("device")
        is_move = func.overloadpacket is _aten.TO_COPY and args[0].is_meta
        if device is not None and device != META and not (is_move or described.is_composite):
            result = func(*args, **kwargs)
            if described.name == "empty_like" and isinstance(args[0], DeferredTensor):
                note_emptied(result, args[0])
            return result
        reals = [tensor for tensor in tensors if not tensor.is_meta]
        if device is None and len(reals) == len(tensors):
            return func(*args, **kwargs)
        if reals:
            _too_early.refuse_real_inputs(args, kwargs)

        if described.is_view and not isinstance(tensors[0], DeferredTensor):
            memory = self.storages.find(tensors[0])
            if memory is None or memory in self.storages.given:
                return func(*args, **kwargs)  # as of an unrecorded layer in a forward pass
        if described.is_view:
            result = super()._dispatch(func, described, args, kwargs)
            # FSDP cuts a piece for every rank, and only copies one, which its storage identifies.
            # A wrapper may copy it to a tensor of its own making, and then no hook would run.
            if described.name == "split" and self._sharder == FSDP and not self._is_wrapped:
                return result
        else:
            result = self._compute(func, described, tensors, args, kwargs)

        identity = None
        if tensors and (described.is_view or described.name in _CONVERSIONS or self._is_sharding):
            identity = identity_of(tensors[0])
        if identity is not None and described.name == "clone" and not self._is_sharding:
            identity = copy.deepcopy(identity)
        is_published = described.is_view and isinstance(tensors[0], DeferredTensor)

        def recorded(tensor: torch.Tensor) -> torch.Tensor:
            if type(tensor) is not T or not tensor.is_meta or tensor.layout != torch.strided:
                return tensor
            if not is_published:
                if any(tensor is operand for operand in tensors):
                    return tensor
                self._publish(tensor)
            alias = _subclass.recorded_alias(tensor)
            if identity is not None:
                set_identity(alias, identity)
            return alias

        return _operators.replace(result, T, recorded)

    def _compute(
        self,
        func: Any,
        described: Operator,
        tensors: list[torch.Tensor],
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        if (twin := self._moved(func, args, kwargs)) is not None:
            return twin
        written = described.written(described.arguments(args, kwargs))
        sources = self._sources(described, tensors, written)
        if _operators.is_collective(func):
            result = self._collective(func, described, args, kwargs)
        else:
            result = super()._dispatch(func, described, args, kwargs)
        for memory in set(map(self.storages.find, [*written, *tensors_in(result)])):
            if memory is not None:
                _edit_keys.note_sources(memory, sources)

        for tensor in written:
            memory = self.storages.find(tensor) if tensor.is_meta else None
            if memory is None or _frames.is_in_a_forward_pass():
                continue
            # DTensor takes a slice of a gathered copy, so the write misses the DTensor.
            missed = Sharding.of(memory).gathers
            while missed is not None:
                _steps.append(Unknown(missed, Fault.COLLECTIVE))
                origin = Sharding.of(missed.memory)
                missed = origin.cut_from or (origin.made_from and origin.made_from.view)
            if not isinstance(tensor, DeferredTensor):
                self._publish(tensor)
                if _places.place_of(tensor).device is None:  # It was made with `device=old.device`.
                    _places.set_place(tensor, self._place(args, {}))
                self._adopted.append(tensor.untyped_storage())
        return result

    def _sources(
        self, described: Operator, operands: list[torch.Tensor], written: list[torch.Tensor]
    ) -> list[Source]:
        """Also finds the name for the results: that of the first operand which has one."""
        # A read decides a later draw's key, so what only a sharded run reads must not count.
        reads = not (described.ignores_first or self._is_sharding or _frames.is_redistributing())
        sources = []
        for tensor in reversed(operands):
            if (memory := self.storages.find(tensor)) is None:
                continue
            if (identity := Provenance.of(memory).identity) is not None:
                self._named_after = identity
                _refuse_if_left_on_meta(identity, operands)
            is_read = reads and all(tensor is not target for target in written)
            sources.append(Source(memory, identity if is_read else None, _steps.now()))
        return sources

    def _place(self, args: Args, kwargs: Kwargs) -> Place:
        """In plain code our tensors report meta, so code that passes the CPU has named it."""
        place = super()._place(args, kwargs)
        return place._replace(device=CPU) if kwargs.get("device") == CPU else place

    def _publish(self, tensor: torch.Tensor) -> None:
        provenance = Provenance.of(self.storages.publish(tensor))
        provenance.identity = provenance.identity or self._named_after

    def _commit_random(self, step: Random, generator: torch.Generator | None) -> None:
        identity = Provenance.of(step.writes[0].memory).identity or self._named_after
        if identity is None:
            self.storages.commit(Unknown(step.writes[0], Fault.NOT_RECORDED))
            return
        _edit_keys.note_draw(step, identity)
        super()._commit_random(step, generator)

    def _takes_apart(self, tensors: Sequence[torch.Tensor]) -> bool:
        return True

    def _copy(self, view: View, source: View, described: Operator) -> None:
        """A cast, a clone or a shard is the same tensor as its source, for the rules about keys."""
        memory = view.memory
        if self._is_sharding:
            Sharding.of(memory).cut_from = source
            shard, whole = Provenance.of(memory), Provenance.of(source.memory)
            shard.backs_named_tensor = whole.backs_named_tensor
            shard.is_in_model = whole.is_in_model
        if described.name != "copy_":
            Sharding.of(memory).gathers = Sharding.of(source.memory).gathers
        is_carried = view.layout == memory.layout and (
            self._is_sharding or described.name in _CONVERSIONS
        )
        self.storages.commit((Carry if is_carried else Copy)(view, source))

    def _collective(self, func: Any, described: Operator, args: Args, kwargs: Kwargs) -> Any:
        """On meta it sends nothing, so its results are unknown."""
        result = func(*args, **kwargs)
        operands = [tensor for tensor in tensors_in(args) if tensor.is_meta]
        is_in_place = described.name.endswith("_")
        for tensor in tensors_in(result) + (operands if is_in_place else []):
            if tensor.is_meta and (is_in_place or self.storages.find(tensor) is None):
                view, sent = self.storages.add(tensor), self.storages.view(operands[0])
                Sharding.of(view.memory).gathers = Sharding.of(sent.memory).gathers or sent
                _steps.append(Unknown(view, Fault.COLLECTIVE))
        return result

    def finish(self) -> None:
        self.storages.keep()
        # After `new.weight.data.copy_(old.weight)`, we have not met `new.weight` itself.
        if self._adopted:
            with _modes.without_modes():
                for tensors in _holders.tensors_on(self._adopted).values():
                    for tensor in tensors:
                        if not isinstance(tensor, DeferredTensor):
                            _subclass.follow(tensor, tensor)


def _note_writes(step: Step) -> None:
    for view in step.writes:
        Writes.of(view.memory).last_in_plain_code = step.time


def _refuse_if_left_on_meta(identity: Identity, operands: Sequence[torch.Tensor]) -> None:
    """As an averaged model is, which was copied before `materialize` and is updated after it."""
    if identity.name not in identity.recording.materialized or _frames.is_in_a_forward_pass():
        return
    if any(tensor.dim() > 0 and recorded_view(tensor) is None for tensor in operands):
        raise RuntimeError(
            f"code updates a copy of {identity.name!r} that is still on meta, though the model has "
            "been materialized: make the copy after shardinit.torch.materialize(model, key); or, "
            "if it is a module, materialize it too"
        )


class _Follower:
    def function(self, func: Any, args: Any, kwargs: Any) -> Any:
        with _modes.without_subclass_functions():
            if func == T.is_meta.__get__:
                return _is_meta(sys._getframe(2), args[0])
            if func == T.device.__get__:
                _note_skipped_move(sys._getframe(2), args[0])
                _too_early.refuse_replication()
                return _places.meta_standing_for(_places.place_of(args[0]))
            if func is _aten.CAN_TAKE_DATA:
                return all(isinstance(tensor, DeferredTensor) for tensor in args)
            if func == T.grad.__set__ and isinstance(args[1], DeferredTensor):
                _subclass.keep_gradient(args[1])
            is_attribute = func.__name__ in ("__get__", "__set__")
            if func in _DESCRIPTIONS or (is_attribute and func not in (GET_DATA, SET_DATA)):
                return func(*args, **kwargs)  # `operator` sees the views among the attributes.

            # The mode also sees the tensors that PyTorch makes inside the call, as for a scalar.
            is_operator = hasattr(func, "overloadpacket")  # as DTensor calls on its local tensor
            caller = sys._getframe(2)
            if (user := _frames.caller_of_wrapper(caller)) is not None:
                func, args, kwargs = _with_skipped_scatter(user, func, args, kwargs)
                operators = PlainOperators(_frames.sharder_of(user), is_wrapped=True)
            else:
                operators = PlainOperators(None if is_operator else _frames.sharder_of(caller))
            operators.is_autocasting &= is_operator or _modes.is_autocasting()
            _too_early.refuse_export(func, args)
            try:
                with _modes.NotFollowing(), operators:
                    if func in _function_mode.needed_in_plain_code:
                        result = FunctionMode(operators).run(func, args, kwargs)
                    else:
                        result = func(*args, **kwargs)
            except RuntimeError:
                _too_early.refuse_real_inputs(args, kwargs)
                raise
            if operators.has_lost_a_device:
                FunctionMode(operators).place_as_operands(result, args, kwargs)
            operators.finish()
            return result

    def operator(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if (user := _frames.caller_of_wrapper(sys._getframe(2))) is not None:
            func, args, kwargs = _with_skipped_scatter(user, func, args, kwargs)
        operators = PlainOperators(_frames.sharder_of(user), is_wrapped=user is not None)
        with _modes.NotFollowing():
            result = operators.__torch_dispatch__(func, types, args, kwargs)
        operators.finish()
        return result


def _with_skipped_scatter(caller: Any, func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """A wrapper does not tell us when DTensor skips its scatter. So the call that makes the empty
    tensor to receive in becomes a copy of what this rank would receive."""
    if func is _aten.aten.empty_like.default and (pair := _frames.coming_scatter(caller)):
        for first, received in zip(*map(_wrappers.leaves, pair), strict=True):
            if first is args[0]:
                return _aten.aten.clone.default, (received,), {}
    return func, args, kwargs


def _is_meta(caller: Any, tensor: torch.Tensor) -> bool:
    """Where PyTorch asks so as to skip a step, this has it run the step, or records it."""
    _note_skipped_move(caller, tensor)
    if _frames.is_starting_fsdp(caller):
        raise _too_early.UsedTooEarlyError("FSDP2 is starting a forward pass")
    if _frames.is_an_init_function(caller):
        return False
    if (received := _frames.skipped_scatter(caller)) is not None:
        with torch.no_grad(), _modes.NotFollowing(), PlainOperators(DTENSOR):
            tensor.copy_(received)
    return True


def _note_skipped_move(caller: Any, tensor: torch.Tensor) -> None:
    if (device := _frames.skipped_move(caller)) is None:
        return
    before = _places.place_of(tensor).device
    if before is None or before.type != device.type or device.index is not None:
        _places.set_place(tensor, Place(_places.with_index(device)))


def _before_taking_data(tensor: torch.Tensor, data: torch.Tensor) -> bool:
    """PyTorch asks this in `tensor.data = data`. If only `data` is recorded, no hook sees that
    assignment, and PyTorch would refuse it; so it is made here."""
    if data.is_meta and not tensor.is_meta and _device_functions.followed_place(None):
        raise ValueError(
            "this would drop a real module's weights, because a deferred model's tensors say that "
            "they are on meta: make this step inside deferred, or move the module to a real device"
        )
    if isinstance(data, DeferredTensor) and not isinstance(tensor, DeferredTensor):
        with _modes.without_modes():
            # PyTorch goes on with the tensor as it was, which must outlive the call.
            _modes.thread.replaced = _subclass.follow(tensor, data)
        if (identity := identity_of(data)) is not None:
            set_identity(tensor, identity)
        _edit_keys.note_weights([tensor])
        return True
    return bool(_aten.decompose(_aten.CAN_TAKE_DATA_OPERATOR, (tensor, data), {}))


@functools.cache
def allow_data_assignments() -> object:
    """A lasting change to PyTorch, for meta tensors alone."""
    library = torch.library.Library("aten", "IMPL")
    library.impl(_aten.CAN_TAKE_DATA_OPERATOR, _before_taking_data, "AutogradMeta")
    return library  # The cache keeps it alive.


DeferredTensor.follower = _Follower()

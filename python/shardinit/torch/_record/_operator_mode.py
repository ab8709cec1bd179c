"""A dispatch mode that puts each operation on the tape, and runs it for its shapes alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd.graph import increment_version

from shardinit import Normal, Uniform
from shardinit.torch._compat import _aten, _frames, _modes
from shardinit.torch._compat._aten import aten
from shardinit.torch._fill import _kernels
from shardinit.torch._record import _inverse_cdf, _meta_results, _places, _subclass, _twins
from shardinit.torch._record._draw_mode import DrawMode, distribution
from shardinit.torch._record._places import CPU, META, UNNAMED, Place
from shardinit.torch._record._storages import Storages
from shardinit.torch._record._write_counts import Writes
from shardinit.torch._sharding import _shards
from shardinit.torch._tape import _operators, _steps
from shardinit.torch._tape._faults import Fault
from shardinit.torch._tape._operators import Operator, tensors_in
from shardinit.torch._tape._steps import (
    Call,
    Copy,
    Fill,
    Invocation,
    Memory,
    Moment,
    Unknown,
    View,
)
from shardinit.torch._tape._unshard import Sharding

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_EMPTY = (
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
)
_CONSTANTS: dict[str, Any] = {
    **dict.fromkeys(("zero_", "zeros", "zeros_like", "new_zeros"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    "fill_": "value",
    "scalar_tensor": "s",
}
_UNIFORMS = ("uniform_", "rand", "rand_like")
_NORMALS = ("normal_", "normal", "randn", "randn_like")
_PLAIN_DRAWS: dict[str, Any] = {"uniform_": Uniform, "normal_": Normal}

# How sharding, by PyTorch or by hand, takes a part of a tensor.
_CUTS = frozenset(
    {"split", "split_with_sizes", "slice", "select", "unbind", "index", "index_select"}
)

_MAKE_SHARDS = frozenset({"new_zeros", "new_empty", "empty_like"})

_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


class OperatorMode(DrawMode):
    def __init__(self, storages: Storages) -> None:
        super().__init__(storages)
        self.fuses_inverse_cdf = True
        self.is_autocasting = False
        """The function mode sets this, because PyTorch hides autocast from a dispatch mode."""
        self.has_lost_a_device = False
        """Set when PyTorch makes a tensor on an operand's device, which it takes to be meta."""

    @_modes.never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _modes.is_faking():
            return func(*args, **kwargs)
        if types and not all(map(_subclass.has_own_memory, types)):
            return NotImplemented  # The subclass turns it into operations on plain tensors.
        with _modes.without_function_hooks():
            result = self._dispatch(func, described := _operators.describe(func), args, kwargs)
            if described.signature.written == ("self",) and isinstance(args[0], list):
                for tensor in args[0]:  # A `_foreach_` call leaves the counting to its kernel.
                    if (memory := self.storages.find(tensor)) is not None:
                        Writes.of(memory).expect(tensor)
                    increment_version(tensor)
            return result

    def _dispatch(self, func: Any, described: Operator, args: Args, kwargs: Kwargs) -> Any:
        name = described.name
        # Nearly all of a model's operations are these, and they need none of the tests below.
        if name in _PLAIN_DRAWS and not kwargs and _is_drawn_plainly(args[0]):
            numbers = (*args[1:], *(0.0, 1.0)[len(args) - 1 :])  # The dispatcher omits defaults.
            view = self.storages.view(args[0], is_write=True)
            self.draw(view, lambda: distribution(_PLAIN_DRAWS[name], *numbers), None)
            return args[0]
        if name in ("zero_", "fill_") and not kwargs and _is_drawn_plainly(args[0]):
            value = args[1] if args[1:] else 0
            if type(value) in (int, float):
                self.storages.commit(Fill(self.storages.view(args[0], is_write=True), value))
                return args[0]
        if described.is_composite:
            with self:
                return _aten.decompose(func, args, kwargs)
        if name in _aten.FOREACH_WRITES and self._takes_apart(args[0]):
            return self._for_each(_aten.FOREACH_WRITES[name], args, kwargs)
        if name == "lift_fresh":
            return self._lift(args[0])
        if name == "set_":
            return self._set(func, args, kwargs)
        if func is _aten.CHECK_LINALG_STATUS and (memory := self.storages.find(args[0])):
            return _check_status_in_replay(memory)
        if name in _CUTS and (memory := self.storages.find(args[0])):
            Sharding.of(memory).cuts[_shards.layout_of(args[0])] = _steps.now()
        if described.is_view:
            if described.signature.written and (memory := self.storages.find(args[0])):
                Writes.of(memory).expect(args[0])
            if not isinstance(args[0], _subclass.DeferredTensor):
                return func(*args, **kwargs)
            with _modes.without_dispatch_hooks():  # The way through its hook imports DTensor.
                return func(*args, **kwargs)

        given = described.arguments(args, kwargs)
        tensors = tensors_in([*args, *kwargs.values()])
        if (
            described.needs_values
            or given.get("layout") not in (None, torch.strided)
            or given.get("dtype") in _QUANTIZED
            or any(tensor.layout != torch.strided or tensor.is_quantized for tensor in tensors)
        ):
            return self._run_now(func, described, args, kwargs)
        if name in _EMPTY:
            return self._make(func, described, args, kwargs)[0]
        if name in _CONSTANTS and not tensors[1:]:
            value = _CONSTANTS[name]
            result, view = self._make(func, described, args, kwargs)
            self.storages.commit(Fill(view, given.get(value, value)))
            return result
        if name in ("copy_", "fill_"):
            with _modes.without_dispatch_hooks():
                args[1].expand(args[0].shape)  # It raises if the shapes do not fit.
            source = self.storages.view(args[1])
            self._copy(self.storages.view(args[0], is_write=True), source, described)
            return args[0]
        if (twin := self._moved(func, args, kwargs)) is not None:
            return twin
        if name == "clone" or func.overloadpacket is _aten.TO_COPY:
            source = self.storages.view(args[0])
            result, view = self._make(func, described, args, kwargs)
            self._copy(view, source, described)
            return result
        if func is aten.constant_pad_nd.default and min(given["pad"], default=0) >= 0:
            return self._pad(func, described, args, kwargs)
        if func in (aten.cat.default, aten.stack.default):
            return self._join(func, described, args, kwargs)
        if (name in _UNIFORMS or name in _NORMALS) and self._is_ours(given, tensors):
            return self._random_fill(func, described, args, kwargs)
        if func is aten.index_put_.default and (masked := _aten.as_masked_fill(given)):
            func, args, kwargs = aten.masked_fill_.Tensor, masked, {}
            described = _operators.describe(func)
        return self._call(func, described, args, kwargs)

    def _takes_apart(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Splitting any other `_foreach_` call would change released keys."""
        memories = filter(None, map(self.storages.find, tensors))
        return len(tensors) == 1 or any(Sharding.of(memory).cut_from for memory in memories)

    def _for_each(self, method: str, args: Args, kwargs: Kwargs) -> None:
        with self:
            for i in range(len(args[0])):
                tensor, *rest = (arg[i] if isinstance(arg, list) else arg for arg in args)
                getattr(tensor, method)(*rest, **kwargs)

    def _copy(self, view: View, source: View, described: Operator) -> None:
        self.storages.commit(Copy(view, source))

    def _lift(self, tensor: torch.Tensor) -> torch.Tensor:
        """`torch.tensor` passes its result through here, and so does `torch.from_numpy`, whose
        result must go on sharing the array's memory."""
        if tensor.is_meta or tensor.layout != torch.strided:
            return tensor
        if tensor.untyped_storage().resizable():
            return self.storages.constant(tensor)
        self.storages.borrowed.add(tensor.untyped_storage())
        return tensor

    def _set(self, func: Any, args: Args, kwargs: Kwargs) -> Any:
        tensor, source = args[0], args[1] if args[1:] else None
        if tensor.is_meta and isinstance(source, torch.Tensor) and not source.is_meta:
            with self:
                args = (tensor, source.clone(), *args[2:])
        elif tensor.is_meta and isinstance(source, torch.UntypedStorage) and source.device != META:
            args = (tensor, self.storages.proxy(source, tensor.dtype), *args[2:])
        old = self.storages.find(tensor)
        func(*args, **kwargs)
        if (memory := self.storages.find(tensor)) is not None:
            Writes.of(memory).admit(tensor, old)
            Writes.of(memory).expect(tensor)
        return tensor

    def _place(self, args: Args, kwargs: Kwargs) -> Place:
        """Where a result would be. Only `FunctionMode` can tell whether the code named the CPU."""
        device: torch.device | None = kwargs.get("device")
        if kwargs.get("pin_memory"):
            return Place(CPU, is_pinned=True)
        if device is not None and device != META:
            return UNNAMED if device.type == "cpu" else Place(_places.with_index(device))
        if not (tensors := tensors_in(args)):
            self.has_lost_a_device = True
            return UNNAMED
        return _places.of_result((tensor, self.storages.place_of(tensor)) for tensor in tensors)

    def _moved(self, func: Any, args: Args, kwargs: Kwargs) -> torch.Tensor | None:
        """The result of a call that changes a tensor's device and nothing else."""
        if func.overloadpacket is not _aten.TO_COPY or kwargs.get("device") in (None, META):
            return None
        tensor, place = args[0], self._place(args, kwargs)
        keeps_format = kwargs.get("memory_format") in (None, torch.preserve_format)
        if kwargs.get("dtype") not in (None, tensor.dtype) or not keeps_format:
            return None
        twin = self.storages.twin_of(tensor, place)
        is_there = self.storages.place_of(tensor).reported == place.reported
        if twin is not None and is_there and not _frames.is_converting_a_module():
            _twins.mark_as_possible_alias(twin)
        return twin

    def _make(
        self, func: Any, described: Operator, args: Args, kwargs: Kwargs
    ) -> tuple[torch.Tensor, View]:
        """The one result of an operator that overwrites it."""
        if described.signature.written == ("self",):
            return args[0], self.storages.view(args[0], is_write=True)
        result = _meta_results.run(func, described, args, kwargs)
        if (out := kwargs.get("out")) is not None:
            return out, self.storages.view(out, is_write=True)
        view = self.storages.add(result, self._place(args, kwargs))
        if described.name in _MAKE_SHARDS and self.storages.find(args[0]):
            Sharding.of(view.memory).made_from = Moment(self.storages.add(args[0]), _steps.now())
        return result, view

    def _pad(self, func: Any, described: Operator, args: Args, kwargs: Kwargs) -> torch.Tensor:
        given, source = described.arguments(args, kwargs), self.storages.view(args[0])
        result, view = self._make(func, described, args, kwargs)
        inner = view.layout
        for dim, start in zip(reversed(range(result.dim())), given["pad"][::2], strict=False):
            inner = inner.narrow(dim, start, start + source.layout.shape[dim])
        self.storages.commit(Fill(view, given["value"]))
        self._copy(view._replace(layout=inner), source, described)
        return result

    def _join(self, func: Any, described: Operator, args: Args, kwargs: Kwargs) -> torch.Tensor:
        sources = [self.storages.view(tensor) for tensor in args[0] if tensor.numel()]
        result, view = self._make(func, described, args, kwargs)
        dim, start = described.arguments(args, kwargs)["dim"] % result.dim(), 0
        for source in sources:
            shape, strides, _ = layout = source.layout
            if func is aten.stack.default:
                shape = (*shape[:dim], 1, *shape[dim:])
                layout = layout._replace(shape=shape, strides=(*strides[:dim], 0, *strides[dim:]))
            part = view._replace(layout=view.layout.narrow(dim, start, start + shape[dim]))
            self._copy(part, source._replace(layout=layout), described)
            start += shape[dim]
        return result

    def _random_fill(self, func: Any, described: Operator, args: Args, kwargs: Kwargs) -> Any:
        given = described.arguments(args, kwargs)
        result, view = self._make(func, described, args, kwargs)
        mean, std = given.get("mean", 0.0), given.get("std", 1.0)
        has_tensors = bool(tensors_in([mean, std]))
        numbers: Any = Normal, 0.0 if has_tensors else mean, 1.0 if tensors_in(std) else std
        if described.name in _UNIFORMS:
            numbers = Uniform, given.get("from", 0.0), given.get("to", 1.0)
        self.draw(view, lambda: distribution(*numbers), given.get("generator"))
        if has_tensors:
            with self:
                (result.mul_(std) if tensors_in(std) else result).add_(mean)
        return result

    def _call(self, func: Any, described: Operator, args: Args, kwargs: Kwargs) -> Any:
        """Any other operator: its meta kernel gives the shapes, and replay calls it."""
        given = described.arguments(args, kwargs)
        written = described.written(given)
        is_in_place = described.signature.written == ("self",)
        updates = (
            is_in_place and bool(written) and described.is_pointwise and not described.is_random
        )
        if is_in_place and isinstance(args[0], torch.Tensor) and len(tensors_in(args)) == 1:
            returned = args[0]  # There are no shapes to check, and meta kernels are slow.
        else:
            try:
                returned = _meta_results.run(func, described, args, kwargs)
            except (NotImplementedError, RuntimeError):
                return self._run_now(func, described, args, kwargs)
        outputs = tensors_in(returned)
        if any(tensor.layout != torch.strided or tensor.is_quantized for tensor in outputs):
            return self._run_now(func, described, args, kwargs)

        # The meta kernel was given stand-ins for real tensors.
        if written and outputs and described.returns_written:
            returned = written[0] if isinstance(returned, torch.Tensor) else tuple(written)
            outputs = []
        elif outputs and not written and all(map(self.storages.find, outputs)):
            return returned  # views, by an operator whose schema does not say so

        views = {id(target): self.storages.view(target, is_write=True) for target in written}
        place = self._place(args, kwargs)
        results = tuple(self.storages.add(tensor, place) for tensor in outputs)
        writes = [*views.values(), *results]
        # The values of these operands do not matter, but where there are any, they decide keys.
        is_blank_shape = func is aten.bernoulli.p and self._is_blank(args[0])
        if (described.ignores_first or is_blank_shape) and not written and results:
            args = (results[0], *args[1:])
        skipped = {"self"} if updates or described.ignores_first or is_blank_shape else set()
        if described.name.rstrip("_") == "rrelu_with_noise" and self._is_blank(given["noise"]):
            skipped.add("noise")
        skipped |= {name for name in described.signature.written if name in kwargs}

        def view_of(tensor: torch.Tensor) -> View:
            if id(tensor) not in views:
                views[id(tensor)] = self.storages.view(tensor)
            return views[id(tensor)]

        read = tensors_in([value for name, value in given.items() if name not in skipped])
        reads = list(dict.fromkeys(map(view_of, read)))
        args, kwargs = _operators.replace((args, kwargs), torch.Tensor, view_of)
        kwargs = _meta_results.placed(described, kwargs, CPU)
        if "device" in kwargs and "dtype" in described.signature.names and results:
            kwargs["dtype"] = results[0].dtype  # The default may have changed by then.
        invocation = Invocation(func, args, kwargs, results)

        if writes and described.is_random:
            self._random_call(invocation, writes, reads, given.get("generator"))
        elif writes:
            exact = len(writes) == 1 and _operators.is_exact(
                described.name, given, writes[0], reads
            )
            step = Call(invocation, writes, reads, updates=updates, is_exact=exact)
            fused = self.fuses_inverse_cdf and _inverse_cdf.fuse(step)
            if not fused:
                self.storages.commit(step)
            for view in results if self.is_autocasting and _may_be_autocast(step) else ():
                self.storages.commit(Unknown(view, Fault.AUTOCAST))
        return returned

    def _is_blank(self, tensor: torch.Tensor) -> bool:
        return (memory := self.storages.find(tensor)) is not None and not memory.writes

    def _run_now(self, func: Any, described: Operator, args: Args, kwargs: Kwargs) -> Any:
        """For an operator whose shapes depend on values: its results become constants."""
        if described.is_random:
            raise NotImplementedError(
                f"{func} is random and has no meta kernel, so it cannot be recorded: draw with "
                "uniform_ or normal_, or give the tensor its values after materialize"
            )
        is_collective = _operators.is_collective(func)
        written = described.written(described.arguments(args, kwargs))
        reals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        place = self._place(args, kwargs)
        # It runs on the CPU, for the same bits everywhere, unless it must meet real device memory.
        needs_device = is_collective or any(
            not tensor.is_cpu and not tensor.is_meta and self.storages.find(tensor) is None
            for tensor in tensors_in(args)
        )

        def real(tensor: torch.Tensor) -> torch.Tensor:
            if (outside := self.storages.real_behind(tensor)) is not None:
                return outside
            if id(tensor) not in reals:
                view = self.storages.view(tensor)
                may_be_blank = is_collective or any(tensor is target for target in written)
                values = self.storages.values(view, may_be_blank)
                device = self.storages.place_of(tensor).reported if needs_device else CPU
                reals[id(tensor)] = tensor, values.to(device)
            return reals[id(tensor)][1]

        real_args, real_kwargs = _operators.replace((args, kwargs), torch.Tensor, real)
        if real_kwargs.get("device") == META or ("device" in real_kwargs and not needs_device):
            real_kwargs["device"] = CPU
        returned = func(*real_args, **real_kwargs)
        if is_collective:
            _aten.wait_for(returned)
        # The schemas of the in-place collectives do not say what they write.
        writes_all = is_collective and described.name.endswith("_")
        for tensor, values in reals.values():
            if writes_all or any(tensor is target for target in written):
                if tensor.shape != values.shape:
                    tensor.resize_(values.shape)
                source = self.storages.view(self.storages.constant(values))
                self.storages.commit(Copy(self.storages.view(tensor, is_write=True), source))

        originals = {id(values): tensor for tensor, values in reals.values()}
        originals |= {id(tensor): tensor for tensor in tensors_in(args)}

        def recorded(values: torch.Tensor) -> torch.Tensor:
            if id(values) in originals:
                return originals[id(values)]
            if values.layout != torch.strided or values.is_quantized:
                return values.to(place.reported)
            return self.storages.constant(values.clone(), place)

        return _operators.replace(returned, torch.Tensor, recorded)


def _check_status_in_replay(status: Memory) -> None:
    """`linalg.cholesky` and its like are two operators: one computes a result and a status, and
    the other raises for that status. No tensor needs the second, so the first must raise."""
    for step, _ in status.writes:
        if not isinstance(step, Call):
            continue
        if "check_errors" in _operators.describe(step.invocation.operator).signature.names:
            step.invocation.kwargs["check_errors"] = True


def _may_be_autocast(step: Call) -> bool:
    """Autocast narrows products and the like, and widens some functions of 16-bit operands."""
    sizes = {view.dtype.itemsize for view in step.reads if view.dtype.is_floating_point}
    is_pointwise = _operators.describe(step.invocation.operator).is_pointwise
    return not step.is_exact and (2 in sizes or (4 in sizes and not is_pointwise))


def _is_drawn_plainly(tensor: torch.Tensor) -> bool:
    return tensor.dtype in _kernels.DRAWN_DTYPES and tensor.layout == torch.strided

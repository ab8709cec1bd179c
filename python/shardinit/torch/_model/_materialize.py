"""From a model on the meta device to a real one."""

import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch.nn import Module

import shardinit
from shardinit import Algorithm, Constant, Distribution, Key, ModelPlan, TensorPlan, _rules
from shardinit._key import KeyLike
from shardinit._model_plan import progress_bar
from shardinit.torch import _compat
from shardinit.torch._fill import _kernels
from shardinit.torch._model import _allocate, _checks, _guesses, _inventory, _names, _reinit, _slots
from shardinit.torch._model._inventory import TensorEntry
from shardinit.torch._model._reinit import InitFn
from shardinit.torch._model._slots import Kind
from shardinit.torch._record import _function_mode, _initial_values
from shardinit.torch._sharding import _shards
from shardinit.torch._sharding._layouts import Layout, row_major
from shardinit.torch._tape import _replay, _whole
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._replay import Keys
from shardinit.torch._tape._steps import Copy, Draw, Fill, Label

Model = TypeVar("Model", bound=Module)


class _Request(NamedTuple):
    rules: _rules.Rules | None
    init_fn: InitFn | None
    prefix: str
    aliases: Mapping[str, str] | None
    only_missing: bool | None
    key: Key
    algorithm: Algorithm = "philox"
    device: torch.device | str | None = None
    is_dry: bool = False


class _Prepared(NamedTuple):
    named: list[tuple[str, Module]]
    entries: list[TensorEntry]
    keys: Keys
    device: torch.device


def _device(entries: Sequence[TensorEntry], asked: torch.device | str | None) -> torch.device:
    if asked is None:
        meshes = (each.tensor.device_mesh for each in entries if _compat.is_dtensor(each.tensor))  # type: ignore[attr-defined]
        asked = next((mesh.device_type for mesh in meshes), torch.get_default_device())
        asked = "cpu" if torch.device(asked).type == "meta" else asked
    device = torch.device(asked)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be cpu or cuda, not {device}")
    return device


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """We make a few lasting objects for each tensor, and Python would answer by searching its
    whole heap for garbage, again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _prepared(model: Module, request: _Request) -> Iterator[_Prepared]:
    """Gives each tensor its recipe. A plan, or an error, leaves the modules as they were."""
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if _function_mode.active() is not None:
        raise RuntimeError(
            "materialize and plan cannot run inside deferred or an initializer: call them before "
            "or after"
        )
    rules, init_fn, prefix, aliases, only_missing, root, algorithm, asked, is_dry = request
    named = _slots.modules(model, _names.root_path(model, prefix))
    names = _names.Names(named, aliases or {}, follow_paths=bool(prefix))
    is_recorded = any(_slots.RECORD in vars(module) for _, module in named)

    def key_of(label: Label) -> Key:
        key = root.fold_in(names.of_label(label))
        return key.fold_in(label.repeat) if label.repeat else key

    keys = Keys(key_of, algorithm)
    with _compat.without_function_hooks():
        keeps = is_recorded if only_missing is None else only_missing
        entries = _inventory.entries_of(named, names, keeps)
        if rules is not None:
            must_cover = init_fn is None and not is_recorded
            _inventory.apply_rules(
                entries, rules, must_cover=must_cover, counts_kept=bool(only_missing)
            )
        for entry in entries:
            if entry.rule is not None:
                key = key_of(Label(None, entry.name, 0))
                entry.recipe = _initial_values.recipe_of_rule(
                    entry.shape, entry.local.dtype, key, entry.rule
                )
                entry.fault = None
    device = _device(entries, asked)

    with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as undo:
        notes = list(_checks.naming_warnings(named, prefix, bool(aliases), bool(init_fn or rules)))
        if _reinit.is_needed(entries, init_fn):
            snapshot = _slots.Snapshot(named)
            undo.callback(snapshot.restore)
            reinit = _reinit.Reinit(named, entries, names, keys, device, is_dry)
            cleanup.callback(reinit.close)
            entries = reinit.run(init_fn, snapshot)
            notes += reinit.notes
        with _compat.without_modes():
            caveat = _checks.caveat(named, is_recorded, init_fn is not None)
            _checks.refuse(entries, algorithm, caveat)
            notes += filter(None, [_guesses.warning(named, entries)])
            notes += _checks.warnings(entries, only_missing)
            for note in notes:
                _rules.warn(_checks.with_caveat(note, caveat))
            yield _Prepared(named, entries, keys, device)
        if not is_dry:
            undo.pop_all()


def _distribution(recipe: Recipe) -> Distribution | None:
    """That of the step which gives a tensor its values, but for parts that are overwritten."""
    if not recipe.steps or not all(isinstance(s, Draw | Fill | Copy) for s in recipe.steps):
        return None
    step = recipe.steps[0]
    if step.writes[0].layout.count != recipe.view.layout.count:
        return None
    if isinstance(step, Fill):
        with contextlib.suppress(TypeError, ValueError):
            return Constant(step.value)
    return step.dist if isinstance(step, Draw) else None


def _describe(entry: TensorEntry) -> TensorPlan:
    recipe, local = entry.recipe, entry.local
    return TensorPlan(
        entry.name,
        entry.shape,
        tuple(local.shape),
        _kernels.dtype_name(local.dtype),
        local.itemsize,
        entry.rule or (None if recipe is None else _distribution(recipe)),
        0 if recipe is None or recipe.is_local else _whole.peak_bytes(recipe),
    )


def plan(
    model: Module,
    rules: _rules.Rules | None = None,
    *,
    init_fn: InitFn | None = None,
    prefix: str = "",
    aliases: Mapping[str, str] | None = None,
    only_missing: bool | None = None,
) -> ModelPlan:
    """What `materialize` would write on this rank, with the same errors and warnings.

    The model is neither allocated nor changed.

    Args:
        model: The model, sharded or not.
        rules: Glob patterns and their distributions; the first match wins.
        init_fn: Called on each module, and recorded; what it writes is not computed.
        prefix: This module's path in the whole model.
        aliases: Other names for some tensors.
        only_missing: Whether tensors that have values are kept, as for `materialize`.

    Returns:
        The tensors that would be written. `print` shows them as a table.

    Raises:
        ValueError: As for `materialize`.
        TypeError: As for `materialize`.
        RuntimeError: As for `materialize`.
    """
    request = _Request(rules, init_fn, prefix, aliases, only_missing, shardinit.key(0), is_dry=True)
    with _collector_paused(), _prepared(model, request) as prepared:
        return ModelPlan(
            _describe(each)
            for each in prepared.entries
            if each.recipe is not None or (each.kind is not Kind.ATTRIBUTE and not each.is_kept)
        )


def materialize(
    model: Model,
    key: KeyLike,
    rules: _rules.Rules | None = None,
    *,
    device: torch.device | str | None = None,
    init_fn: InitFn | None = None,
    prefix: str = "",
    aliases: Mapping[str, str] | None = None,
    only_missing: bool | None = None,
    algorithm: Algorithm = "philox",
    progress: bool = False,
) -> Model:
    """Allocates this rank's shards of a meta-device model, initializes them, and returns the model.

    A tensor's values come from a rule, or else from `init_fn` over what `deferred` recorded. For a
    model that was not recorded, each module's `reset_parameters` and then a Hugging Face model's
    `_init_weights` stand in for the recording. A draw's key is `key.fold_in(name)`, so no value
    depends on the mesh.

    Args:
        model: The model, sharded or not.
        key: A key, or an integer seed.
        rules: Glob patterns and their distributions; the first match wins. Without a recording or
            `init_fn` they must match every parameter.
        device: Where to allocate. By default the mesh's device type, or PyTorch's default device.
        init_fn: Called on each module, as by `model.apply(init_fn)`. It sees global shapes.
        prefix: This module's path in the whole model, for a pipeline stage built alone.
        aliases: Other names for some tensors, such as the one that a weight is tied to in a stage
            that is not here.
        only_missing: True keeps every tensor that has values, and False initializes real
            parameters again. By default a recorded model keeps them, and any other does not.
        algorithm: "philox" or "threefry".
        progress: Whether to show a progress bar, which needs tqdm.

    Returns:
        The model, with the same tensor objects.

    Raises:
        ValueError: Nothing initializes a tensor, its recording no longer holds, or it cannot take
            its distribution. The message names it, and the model is as it was.
        TypeError: `model` is not a module, a rule is malformed, or a tensor to be written is
            sparse, quantized or of an unsupported dtype.
        RuntimeError: The call is inside `deferred` or an initializer.

    >>> from shardinit.torch import deferred
    >>> layer = deferred(torch.nn.Linear, 4, 2)
    >>> materialize(layer, 42).weight.abs().max() <= 0.5
    tensor(True)
    """
    request = _Request(
        rules, init_fn, prefix, aliases, only_missing, shardinit.key(key), algorithm, device
    )
    with _collector_paused(), _prepared(model, request) as prepared:
        wanted = [
            each
            for each in prepared.entries
            if each.recipe is not None or (not each.is_real and each.local.numel() == 0)
        ]
        # Where tensors overlap, a rule has the last word.
        wanted.sort(key=lambda each: each.rule is not None)
        made: dict[TensorEntry, torch.Tensor] = {}
        total = sum(each.local.nbytes for each in wanted) if progress else 0
        with progress_bar(total, progress) as advance, torch.inference_mode(False), torch.no_grad():
            allocator = _allocate.Allocator(wanted, prepared.device)
            for entry in wanted:
                if not entry.is_real:
                    made[entry] = allocator.allocate(entry)
                _write(entry, made.get(entry), prepared.keys)
                advance(entry.local.nbytes)
            _allocate.install(prepared.named, made)
    if made:
        _allocate.refresh_fsdp_references(prepared.named, prepared.entries)
    return model


def _write(entry: TensorEntry, fresh: torch.Tensor | None, keys: Keys) -> None:
    if entry.recipe is None:
        return
    local = entry.local.detach() if fresh is None else fresh
    if entry.shard is None or entry.was_recorded_as_shard:
        pieces = _distinct(local)
        keys = keys if entry.shard is None else keys._replace(shard=entry.shard)
    elif fresh is None:
        pieces = _shards.outputs(entry.tensor, entry.shard)
    else:
        pieces = _shards.pieces(fresh, entry.shard)
    try:
        with torch.inference_mode() if local.is_inference() else contextlib.nullcontext():
            _replay.write(entry.recipe, pieces, keys)
    except Exception as error:
        error.add_note(f"while computing {entry.name!r}, which a rule would spare")
        raise
    if _checks.has_overflowed(entry.recipe, local.dtype, [piece for piece, _ in pieces]):
        _rules.warn(
            f"PyTorch's cast of {entry.name!r} to {_kernels.dtype_name(local.dtype)} has given NaN "
            "or infinity: keep it in a wider dtype, or give it a rule, whose values saturate"
        )
    if fresh is None:
        torch.autograd.graph.increment_version(entry.tensor)


def _distinct(local: torch.Tensor) -> list[tuple[torch.Tensor, Layout]]:
    """An expanded tensor's elements are written once."""
    order = row_major(tuple(local.shape))
    if 0 in order.shape:
        return []
    if 0 not in local.stride():
        return [(local, order)]
    positions = _shards.layout_of(local).without_repeats()
    return [(_shards.at(local, positions), order._replace(shape=positions.shape))]

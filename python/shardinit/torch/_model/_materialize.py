"""From a model on the meta device to a real one."""

import contextlib
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch.nn import Module

import shardinit
from shardinit import Algorithm, Constant, Distribution, ModelPlan, TensorPlan, _rules
from shardinit._key import KeyLike
from shardinit._model_plan import progress_bar
from shardinit.torch._compat import _modes
from shardinit.torch._fill import _devices, _kernels
from shardinit.torch._model import _shared_memory, _writing
from shardinit.torch._model._allocate import Allocator, Installation
from shardinit.torch._model._entry import TensorEntry
from shardinit.torch._model._job import Job, Patterns, Request
from shardinit.torch._model._reinit import InitFn
from shardinit.torch._model._slots import Kind
from shardinit.torch._record import _session
from shardinit.torch._tape import _whole
from shardinit.torch._tape._recipe import Recipe
from shardinit.torch._tape._steps import Copy, Draw, Fill, OtherRanks

Model = TypeVar("Model", bound=Module)


def _distribution(recipe: Recipe) -> Distribution | None:
    """That of the step which gives a tensor its values, but for parts that are overwritten."""
    if not recipe.steps or not all(isinstance(s, Draw | Fill | Copy) for s in recipe.steps):
        return None
    step = recipe.steps[0]
    if isinstance(step, OtherRanks) or step.writes[0].layout.count != recipe.view.layout.count:
        return None
    if isinstance(step, Fill):
        with contextlib.suppress(TypeError, ValueError):
            return Constant(step.value)
    return step.dist if isinstance(step, Draw) else None


def _drawn_shape(entry: TensorEntry) -> tuple[int, ...] | None:
    """That of a recorded draw, which the model's code may have transposed or reshaped since."""
    if entry.rule is not None or entry.recipe is None or entry.was_recorded_as_shard:
        return None
    first = next(iter(entry.recipe.steps), None)
    return first.numbering.shape if isinstance(first, Draw) and first.numbering else None


def _describe(entry: TensorEntry) -> TensorPlan:
    recipe, local = entry.recipe, entry.local
    return TensorPlan(
        entry.name,
        entry.shape,
        tuple(local.shape),
        _kernels.dtype_name(local.dtype),
        local.itemsize,
        entry.rule or (None if recipe is None else _distribution(recipe)),
        0 if recipe is None else _whole.peak_bytes(recipe),
        device=str(entry.device),
        drawn_shape=_drawn_shape(entry),
    )


def plan(
    model: Module,
    rules: _rules.Rules | None = None,
    *,
    device: torch.device | str | int | None = None,
    init_fn: InitFn | None = None,
    prefix: str = "",
    aliases: Mapping[str, str] | None = None,
    only_missing: bool | None = None,
    reset_parameters: bool = False,
    unkeyed: Patterns = (),
) -> ModelPlan:
    """What `materialize` would write on this rank, with the errors that it finds before writing.

    It takes the arguments of `materialize` except `key`, `algorithm` and `progress`, and checks the
    request as for `philox`. The model is neither allocated nor changed: `init_fn` is called and
    recorded, but what it writes is not computed. Print the result to see it as a table.
    """
    options = rules, init_fn, prefix, aliases, only_missing, reset_parameters, unkeyed
    job = Job(model, Request(shardinit.key(0), *options, device=device, is_dry=True))

    def describe_all() -> ModelPlan:
        job.prepare()
        _shared_memory.refuse_parted(job.named, job.entries)
        with _modes.without_modes():
            return ModelPlan(
                _describe(entry)
                for entry in job.entries
                if entry.recipe is not None
                or (entry.kind is not Kind.ATTRIBUTE and not entry.is_kept)
            )

    return _session.then_always(describe_all, job.close)


def materialize(
    model: Model,
    key: KeyLike,
    rules: _rules.Rules | None = None,
    *,
    device: torch.device | str | int | None = None,
    init_fn: InitFn | None = None,
    prefix: str = "",
    aliases: Mapping[str, str] | None = None,
    only_missing: bool | None = None,
    reset_parameters: bool = False,
    unkeyed: Patterns = (),
    algorithm: Algorithm = "philox",
    progress: bool = False,
) -> Model:
    """Allocates this rank's shards of a meta-device model, initializes them, and returns the model.

    A tensor's values come from a rule, or else from `init_fn` over what `deferred` recorded. A
    draw's key is `key.fold_in(name)`, so no value depends on the mesh. Every weight follows the
    key, is a constant, or was there before the call: anything else is an error.

    Args:
        model: The model, sharded or not.
        key: A key, or an integer seed.
        rules: Glob patterns and their distributions; the first match wins.
        device: Where to allocate, whatever the model's code asks for. By default each tensor goes
            where that code would have put it; if it names no device, to the mesh's, or else to
            PyTorch's default device.
        init_fn: Called on each module, as by `model.apply(init_fn)`. It sees global shapes.
        prefix: This module's path in the whole model, for a pipeline stage built alone.
        aliases: Other names for some tensors, such as the one that a weight is tied to in a stage
            that is not here.
        only_missing: False also initializes the tensors that have values, from their recording if
            they have one. True keeps them. So does the default, but it refuses where that may not
            be meant, as when nothing is left to write.
        reset_parameters: Whether a tensor that was not recorded gets the values of its modules'
            `reset_parameters`, and then of `init_fn` or else a Hugging Face model's
            `_init_weights`. Whatever else its constructor did is left out.
        unkeyed: Glob patterns of the tensors that may have values which do not follow the key,
            such as NumPy's. You must see to it that those are the same on every rank.
        algorithm: "philox" or "threefry".
        progress: Whether to show a progress bar, which needs tqdm.

    Returns:
        The model, with the same tensor objects.

    Raises:
        ValueError: A tensor would not get the right values, or a rule or an alias is unused. The
            message names it and a cure, and the model is as it was.
        TypeError: `model` is not a module, a rule is malformed, or a tensor to be written is
            sparse, quantized or of an unsupported dtype.
        RuntimeError: The call is inside `deferred` or an initializer.

    Examples:
        >>> from shardinit.torch import deferred
        >>> layer = deferred(torch.nn.Linear, 4, 2)
        >>> materialize(layer, 42).weight.abs().max() <= 0.5
        tensor(True)
    """
    options = rules, init_fn, prefix, aliases, only_missing, reset_parameters, unkeyed
    job = Job(model, Request(shardinit.key(key), *options, algorithm, device))
    _session.then_always(lambda: _write_all(job, progress), job.close)
    return model


def _write_all(job: Job, progress: bool) -> None:
    job.prepare()
    _shared_memory.refuse_parted(job.named, job.entries)
    with torch.inference_mode(False), _modes.without_modes():
        wanted = [
            entry
            for entry in job.entries
            if entry.recipe is not None or (not entry.is_real and entry.local.numel() == 0)
        ]
        # Where tensors overlap, a rule has the last word.
        wanted.sort(key=lambda entry: entry.rule is not None)
        made: dict[TensorEntry, torch.Tensor] = {}
        total = sum(entry.local.nbytes for entry in wanted) if progress else 0
        with progress_bar(total, progress) as advance, _devices.spot_checks():
            allocator = Allocator(wanted)
            writer = _writing.Writer(wanted, job.keys)
            for entry in writer.entries:
                if not entry.is_real:
                    made[entry] = allocator.allocate(entry)
                writer.write(entry, made.get(entry), entry not in allocator.overlapping)
                advance(entry.local.nbytes)
            writer.finish()
        job.installation = Installation(made)

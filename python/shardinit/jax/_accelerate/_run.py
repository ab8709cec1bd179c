"""Calls a function under a recorder, and leaves arrays wherever it has put placeholders."""

import contextlib
import gc
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import TypeVar

import jax
from jax.extend.core import set_current_trace, take_current_trace

from shardinit.jax._accelerate._options import Options
from shardinit.jax._accelerate._passes._temporaries import unfolded_steps
from shardinit.jax._accelerate._report import Call, Report
from shardinit.jax._accelerate._trace import _references
from shardinit.jax._accelerate._trace._deferred import Deferred
from shardinit.jax._accelerate._trace._recorder import Recorder
from shardinit.jax._accelerate._trace._runner import Runner
from shardinit.jax._trees import Packed

Result = TypeVar("Result")
Keywords = Mapping[str, object]


def call(
    fn: Callable[..., Result], args: Sequence[object], kwargs: Keywords, options: Options
) -> tuple[Result, list[Call]]:
    """The function's result, and the draws that JAX has made for it."""
    runner = Runner(options, refuses=True)
    with _samplers_visible(options):
        return _record(fn, args, kwargs, runner), runner.left


def report(
    fn: Callable[..., object],
    args: Sequence[object],
    kwargs: Keywords,
    options: Options,
    arrays: type | UnionType = jax.Array,
) -> Report:
    """Traces the function, with tracers for those of its arguments that are `arrays`."""
    runner, inputs = Runner(options, refuses=False), Packed((args, kwargs), arrays)

    def on_copies(*tracers: jax.Array) -> None:
        copied_args, copied_kwargs = inputs.unpack(tracers)
        _record(fn, copied_args, copied_kwargs, runner)

    before = {id(each): each for each in _references.reachable(fn, args, kwargs)}
    with _samplers_visible(options):
        jax.make_jaxpr(on_copies)(*inputs.arrays)
    after = _references.reachable(fn, args, kwargs)
    if names := _holder_names(after, lambda x: _references.is_tracer(x) and id(x) not in before):
        raise TypeError(
            f"report computes nothing, and the function has stored a tracer in a {names} of the "
            "caller's, which is now unusable: report on a function that makes that object itself"
        )
    return Report(
        replaced=tuple(each for each in runner.calls if each.reason is None),
        kept=tuple(each for each in runner.calls if each.reason is not None),
        unfolded=tuple(step for each in runner.programs for step in unfolded_steps(each)),
    )


def _samplers_visible(options: Options) -> contextlib.AbstractContextManager[object]:
    """A sampler is recognized by its jit, so `philox` values need jit on even while debugging."""
    return jax.disable_jit(False) if options.algorithm == "philox" else contextlib.nullcontext()


def _record(
    fn: Callable[..., Result], args: Sequence[object], kwargs: Keywords, runner: Runner
) -> Result:
    inputs = filter(_references.is_array, _references.reachable(args, kwargs))
    with take_current_trace() as parent:
        recorder = Recorder(parent, inputs, runner)
    results = []
    try:
        with set_current_trace(recorder):
            results.append(fn(*(_with_key_deferred(each, recorder) for each in args), **kwargs))
        _settle(recorder, [results, fn, args, kwargs])
    except Exception:
        # The caller's objects may have changed before the error, and must still hold arrays.
        runner.refuses = False
        with contextlib.suppress(Exception):
            _settle_within(recorder, _references.reachable(fn, args, kwargs))
        raise
    finally:
        recorder.close()
    return results[0]


def _with_key_deferred(argument: object, recorder: Recorder) -> object:
    """A key argument looks to the function like every key that is derived from it."""
    if _references.is_array(argument) and jax.dtypes.issubdtype(
        argument.dtype, jax.dtypes.prng_key
    ):
        return recorder.placeholder_for(argument)
    return argument


def _put_arrays(recorder: Recorder, containers: Sequence[object]) -> None:
    _references.substitute(
        containers, Deferred, lambda each: each.array if recorder.owns(each) else each
    )


def _settle_within(recorder: Recorder, objects: Sequence[object]) -> None:
    recorder.compute(filter(recorder.owns, objects))
    _put_arrays(recorder, objects)


def _settle(recorder: Recorder, roots: Sequence[object]) -> None:
    """Computes every placeholder that is still held, and puts the array in its place."""
    objects = _references.reachable(*roots)
    held = sum(map(recorder.owns, objects))
    # The others are mostly garbage, such as the activations of a Flax `init`, and cost nothing.
    for generation in range(3):
        if len(recorder.placeholders()) > held:
            gc.collect(generation)
    recorder.compute(recorder.placeholders(), drop_rest=True)
    _put_arrays(recorder, objects)
    del objects
    if recorder.placeholders():
        _put_arrays(recorder, _references.holders(recorder.placeholders()))
        # What a function's cache holds cannot be swapped. There a placeholder acts as its array.
        if names := _holder_names(_references.reachable(*roots, into_caches=False), recorder.owns):
            raise TypeError(
                f"accelerate has left a tracer in a {names}, where it cannot put the array: keep "
                "arrays in attributes, lists, tuples or dict values"
            )


def _holder_names(objects: Sequence[object], is_stray: Callable[[object], bool]) -> str:
    """The types of the objects that hold a stray tracer, for a message. Empty if there are none."""
    holders = (each for each in objects if any(map(is_stray, _references.contents(each))))
    return ", ".join(dict.fromkeys(type(holder).__qualname__ for holder in holders))

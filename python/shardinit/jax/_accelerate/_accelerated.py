"""Runs an unedited init function on the kernels."""

import contextlib
import functools
import gc
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import jax
from jax.extend.core import set_current_trace, take_current_trace

from shardinit import Algorithm, Normal
from shardinit._warnings import JaxVersionWarning, NotAcceleratedWarning
from shardinit.jax._accelerate._options import Options
from shardinit.jax._accelerate._passes._fold import fold
from shardinit.jax._accelerate._passes._rewrite import Rewriter
from shardinit.jax._accelerate._report import Call, Report, with_cures
from shardinit.jax._accelerate._trace import _references
from shardinit.jax._accelerate._trace._deferred import Deferred
from shardinit.jax._accelerate._trace._recorder import Recorder
from shardinit.jax._primitive._fill_spec import FillSpec
from shardinit.jax._trees import Packed

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# A smaller draw costs JAX too little to be worth a warning.
_LARGE_BYTES = 2**20


class _Run:
    """One call of a function under a recorder."""

    def __init__(self, options: Options, *, refuses: bool) -> None:
        self.rewriter = Rewriter(options)
        self.left: list[Call] = []
        """The draws that JAX makes, without those whose results nothing uses."""
        self._refuses = refuses

    def __call__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        inputs = filter(_references.is_array, _references.reachable(args, kwargs))
        with take_current_trace() as parent:
            recorder = Recorder(parent, inputs, self.rewriter.rewrite, self._prepare)
        results = []
        try:
            with set_current_trace(recorder):
                results.append(fn(*(_with_key_deferred(each, recorder) for each in args), **kwargs))
            _settle(recorder, [results, fn, args, kwargs])
        except Exception:
            # The caller's objects may have changed before the error, and must still hold arrays.
            self._refuses = False
            with contextlib.suppress(Exception):
                _settle_within(recorder, _references.reachable(fn, args, kwargs))
            raise
        finally:
            recorder.thread = None
        return results[0]

    def _prepare(self, program: Any) -> Any:
        left = self.rewriter.draws_left_in(program)
        if left and self._refuses:
            raise ValueError(
                f"strict=True, but these draws would stay with JAX:\n{with_cures(left)}"
            )
        self.left += left
        return fold(program)


def _with_key_deferred(argument: Any, recorder: Recorder) -> Any:
    """A key argument looks to the function like every key that is derived from it."""
    is_key = _references.is_array(argument) and jax.dtypes.issubdtype(
        argument.dtype, jax.dtypes.prng_key
    )
    return recorder.placeholder_for(argument) if is_key else argument


def _own(recorder: Recorder, objects: list[Any]) -> list[Deferred]:
    return [each for each in objects if recorder.owns(each)]


def _put_arrays(recorder: Recorder, containers: list[Any]) -> None:
    _references.substitute(
        containers, Deferred, lambda each: each.array if recorder.owns(each) else each
    )


def _settle_within(recorder: Recorder, objects: list[Any]) -> None:
    recorder.compute(_own(recorder, objects))
    _put_arrays(recorder, objects)


def _settle(recorder: Recorder, roots: list[Any]) -> None:
    """Computes every placeholder that is still held, and puts the array in its place."""
    objects = _references.reachable(*roots)
    held = len(_own(recorder, objects))
    # The others are mostly garbage, such as the activations of a Flax `init`, and cost nothing.
    for generation in range(3):
        if len(recorder.placeholders()) > held:
            gc.collect(generation)
    recorder.compute(recorder.placeholders(), drop_rest=True)
    _put_arrays(recorder, objects)
    del objects
    if recorder.placeholders():
        _put_arrays(recorder, _references.holders(recorder.placeholders()))
        if names := _holder_names(roots, recorder.owns):
            raise TypeError(
                f"accelerate has left a tracer in a {names}, where it cannot put the array: keep "
                "arrays in attributes, lists, tuples or dict values"
            )


def _holder_names(roots: list[Any], is_stray: Callable[[Any], bool]) -> str:
    """The types of the objects that hold a stray tracer, for a message. Empty if there are none."""
    objects = _references.reachable(*roots)
    holders = (each for each in objects if any(map(is_stray, _references.contents(each))))
    return ", ".join(dict.fromkeys(type(holder).__qualname__ for holder in holders))


def _report(
    fn: Callable[..., Any], args: Any, kwargs: Any, options: Options, arrays: Any = jax.Array
) -> Report:
    run, inputs = _Run(options, refuses=False), Packed((args, kwargs), arrays)

    def on_copies(*tracers: Any) -> None:
        run(fn, *inputs.unpack(tracers))

    roots = [fn, args, kwargs]
    before = {id(each): each for each in _references.reachable(*roots)}
    jax.make_jaxpr(on_copies)(*inputs.arrays)
    if names := _holder_names(roots, lambda x: _references.is_tracer(x) and id(x) not in before):
        raise TypeError(
            f"report computes nothing, and the function has stored a tracer in a {names} of the "
            "caller's, which is now unusable: report on a function that makes that object itself"
        )
    calls = run.rewriter.calls
    return Report(
        replaced=tuple(call for call in calls if call.reason is None),
        kept=tuple(call for call in calls if call.reason is not None),
    )


@functools.cache
def _check_jax() -> None:
    """Warns if this JAX's samplers are no longer what the rewrite looks for."""

    def probe() -> Any:
        random = jax.random
        key = random.split(random.fold_in(random.key(0, impl="threefry2x32"), 1))[0]
        return (
            random.uniform(key, (2,), "float32"),
            random.normal(key, (2,), "float32"),
            random.truncated_normal(key, -2, 2, (2,), "float32"),
        )

    with jax.threefry_partitionable(True):
        report = _report(probe, (), {}, Options())
    expected = {"fold_in", "split", "uniform", "normal", "truncated_normal"}
    if missed := expected - {call.operation for call in report.replaced}:
        warnings.warn(
            f"shardinit does not recognize {', '.join(sorted(missed))} as JAX {jax.__version__} "
            "traces it, so accelerate leaves that with JAX: the values are JAX's, at JAX's cost",
            JaxVersionWarning,
            stacklevel=3,
        )


class Accelerated(Generic[Parameters, Result]):
    """What `accelerate` returns. Call it, or `jax.jit` it, as the function itself.

    Args:
        fn: The function.
        algorithm: As for `accelerate`, which checks it.
        strict: As for `accelerate`.
        any_key: As for `accelerate`.
    """

    def __init__(
        self,
        fn: Callable[Parameters, Result],
        algorithm: Algorithm,
        strict: bool = False,
        any_key: bool = False,
    ) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._options = Options(algorithm, strict, any_key)
        self._warned: set[Call] = set()

    def __call__(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        """Calls the function once, with its draws replaced.

        Args:
            *args: The function's arguments.
            **kwargs: Its keyword arguments.

        Returns:
            What the function returns.

        Raises:
            ValueError: With `strict`, a draw would stay with JAX.
            TypeError: The function keeps an array where it cannot be put in its place.
        """
        run = _Run(self._options, refuses=self._options.strict)
        result: Result = run(self._fn, args, kwargs)
        large = [call for call in run.left if call.nbytes >= _LARGE_BYTES]
        if not self._warned.issuperset(large):
            self._warned.update(large)
            warnings.warn(
                "accelerate leaves these draws with JAX, which may need several times their size "
                f"on every device:\n{with_cures(large)}",
                NotAcceleratedWarning,
                stacklevel=2,
            )
        return result

    def __get__(self, instance: Any, owner: Any = None) -> "Accelerated[..., Result]":
        """Binds as the function itself would, so that it decorates methods."""
        bind = getattr(type(self._fn), "__get__", None)
        if bind is None or isinstance(self._fn, types.MethodType):
            return self
        if (fn := bind(self._fn, instance, owner)) is self._fn:
            return self
        bound: Accelerated[..., Result] = Accelerated(fn, *self._options)
        bound._warned = self._warned
        return bound

    def report(self, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Report:
        """Lists what a call with these arguments would and would not replace. Nothing runs.

        The function is traced, as by `jax.eval_shape`, on copies of the pytrees and NNX objects
        among its arguments.

        Args:
            *args: The function's arguments. A `jax.ShapeDtypeStruct` may stand for any array.
            **kwargs: Its keyword arguments, likewise.

        Returns:
            The report, which `print` shows.

        Raises:
            TypeError: The function has stored a tracer in an object of the caller's.
        """
        try:
            return _report(self._fn, args, kwargs, self._options, jax.Array | jax.ShapeDtypeStruct)
        except AttributeError:
            # The function may take a ShapeDtypeStruct as such, and read its sharding.
            return _report(self._fn, args, kwargs, self._options)


def accelerate(
    fn: Callable[Parameters, Result],
    *,
    algorithm: Algorithm = "threefry",
    strict: bool = False,
    any_key: bool = False,
) -> Accelerated[Parameters, Result]:
    """`fn`, with its uniform, normal and truncated-normal draws and its key derivation replaced.

    `fn` is called once, on the arguments themselves, and its JAX operations run together.

    Args:
        fn: An init function, a method, or a model's class.
        algorithm: "threefry" keeps JAX's values; "philox" gives faster and more accurate ones.
        strict: Whether a draw that would stay with JAX is an error; otherwise a large one warns.
            With "philox" it implies `any_key`.
        any_key: Whether to replace the draws whose JAX values the kernels cannot give, too: those
            from `rbg` and other keys, from non-partitionable Threefry, and in float64 or float8.
            It needs "philox".

    Returns:
        A function like `fn`, with a method `report`. With `strict` it may raise ValueError.

    Raises:
        ValueError: The algorithm is unknown, or `any_key` comes without "philox".

    >>> init = accelerate(lambda key: 0.02 * jax.random.normal(key, (4, 4)))
    >>> print(init.report(jax.random.key(0)))
    replaced: 1
      1 x normal float32[4, 4] (64 bytes, threefry)
    left with JAX: 0
    """
    FillSpec.of(
        Normal(), (), "float32", algorithm
    )  # A wrong name must not pass for "cannot replace".
    if any_key and algorithm != "philox":
        raise ValueError(
            f"any_key=True cannot keep JAX's values, as algorithm={algorithm!r} would: pass "
            'algorithm="philox" with it'
        )
    _check_jax()
    return Accelerated(fn, algorithm, strict, any_key)

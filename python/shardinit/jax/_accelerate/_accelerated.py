"""Runs an unedited init function on the kernels."""

import functools
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, ParamSpec, TypeVar

import jax

from shardinit import Algorithm, Normal
from shardinit._warnings import JaxVersionWarning, NotAcceleratedWarning, warn
from shardinit.jax._accelerate._options import Options
from shardinit.jax._accelerate._report import KEY_OPERATIONS, Call, Report, with_cures
from shardinit.jax._primitive._fill_spec import FillSpec

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# A smaller draw costs JAX too little to be worth a warning.
_LARGE_BYTES = 2**20


def _moved_hook(algorithm: Algorithm) -> str | None:
    """Why this JAX cannot run an accelerated function here and now, if it cannot.

    The modules with private hooks are imported here first, so that nothing else depends on them.
    """
    fault, unrecognized = _probe_tracing()
    if fault:
        return fault
    if algorithm == "philox" and (samplers := unrecognized - KEY_OPERATIONS):
        return _not_recognized(samplers)
    from shardinit.jax._accelerate import _probe

    return _fault_of_eager_calls() if _probe.is_eager() else None


@functools.cache
def _probe_tracing() -> tuple[str | None, frozenset[str]]:
    """Why no function can be recorded, if so, and else the operations that are not recognized."""
    try:
        from shardinit.jax._accelerate import _probe

        return None, frozenset(_outside_any_trace(_probe.check_tracing))
    except Exception as error:
        return _described(error), frozenset()


def _not_recognized(operations: frozenset[str]) -> str:
    names = ", ".join(sorted(operations))
    return f"shardinit does not recognize {names} as JAX {jax.__version__} traces it"


@functools.cache
def _fault_of_eager_calls() -> str | None:
    from shardinit.jax._accelerate import _probe

    jax.local_devices()  # If JAX cannot start, that is the user's error to see.
    try:
        _outside_any_trace(_probe.check_eager_calls)
    except Exception as error:
        return _described(error)
    return None


def _outside_any_trace(check: Callable[[], Result]) -> Result:
    """A new thread has none of the caller's transformations, meshes and settings."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(check).result()


def _described(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return (
        f"accelerate does not work with JAX {jax.__version__}, which has changed a private "
        f"interface ({type(error).__name__}: {first_line})"
    )


_CURE = "Use a newer shardinit, an older JAX, or shardinit.jax's samplers"


class Accelerated(Generic[Parameters, Result]):
    """What `accelerate` returns. Call it, or `jax.jit` it, as the function itself."""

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

        Raises:
            ValueError: With `strict`, a draw would stay with JAX. With `strict` or "philox", this
                JAX cannot be followed. With "philox", the environment would decide a draw's values.
            TypeError: The function keeps an array where it cannot be put in its place.
        """
        if fault := _moved_hook(self._options.algorithm):
            return self._call_plainly(fault, *args, **kwargs)
        from shardinit.jax._accelerate import _hooks, _run

        if unrecognized := _probe_tracing()[1]:
            warn(
                JaxVersionWarning,
                f"{_not_recognized(unrecognized)}, so accelerate replaces at most its random bits: "
                "the values are the same, at a higher cost",
            )
        result, left = _run.call(self._fn, args, kwargs, self._options)
        # Without jit `threefry` replaces nothing, which is worth a warning at any size.
        is_idle = self._options.algorithm == "threefry" and _hooks.is_jit_disabled()
        large = [draw for draw in left if draw.nbytes >= _LARGE_BYTES or is_idle]
        if not self._warned.issuperset(large):
            self._warned.update(large)
            warn(
                NotAcceleratedWarning,
                "accelerate leaves these draws with JAX, which may need several times their size "
                f"on every device:\n{with_cures(large)}",
            )
        return result

    def _call_plainly(
        self, fault: str, /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        if self._options.strict:
            raise ValueError(f"strict=True, but {fault}. {_CURE}.")
        if self._options.algorithm == "philox":
            raise ValueError(f"there are no philox values, because {fault}. {_CURE}.")
        warn(
            JaxVersionWarning,
            f"{fault}. The function runs as it is: its values are JAX's, at JAX's cost in time "
            f"and memory. {_CURE}.",
        )
        return self._fn(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "Accelerated[..., Result]":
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
            ValueError: This JAX has changed a private interface that `accelerate` needs.
        """
        if fault := _probe_tracing()[0]:
            raise ValueError(f"there is nothing to report: {fault}. {_CURE}.")
        from shardinit.jax._accelerate import _run

        try:
            arrays = jax.Array | jax.ShapeDtypeStruct
            return _run.report(self._fn, args, kwargs, self._options, arrays)
        except AttributeError:
            # The function may take a ShapeDtypeStruct as such, and read its sharding.
            return _run.report(self._fn, args, kwargs, self._options)


def accelerate(
    fn: Callable[Parameters, Result],
    *,
    algorithm: Algorithm = "threefry",
    strict: bool = False,
    any_key: bool = False,
) -> Accelerated[Parameters, Result]:
    """`fn`, with its draws and its key derivation replaced.

    Uniform, normal and truncated-normal draws are replaced whole. Of the others the kernels make
    the random bits, on the CPU, and the values are JAX's under either algorithm. `gamma`, and the
    draws that use it, stay with JAX.

    `fn` is called once, on the arguments themselves, and its JAX operations run together.

    Args:
        fn: An init function, a method, or a model's class.
        algorithm: "threefry" keeps JAX's values; "philox" gives faster and more accurate ones,
            and raises where a setting or a release of JAX would turn them into JAX's.
        strict: Whether a draw that would stay with JAX is an error; otherwise a large one warns.
            With "philox" it implies `any_key`.
        any_key: Whether to replace whole, too, the draws whose JAX values the kernels cannot give:
            those from `rbg` and other keys, from non-partitionable Threefry, and in float64 or
            float8. It needs "philox".

    Returns:
        A function like `fn`, with a method `report`. With `strict` or "philox" it may raise
        ValueError.

    Raises:
        ValueError: The algorithm is unknown, or `any_key` comes without "philox".

    Examples:
        >>> init = accelerate(lambda key: 0.02 * jax.random.normal(key, (4, 4)))
        >>> print(init.report(jax.random.key(0)))
        replaced: 1
          1 x normal float32[4, 4] (64 bytes, threefry)
        left with JAX: 0
    """
    # A wrong name must not pass for a draw that cannot be replaced.
    FillSpec.of(Normal(), (), "float32", algorithm)
    if any_key and algorithm != "philox":
        raise ValueError(
            f"any_key=True cannot keep JAX's values, as algorithm={algorithm!r} would: pass "
            'algorithm="philox" with it'
        )
    return Accelerated(fn, algorithm, strict, any_key)

from collections.abc import Callable, Hashable, Sequence
from typing import Any, SupportsIndex

_Words = tuple[int, int]
_Fields = tuple[Any, ...]
_Sizes = Sequence[SupportsIndex] | SupportsIndex
_Resolved = tuple[int, float, float, float, float]

version: str
jaxlib_version: str
cuda_build_advice: str
cuda_fallback_reason: str  # why SHARDINIT_CUDA=AUTO left the kernels out, or empty

float_dtypes: dict[str, tuple[str, ...]]  # the algorithms that draw each
saturating_dtypes: tuple[str, ...]  # where a draw beyond the largest value gives that value
families: dict[str, int]
distribution_numbers: dict[str, int]
scaling_modes: dict[str, int]
scaling_bases: dict[str, int]

def fold_in_number(words: _Words, n: SupportsIndex, /) -> list[int]: ...
def fold_in_name(words: _Words, name: bytes, /) -> list[int]: ...
def validate(fields: _Fields, /) -> None: ...
def checked_shape(shape: _Sizes, /) -> list[int]: ...
def fill(
    array: object,
    words: _Words,
    fields: _Fields,
    global_shape: _Sizes | None,
    offset: _Sizes | None,
    step: _Sizes | None,
    algorithm: str,
    threads: int | None,
    stream: int,
    finish: str | None = None,  # `Finish.text`
) -> None: ...
def fill_batch(
    batch: Sequence[tuple[Any, ...]],  # the arguments of `fill`, without these two
    algorithm: str,
    threads: int | None,
    /,
) -> None: ...
def words_to_integers(words: object, count: int, low: int) -> None: ...  # in place, as int32
def finish_fits(finish: str, /) -> bool: ...
def finish_is_safe(resolved: _Resolved, finish: str, algorithm: str, /) -> bool: ...
def resolve(fields: _Fields, shape: _Sizes, dtype: str, algorithm: str, /) -> _Resolved: ...
def check_resolved(resolved: _Resolved, dtype: str, algorithm: str, /) -> None: ...
def kernel_of(
    resolved: _Resolved, finish: str | None, dtype: str, algorithm: str, /
) -> Hashable: ...
def bounds(resolved: _Resolved, dtype: str, /) -> tuple[float, float]: ...
def quantize(
    matrix: object,
    element: str,
    scale: str | None,
    block: tuple[int, int],
    tensor_scale: float,
    transposes: bool,
    empty: Callable[[int], object],  # gives a NumPy array of so many bytes
    /,
) -> tuple[Any, Any] | None: ...  # arrays of the codes' and the scales' bytes; None if not finite
def greatest_magnitude(matrix: object, /) -> float: ...
def instruction_set() -> str: ...
def default_threads() -> int: ...
def cuda_is_built() -> bool: ...
def cuda_device_count() -> int: ...
def why_no_cuda_devices() -> str: ...
def problem_of_gpu(device: int, /) -> str: ...
def cpu_handlers() -> dict[str, dict[str, object]]: ...
def cuda_handlers() -> dict[str, dict[str, object]]: ...

"""What a summary knows of one tensor."""

from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class TensorSummary:
    """One tensor of a `Summary`. A complex element counts as two real ones.

    Attributes:
        name: Its name in the model.
        shape: The shape of the whole tensor.
        dtype: NumPy's name for its dtype.
        digest: 16 hexadecimal digits, which cover the dtype, the shape and every bit.
        count: The number of elements.
        mean: Of the finite values, or NaN if there are none, as are the next three.
        std: The root of the mean squared distance from `mean`.
        min: The least.
        max: The greatest.
        zeros: How many elements are zero.
        nonfinite: How many are NaN or infinite.
        histogram: The counts of 128 equal bins.
        histogram_exponent: Those span plus and minus 2 to this power.
        disagreements: For each shard whose replicas differ, which holders have which version.
        planned_std: The plan's `std`, if a plan with one was given.
        is_buffer: Whether it is a PyTorch buffer.
        is_saved: False for a buffer that a state dict leaves out. The model's digest does too.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    digest: str
    count: int
    mean: float
    std: float
    min: float
    max: float
    zeros: int
    nonfinite: int
    histogram: tuple[int, ...] = field(repr=False)
    histogram_exponent: int = field(repr=False)
    disagreements: tuple[str, ...] = ()
    planned_std: float | None = None
    is_buffer: bool = False
    is_saved: bool = True

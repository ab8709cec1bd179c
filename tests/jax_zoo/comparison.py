"""Says whether two sets of weights are equal, or differ no more than the manual says."""

import enum
from typing import NamedTuple

import jax
import numpy as np
import scipy.stats

# What docs/migration.md gives for float32 normal and uniform draws against jitted JAX.
ROUNDING_IN_SIGMAS = 4e-7
# How often the test of two distributions may fail a right weight.
FALSE_ALARMS = 1e-6


class Outcome(enum.IntEnum):
    """From the best to the worst."""

    EQUAL = enum.auto()
    ROUNDED = enum.auto()
    REDRAWN = enum.auto()
    LARGER = enum.auto()
    NOT_BUILT_BY_PLAIN_JAX = enum.auto()
    CRASHED = enum.auto()
    WRONG = enum.auto()

    def __str__(self):
        return self.name.lower().replace("_", " ").replace("jax", "JAX")


class Difference(NamedTuple):
    outcome: Outcome
    reason: str = ""
    sigmas: float = 0


def compare_values(expected, actual):
    """For two NumPy arrays that are not equal: whether they differ by rounding alone."""
    if expected.dtype != np.float32:
        count = np.sum(actual != expected)
        return Difference(Outcome.WRONG, f"differs in {count} of {expected.size} values")
    gaps, sigma = np.abs(actual - expected), expected.std(dtype=np.float64)
    # Far out in a tail, one step of float32 is more than the documented figure.
    allowed = np.maximum(ROUNDING_IN_SIGMAS * sigma, np.abs(np.spacing(expected)))
    return Difference(
        Outcome.ROUNDED if np.all(gaps <= allowed) else Outcome.WRONG,
        f"differs by up to {gaps.max():.1e}, where sigma is {sigma:.1e}",
        float(gaps.max() / sigma) if sigma else 0,
    )


def compare_distributions(expected, actual):
    """For two NumPy arrays that are not equal: whether they are two draws of one distribution."""
    if not jax.dtypes.issubdtype(expected.dtype, np.floating) or np.ptp(expected) == 0:
        return compare_values(expected, actual)
    expected, actual = expected.astype(np.float64).ravel(), actual.astype(np.float64).ravel()
    if not scipy.stats.ks_2samp(expected, actual, method="asymp").pvalue > FALSE_ALARMS:
        return Difference(Outcome.WRONG, "has another distribution")
    # A layer or a shard that is a copy of another leaves the distribution as it was.
    if np.unique(actual).size < 0.9 * np.unique(expected).size:
        return Difference(Outcome.WRONG, "repeats its values")
    return Difference(Outcome.REDRAWN, "has new values")


def compare_arrays(expected, actual, compare):
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return Difference(Outcome.WRONG, f"is {jax.typeof(actual)}, not {jax.typeof(expected)}")
    if not actual.sharding.is_equivalent_to(expected.sharding, expected.ndim):
        return Difference(Outcome.WRONG, f"is on {actual.sharding}, not {expected.sharding}")
    if jax.dtypes.issubdtype(expected.dtype, jax.dtypes.prng_key):
        expected, actual = jax.random.key_data(expected), jax.random.key_data(actual)
    expected, actual = np.asarray(expected), np.asarray(actual)
    if actual.tobytes() == expected.tobytes():
        return Difference(Outcome.EQUAL)
    return compare(expected, actual)


def compare_weights(expected, actual, compare=compare_values):
    """The difference of the worst weight in two pytrees."""
    expected, actual = (
        {jax.tree_util.keystr(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (expected, actual)
    )
    if unmatched := expected.keys() ^ actual.keys():
        return Difference(Outcome.WRONG, f"only one of the two has `{min(unmatched)}`")
    differences = {name: compare_arrays(expected[name], actual[name], compare) for name in expected}
    name, worst = max(differences.items(), key=lambda item: (item[1].outcome, item[1].sigmas))
    return worst._replace(reason=f"`{name}` {worst.reason}") if worst.reason else worst

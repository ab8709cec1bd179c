"""MaxText once more, with the `unsafe_rbg` keys that its trainer sets, and so with `any_key`."""

import contextlib
import dataclasses

import jax
from jax_zoo.comparison import compare_distributions
from jax_zoo.libraries import maxtext

TITLE = "`any_key` on MaxText"
DISTRIBUTION = maxtext.DISTRIBUTION

architectures = maxtext.architectures


def model(name, size):
    with_threefry_keys = maxtext.model(name, size)

    @contextlib.contextmanager
    def context():
        with jax.default_prng_impl("unsafe_rbg"), with_threefry_keys.context():
            yield

    return dataclasses.replace(
        with_threefry_keys,
        context=context,
        options={"algorithm": "philox", "any_key": True},
        compare=compare_distributions,
    )

"""Makes a leaf that no one fill can: it has an initializer, or integer constants among draws."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shardinit import Algorithm
from shardinit.jax import _blocks, _keys
from shardinit.jax._accelerate._accelerated import accelerate
from shardinit.jax._blocks import Block
from shardinit.jax._initializer_rules import InitializerRule
from shardinit.jax._primitive._fill import fill_p


class Computation(NamedTuple):
    """Leaves that have equal ones share a program."""

    blocks: tuple[Block, ...]
    drawn_shape: tuple[int, ...]
    dtype: np.dtype[Any]
    transposition: tuple[int, ...]
    algorithm: Algorithm

    def program(self, placement: Any) -> Any:
        """From the words of each block's keys to a list with the leaf.

        `accelerate` folds the stacking and the transpose into the draws, so those need no buffer.
        The program is traced here, so that `accelerate` raises before any leaf is made.
        """

        def make(words: list[Any]) -> list[jax.Array]:
            keys = list(map(_keys.wrap, words))
            with jax.threefry_partitionable(True):  # A weight must not depend on this setting.
                return [accelerate(self._leaf, algorithm=self.algorithm)(keys)]

        jitted = jax.jit(make, out_shardings=[placement])
        counts = (map(len, block.layers) for block in self.blocks)
        jitted.trace([jax.ShapeDtypeStruct((*layers, 2), np.uint32) for layers in counts])
        return jitted

    def _leaf(self, keys: list[jax.Array]) -> jax.Array:
        keys_of = dict(zip(self.blocks, keys, strict=True))
        stack = _blocks.joined(
            self.blocks, lambda block: self._layers(block, keys_of[block]), jnp.concatenate
        )
        return jax.lax.transpose(stack, self.transposition)

    def _layers(self, block: Block, keys: jax.Array) -> jax.Array:
        source, shape, dtype = block.source, self.drawn_shape, self.dtype
        if isinstance(source, InitializerRule):

            def initialize(key: jax.Array) -> jax.Array:
                return jnp.asarray(source.function(key, shape, dtype), dtype)

            for _ in block.layers:
                initialize = jax.vmap(initialize)
            return initialize(keys)
        if (constant := _blocks.integer_value(source, dtype)) is not None:
            return jnp.full((*keys.shape, *shape), np.array(constant, dtype))
        filling = _blocks.filling_of(block, shape, dtype, self.algorithm)
        layers: jax.Array = fill_p.bind(*([keys] if filling.keyed else []), fillings=(filling,))[0]
        return layers

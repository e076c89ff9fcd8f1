"""Flax NNX layers. Needs the `flax` extra."""

from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes

import jaxlp
from jaxlp._core.arguments import are_floats

__all__ = ["Embed"]


class Embed(nnx.Embed):
    """A `flax.nnx.Embed` that looks up its rows with `jaxlp.embedding`.

    It has the constructor, parameters and `attend` of Flax's layer, so checkpoints load unchanged.
    It casts only the rows that it reads, and sums their gradient in f32. A negative id gives NaN,
    where Flax counts from the end. Integer and fp8 tables are left to Flax's own code.

    Example:
      >>> from flax import nnx
      >>> embed = jaxlp.nnx.Embed(100, 8, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
      >>> rows = embed(jnp.array([3, 1, 4]))
      >>> print(rows.shape, rows.dtype)
      (3, 8) bfloat16
    """

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = self.embedding[...]
        dtype = self.dtype
        if self.promote_dtype is not dtypes.promote_dtype:  # Flax's own would cast the whole table.
            (table,) = self.promote_dtype((table,), dtype=dtype, inexact=False)
            dtype = None
        if not are_floats(table.dtype, dtype):
            return super().__call__(inputs, out_sharding)
        return jaxlp.embedding(table, inputs, dtype=dtype, out_sharding=out_sharding)

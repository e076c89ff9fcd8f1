"""Flax Linen layers. Needs the `flax` extra."""

from typing import Any

import jax
from flax import linen

import jaxlp
from jaxlp._core.arguments import are_floats

__all__ = ["Embed"]


class Embed(linen.Embed):
    """A `flax.linen.Embed` that looks up its rows with `jaxlp.embedding`.

    It has the fields, parameters and `attend` of Flax's layer, so checkpoints load unchanged. It
    casts only the rows that it reads, and sums their gradient in f32. A negative id gives NaN,
    where Flax counts from the end. Integer and fp8 tables are left to Flax's own code.

    Example:
      >>> embed, ids = jaxlp.linen.Embed(100, 8, dtype=jnp.bfloat16), jnp.array([3, 1, 4])
      >>> rows = embed.apply(embed.init(jax.random.key(0), ids), ids)
      >>> print(rows.shape, rows.dtype)
      (3, 8) bfloat16
    """

    def __call__(self, inputs: jax.Array) -> jax.Array:
        table: Any = self.embedding
        dtype = self.dtype
        if self.promote_dtype is not linen.dtypes.promote_dtype:  # That would cast the whole table.
            (table,) = self.promote_dtype(table, dtype=dtype, inexact=False)
            dtype = None
        if not are_floats(table.dtype, dtype):
            return super().__call__(inputs)
        return jaxlp.embedding(table, inputs, dtype=dtype)

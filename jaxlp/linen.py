"""Flax Linen layers. Needs the `flax` extra."""

import jax
from flax import linen

import jaxlp

__all__ = ["Embed"]


class Embed(linen.Embed):
    """`flax.linen.Embed` on `jaxlp.embedding`, with the same fields, parameters and `attend`."""

    def __call__(self, inputs: jax.Array) -> jax.Array:
        if self.promote_dtype is linen.dtypes.promote_dtype:  # That would cast the whole table.
            return jaxlp.embedding(self.embedding, inputs, dtype=self.dtype)
        (table,) = self.promote_dtype(self.embedding, dtype=self.dtype, inexact=False)
        return jaxlp.embedding(table, inputs)  # type: ignore[arg-type]

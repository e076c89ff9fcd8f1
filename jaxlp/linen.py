"""Flax Linen layers. Needs the `flax` extra."""

from typing import Any

import jax
from flax import linen

import jaxlp
from jaxlp._core.arguments import are_floats

__all__ = ["Embed"]


class Embed(linen.Embed):
    """`flax.linen.Embed` on `jaxlp.embedding`, with the same fields, parameters and `attend`."""

    def __call__(self, inputs: jax.Array) -> jax.Array:
        table: Any = self.embedding
        dtype = self.dtype
        if self.promote_dtype is not linen.dtypes.promote_dtype:  # That would cast the whole table.
            (table,) = self.promote_dtype(table, dtype=dtype, inexact=False)
            dtype = None
        if not are_floats(table.dtype, dtype):
            return super().__call__(inputs)
        return jaxlp.embedding(table, inputs, dtype=dtype)

"""Flax NNX layers. Needs the `flax` extra."""

from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes

import jaxlp
from jaxlp._core.arguments import are_floats

__all__ = ["Embed"]


class Embed(nnx.Embed):
    """`flax.nnx.Embed` on `jaxlp.embedding`, with the same constructor, parameters and `attend`."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = self.embedding[...]
        dtype = self.dtype
        if self.promote_dtype is not dtypes.promote_dtype:  # Flax's own would cast the whole table.
            (table,) = self.promote_dtype((table,), dtype=dtype, inexact=False)
            dtype = None
        if not are_floats(table.dtype, dtype):
            return super().__call__(inputs, out_sharding)
        rows = jaxlp.embedding(table, inputs, dtype=dtype)
        if out_sharding is None:
            return rows
        return jax.sharding.auto_axes(lambda rows: rows, out_sharding=out_sharding)(rows)

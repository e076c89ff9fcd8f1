"""Flax NNX layers. Needs the `flax` extra."""

from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes

import jaxlp

__all__ = ["Embed"]


class Embed(nnx.Embed):
    """`flax.nnx.Embed` on `jaxlp.embedding`, with the same constructor, parameters and `attend`."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = self.embedding[...]
        if self.promote_dtype is dtypes.promote_dtype:  # That would cast the whole table.
            rows = jaxlp.embedding(table, inputs, dtype=self.dtype)
        else:
            rows = jaxlp.embedding(
                self.promote_dtype((table,), dtype=self.dtype, inexact=False)[0], inputs
            )
        return rows if out_sharding is None else jax.sharding.reshard(rows, out_sharding)

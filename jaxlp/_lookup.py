"""What the options of a lookup mean, for `embedding` and `embedding_bag` alike."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp import _arguments, _route
from jaxlp._dense.rows import PADDING, Side, Target, left_out
from jaxlp._types import MeshAxes, sum_dtype
from jaxlp._vocabulary import Share


@dataclasses.dataclass(frozen=True)
class Lookup:
    """Ids are `[..., 1]` throughout, as in _dense/rows.py."""

    dtype: Any
    padding_id: int | None
    max_norm: float | None
    scale_grad_by_freq: bool
    vocab_axes: MeshAxes
    kernels: bool

    @property
    def operations(self) -> Any:
        return _route.row_operations(self.kernels)

    def share(self, table: Array) -> Share:
        return Share(
            self.vocab_axes,
            table.shape[0],
            _arguments.vocabulary(self.vocab_axes, table.shape[0])[1],
        )

    def localize(
        self, table: Array, ids: Array, *, read_padding: bool = False
    ) -> tuple[Array, Side]:
        if not self.vocab_axes:
            return ids, Side(self.padding_id)
        return self.share(table).ids(ids, self.padding_id, read_padding=read_padding), Side(PADDING)

    def across_shards(self, array: Array) -> Array:
        return jax.lax.psum(array, self.vocab_axes) if self.vocab_axes else array

    def rows(self, table: Array, ids: Array, dtype: Any) -> Array:
        adjusted = self.max_norm is not None or self.scale_grad_by_freq
        wide = sum_dtype(table.dtype, dtype) if adjusted else dtype
        local, side = self.localize(table, ids, read_padding=True)
        rows = self.operations.gather(table, local, side=side, dtype=wide, linear=False)
        if self.vocab_axes and self.padding_id is not None:
            rows = jnp.where(ids == self.padding_id, jax.lax.stop_gradient(rows), rows)
        rows = self.across_shards(rows)
        if self.scale_grad_by_freq:
            rows = _scale_tangent(rows, self.inverse_counts(table, ids, wide))
        if self.max_norm is not None:
            rows = _limit_norm(rows, self.max_norm)
        return rows.astype(dtype)

    def inverse_counts(self, table: Array, ids: Array, dtype: Any) -> Array:
        """For each id, one over the number of times that it occurs."""
        side, absent = Side(self.padding_id), left_out(ids)
        counts = self.operations.sum_rows(
            jnp.ones((1, 1), dtype),
            absent,
            ids,
            absent.astype(dtype),
            sides=(Side(), side),
            target=Target(0, self.share(table).total, dtype),
            linear=True,
        )
        return 1 / jnp.maximum(
            self.operations.gather(counts, ids, side=side, dtype=dtype, linear=True), 1
        )


def check(
    table: Any,
    ids: Any,
    dtype: Any,
    padding_idx: Any,
    max_norm: Any = None,
    scale_grad_by_freq: Any = False,
    vocab_axis_name: Any = None,
) -> tuple[Array, Array, Lookup]:
    table = _arguments.table(table)
    dtype = _arguments.float_dtype("dtype", table.dtype if dtype is None else dtype)
    ids, padding_id = _arguments.indices("ids", ids, _arguments.integer("padding_idx", padding_idx))
    vocab_axes, rows = _arguments.vocabulary(vocab_axis_name, table.shape[0])
    _arguments.check_count("table", rows, "rows")
    return (
        table,
        ids,
        Lookup(
            dtype,
            padding_id,
            _arguments.positive("max_norm", max_norm),
            _arguments.flag("scale_grad_by_freq", scale_grad_by_freq),
            vocab_axes,
            _route.use_kernels(table.dtype, dtype),
        ),
    )


@jax.custom_jvp
def _scale_tangent(rows: Array, factors: Array) -> Array:
    return rows


_scale_tangent.defjvps(lambda tangent, _result, _rows, factors: tangent * factors, None)


def _limit_norm(rows: Array, max_norm: float) -> Array:
    # Measuring in units of the largest element keeps the squares from overflowing.
    largest = jax.lax.stop_gradient(abs(rows).max(-1, keepdims=True, initial=0))
    unit = rows / jnp.where(largest > 0, largest, 1)
    too_long = (
        largest * jnp.linalg.norm(jax.lax.stop_gradient(unit), axis=-1, keepdims=True) > max_norm
    )
    unit = jnp.where(too_long, unit, 1)
    return jnp.where(
        too_long, unit * (max_norm * jax.lax.rsqrt((unit * unit).sum(-1, keepdims=True))), rows
    )

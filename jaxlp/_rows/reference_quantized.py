"""What a quantized matrix means, and how one is made."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp import _rows
from jaxlp._core.arguments import compiled, specifies
from jaxlp._core.arithmetic import positions
from jaxlp._core.jax_internals.tracing import max_dim
from jaxlp._core.sharding.specs import plainly_typed, resharded, spec_of
from jaxlp._core.types import F32, Shape, is_float
from jaxlp._rows.quantize import check_quantize
from jaxlp._rows.quantized import Matrices, Quantized


def as_floats(matrix: Matrices) -> Array:
    """A table or a head. One that is quantized is an f32 constant."""
    if not isinstance(matrix, Quantized):
        return plainly_typed(matrix)
    spread = functools.partial(_for_each_element, shape=matrix.shape)
    wide = jax.tree.map(spread, jax.lax.stop_gradient(matrix))
    shifted = wide.values if wide.zero_points is None else wide.values - wide.zero_points
    return resharded(shifted * wide.scales, spec_of(matrix.values))


def _for_each_element(grid: Array, shape: Shape) -> Array:
    grid = resharded(grid).astype(F32)
    for axis, size in enumerate(shape):
        block = max_dim(size // max_dim(grid.shape[axis], 1), 1)
        grid = jnp.take(grid, positions((size,), 0) // block, axis, mode="clip")
    return grid


@specifies(_rows.quantize)
def quantize(**keywords: Any) -> Quantized:
    return _quantize(*check_quantize(**keywords))


@compiled("dtype", "block", "axis")
def _quantize(matrix: Array, dtype: np.dtype, block: int | None, axis: int) -> Quantized:
    largest = {"int8": 127.0, "int4": 7.0, "float8_e4m3fn": 448.0}[dtype.name]
    rows = jnp.moveaxis(resharded(jax.lax.stop_gradient(matrix)), axis, 1).astype(F32)
    count, depth = rows.shape
    blocks = rows[:, None] if block is None else rows.reshape(count, depth // block, block)

    scales = abs(blocks).max(-1, keepdims=True, initial=0)
    scales /= jax.lax.optimization_barrier(jnp.float32(largest))  # Not by its reciprocal.
    scales = jnp.maximum(scales, np.finfo(F32).tiny)
    scales = jnp.minimum(scales, float(np.finfo(F32).max) / largest * (1 - 2**-22))
    scales = jnp.where(jnp.isfinite(blocks).all(-1, keepdims=True), scales, jnp.nan)
    ratios = jnp.clip(jnp.nan_to_num(blocks / scales), -largest, largest).reshape(rows.shape)
    values = jnp.moveaxis(ratios if is_float(dtype) else jnp.rint(ratios), 1, axis).astype(dtype)
    return Quantized(resharded(values, spec_of(matrix)), jnp.moveaxis(scales[..., 0], 1, axis))

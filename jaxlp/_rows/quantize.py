"""Rounds a table or a head to 8 or 4 bits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core import arguments
from jaxlp._core.arguments import Data, compiled
from jaxlp._core.sharding.specs import plainly_typed, resharded, spec_of
from jaxlp._core.types import F32, is_float
from jaxlp._rows.quantized import CODES, Quantized


def quantize(
    matrix: Data, dtype: DTypeLike, *, block: int | None = None, layout: str = "vd"
) -> Quantized:
    """Rounds a table or a head to 8 or 4 bits, symmetrically and to nearest.

    Each of the `V` rows, or each block of one, gets an f32 scale that takes its largest magnitude
    to the largest value of `dtype`::

        scale = max(abs(block)) / largest       # 127, 7 or 448
        values = round(block / scale)

    Args:
      matrix: `[V, D]` or `[D, V]` floats.
      dtype: `int8`, `int4` or `float8_e4m3fn`.
      block: How many of a row's `D` elements share a scale. It divides `D`, and is `D` by default.
      layout: `"vd"` or `"dv"`, as in `Logits`. The result has the same layout.

    Returns:
      A `Quantized` without zero points. It is a constant.

    Edge cases:
      - A block of zeros stays zeros. One that holds a NaN or an infinity becomes all NaN.

    Example:
      >>> table = jaxlp.quantize(jnp.array([[-7.0, 0.9], [0.0, 14.0]]), jnp.int4)
      >>> table.values.tolist(), table.dense().tolist()
      ([[-7, 1], [0, 7]], [[-7.0, 1.0], [0.0, 14.0]])
    """
    return _quantize(*check_quantize(matrix, dtype, block, layout))


def check_quantize(
    matrix: Data, dtype: DTypeLike, block: int | None, layout: str
) -> tuple[Array, np.dtype, int | None, int]:
    """The last is the axis of the depth."""
    matrix = plainly_typed(arguments.matrix("matrix", matrix))
    axis = arguments.choice("layout", layout, "vd", "dv").index("d")
    if not arguments.is_dtype_among(dtype, CODES):
        raise TypeError(f"dtype must be int8, int4 or float8_e4m3fn; got {dtype}")
    block = arguments.optional_integer("block", block)
    if block is not None and (block < 1 or matrix.shape[axis] % block != 0):
        raise ValueError(
            f"block must divide the {matrix.shape[axis]} elements of a row; got {block}"
        )
    return matrix, np.dtype(dtype), block, axis


@compiled("dtype", "block", "axis")
def _quantize(matrix: Array, dtype: np.dtype, block: int | None, axis: int) -> Quantized:
    largest = float((jnp.finfo if is_float(dtype) else jnp.iinfo)(dtype).max)
    blocks = _in_blocks(jax.lax.stop_gradient(matrix), block, axis)
    magnitudes = _magnitudes(blocks, axis + 1)
    # XLA would multiply by a constant's reciprocal, which is not exact where the quotient is.
    scales = magnitudes / jax.lax.optimization_barrier(jnp.float32(largest))
    # It would flush a smaller scale to 0, and a larger one could take a value back to infinity.
    limits = np.finfo(F32)
    scales = jnp.clip(scales, limits.tiny, float(limits.max) / largest * (1 - 2**-22))
    is_finite = jnp.isfinite(magnitudes)

    exact = jnp.where(is_finite, jnp.clip(blocks.astype(F32) / scales, -largest, largest), 0)
    values = (exact if is_float(dtype) else jnp.round(exact)).reshape(matrix.shape).astype(dtype)
    scales = jnp.where(is_finite, scales, jnp.nan).squeeze(axis + 1)
    return Quantized(resharded(values, spec_of(matrix)), scales)


def _magnitudes(blocks: Array, axis: int) -> Array:
    """In f32. It compares bits, since on a CPU XLA would first copy 16-bit floats to f32."""
    size = jnp.finfo(blocks.dtype).bits
    bits = blocks.view(f"int{size}") & (2 ** (size - 1) - 1)
    return bits.max(axis, keepdims=True, initial=0).view(blocks.dtype).astype(F32)


def _in_blocks(matrix: Array, block: int | None, axis: int) -> Array:
    """With `axis` cut in two: the blocks, and their elements."""
    if block is None:
        return jnp.expand_dims(matrix, axis)
    sizes = list(matrix.shape)
    sizes[axis : axis + 1] = sizes[axis] // block, block
    if jax.typeof(matrix).sharding.shard_shape(matrix.shape)[axis] % block != 0:
        whole_rows = (None if i == axis else entry for i, entry in enumerate(spec_of(matrix)))
        matrix = resharded(matrix, tuple(whole_rows))
    return matrix.reshape(sizes)

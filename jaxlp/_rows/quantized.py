"""A matrix in 8 or 4 bits. cc/base/quantized.h is how the kernels read one."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core import arguments
from jaxlp._core.arguments import Data, compiled
from jaxlp._core.jax_internals.tracing import max_dim
from jaxlp._core.records import Constant
from jaxlp._core.sharding.signature import Operand, blocks_along
from jaxlp._core.sharding.specs import resharded, spec_of
from jaxlp._core.types import BF16, F16, F32, Shape, Size

CODES = (np.dtype(jnp.int8), np.dtype(jnp.int4), np.dtype(jnp.float8_e4m3fn))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Quantized(Constant):
    """A frozen table or head in 8 or 4 bits.

    It is a pytree, and stands for this matrix, computed in f32::

        (values - zero_points) * scales

    `embedding`, `embedding_bag` and `Logits` take one in place of a table or a head, and make no
    dense copy of it. It is a constant, and everything beside it is differentiable.

    Attributes:
      values: A matrix of `int8`, `int4` or `float8_e4m3fn`.
      scales: A matrix of floats whose sizes divide those of `values`. Each number applies to one
        block, so `[1, 1]` holds a scale for all, `[V, 1]` one for each row, and `[V, D // 32]` one
        for each 32 elements of a row.
      zero_points: Another such matrix, of integers or floats, or `None` for zeros.

    Example:
      >>> table = jaxlp.Quantized(jnp.array([[1, 2], [3, 4]], jnp.int8), jnp.array([[0.5], [2.0]]))
      >>> table.dense().tolist(), jaxlp.embedding(table, jnp.array(1)).tolist()
      ([[0.5, 1.0], [6.0, 8.0]], [6.0, 8.0])
    """

    # They are checked when they are used, since JAX puts other things in their place.
    values: Array
    scales: Array
    zero_points: Array | None = None

    @property
    def shape(self) -> Shape:
        """That of `values`."""
        return self.values.shape

    @property
    def ndim(self) -> int:
        """The number of axes in `shape`."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """That of `scales`. It is the default for `dense` and for a lookup's result."""
        return self.scales.dtype

    @property
    def nbytes(self) -> int:
        """The bytes that its arrays take, with two `int4` in each."""
        sizes = (x.size * jax.dtypes.itemsize_bits(x.dtype) for x in jax.tree.leaves(self))
        return sum((bits + 7) // 8 for bits in sizes)

    def dense(self, dtype: DTypeLike | None = None) -> Array:
        """Returns the whole matrix, rounded once from f32 to `dtype`."""
        matrix = _checked("the matrix", self)
        dtype = arguments.float_dtype("dtype", matrix.dtype if dtype is None else dtype)
        return _dense(matrix, dtype)


jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jaxlp.Quantized",
    serialize_auxdata=lambda nothing: json.dumps(nothing).encode(),
    deserialize_auxdata=json.loads,
    from_children=lambda _, children: Quantized(*children),
)

Matrices: TypeAlias = Array | Quantized  # A matrix, or a stack of them.


def check_matrix(name: str, value: Data | Quantized) -> Matrices:
    return _checked(name, value) if isinstance(value, Quantized) else arguments.matrix(name, value)


def _checked(name: str, matrix: Quantized) -> Quantized:
    values = arguments.numeric_array(f"the values of {name}", matrix.values)
    if values.dtype not in CODES:
        raise TypeError(
            f"the values of {name} must be int8, int4 or float8_e4m3fn; got {values.dtype}"
        )
    arguments.check_is_matrix(f"the values of {name}", values)
    scales = arguments.float_array(f"the scales of {name}", matrix.scales)
    _check_blocks(f"the scales of {name}", scales, values)
    if matrix.zero_points is None:
        return Quantized(values, scales)
    zero_points = arguments.real_array(f"the zero_points of {name}", matrix.zero_points)
    _check_blocks(f"the zero_points of {name}", zero_points, values)
    if zero_points.dtype not in (*CODES, BF16, F16, F32):
        zero_points = zero_points.astype(F32)
    return Quantized(values, scales, zero_points)


def _check_blocks(name: str, grid: Array, values: Array) -> None:
    def divides(blocks: Size, size: Size) -> bool:
        return blocks == size or (blocks != 0 and size % blocks == 0)

    if grid.ndim != 2 or not all(map(divides, grid.shape, values.shape)):
        raise ValueError(
            f"{name} must be a matrix whose sizes divide those of the values, {values.shape}; got "
            f"shape {grid.shape}. With one number for each row, it is ({values.shape[0]}, 1)."
        )


@compiled("dtype")
def _dense(matrix: Quantized, dtype: np.dtype) -> Array:
    values = matrix.values

    def for_each_element(grid: Array) -> Array:
        for axis, size in enumerate(values.shape):
            grid = repeated(grid, axis, size)
        return resharded(jnp.broadcast_to(grid, values.shape), spec_of(values))

    return dequantized(with_grids(matrix, for_each_element)).astype(dtype)


def with_grids(
    matrix: Quantized, change: Callable[[Array], Array], values: Array | None = None
) -> Quantized:
    """With `change` applied to its scales and any zero points, and perhaps with other `values`."""
    grids = jax.tree.map(change, (matrix.scales, matrix.zero_points))
    return Quantized(matrix.values if values is None else values, *grids)


def dequantized(matrix: Quantized) -> Array:
    """In f32, from scales and zero points that broadcast to the values."""
    wide = jax.tree.map(lambda array: jax.lax.stop_gradient(array).astype(F32), matrix)
    shifted = wide.values if wide.zero_points is None else wide.values - wide.zero_points
    return shifted * wide.scales


def read_dtype(matrices: Matrices) -> np.dtype:
    """The dtype that holds their elements."""
    return F32 if isinstance(matrices, Quantized) else matrices.dtype


def in_floats(matrix: Matrices) -> Array:
    """The whole of one device's matrix."""
    if not isinstance(matrix, Quantized):
        return matrix
    rows, columns = matrix.shape
    return dequantized(with_grids(matrix, lambda g: repeated(repeated(g, 0, rows), 1, columns)))


def block_size(blocks: Size, size: Size) -> Size:
    return max_dim(size // max_dim(blocks, 1), 1)


def repeated(grid: Array, axis: int, size: Size) -> Array:
    """With a number for each of `size` positions along one axis, or still with one for all."""
    axis %= grid.ndim
    blocks = grid.shape[axis]
    if blocks in (1, size):
        return grid
    before, after = grid.shape[:axis], grid.shape[axis + 1 :]
    in_blocks = (*before, blocks, size // blocks, *after)
    copies = jnp.broadcast_to(jnp.expand_dims(grid, axis + 1), in_blocks)
    return copies.reshape(*before, size, *after)


def operand_like(matrices: Matrices | None, owner: str, *axes: str) -> Any:
    """The `Operand` of matrices with these axes. `owner` sets their grids apart from any others."""
    if not isinstance(matrices, Quantized):
        return Operand(*axes)

    def of_grid(name: str) -> Operand:
        return Operand(*axes[:-2], *(blocks_along(axis, f"{owner}_{name}") for axis in axes[-2:]))

    zero_points = None if matrices.zero_points is None else of_grid("zero_points")
    return Quantized(Operand(*axes), of_grid("scales"), zero_points)


def kernel_operands(name: str, matrices: Matrices) -> dict[str, Array | None]:
    """In the order of cc/ffi/decode_quantized.h."""
    if not isinstance(matrices, Quantized):
        return {name: matrices}
    return {name: matrices.values, "scales": matrices.scales, "zero_points": matrices.zero_points}

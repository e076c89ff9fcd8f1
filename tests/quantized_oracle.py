"""Random quantized matrices, and what they stand for in float64."""

import dataclasses

import jax.numpy as jnp
import numpy as np

import jaxlp
from tests import oracle
from tests.support import F32

INT8, INT4, FLOAT8 = (np.dtype(code) for code in (jnp.int8, jnp.int4, jnp.float8_e4m3fn))
CODES = (INT8, INT4, FLOAT8)


def exact(matrix):
    def spread(grid):
        blocks = [size // max(own, 1) for size, own in zip(matrix.shape, grid.shape, strict=True)]
        return oracle.f64(grid).repeat(blocks[0], 0).repeat(blocks[1], 1)

    zero_points = 0 if matrix.zero_points is None else spread(matrix.zero_points)
    return (oracle.f64(matrix.values) - zero_points) * spread(matrix.scales)


def transposed(matrix):
    arrays = (None if x is None else x.T for x in vars(matrix).values())
    return jaxlp.Quantized(*arrays)


def codes(case, shape, dtype):
    """Any but NaN, with the ends of the range and fp8's subnormals."""
    if dtype == FLOAT8:
        magnitudes, signs = case.integers(shape, 127), case.integers(shape, 2)
        return (magnitudes + 128 * signs).astype(np.uint8).view(FLOAT8)
    limits = jnp.iinfo(dtype)
    return case.rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def draw(case, shape, code, scales, zero_points=None, *, dtype=F32, size=1.0):
    """`scales` and `zero_points` are shapes. The elements are up to about `size`."""
    largest = {INT8: 128, INT4: 8, FLOAT8: 256}[code]
    signs = case.rng.choice([-1, 1], scales)
    factors = (signs * case.rng.uniform(0.5, 1.5, scales) * size / largest).astype(dtype)
    shifts = None if zero_points is None else codes(case, zero_points, code)
    return jaxlp.Quantized(codes(case, shape, code), factors, shifts)


def held_by_bf16(matrix):
    """With scales that are powers of two. Integers less their zero points have at most 8 bits."""
    scales = np.exp2(np.round(np.log2(abs(matrix.scales)))).astype(matrix.dtype)
    zero_points = None if matrix.values.dtype == FLOAT8 else matrix.zero_points
    return dataclasses.replace(matrix, scales=scales, zero_points=zero_points)

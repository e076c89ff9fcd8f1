"""Small pieces of arithmetic. Those on floats hold at both ends of the range."""

import functools
import math
import operator
from collections.abc import Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxlp._core.sharding.specs import rows_at
from jaxlp._core.types import F64, Shape, Size

UNDERFLOW = 800  # `exp` of minus this is 0, even in f64.

_Count = TypeVar("_Count", int, Array)


def positions(shape: Shape, axis: int) -> Array:
    """`arange` along one axis, and size 1 along the others."""
    axis %= len(shape)
    sizes = [size if i == axis else 1 for i, size in enumerate(shape)]
    return jax.lax.broadcasted_iota(jnp.int32, sizes, axis)


def columns(array: Array) -> Array:
    """Sharded like the array, or XLA might gather a mask of its size."""
    return jnp.zeros_like(array, jnp.int32) + positions(array.shape, -1)


def with_rank(array: Array, ndim: int) -> Array:
    """With axes of size 1 after its own, so that it broadcasts along the others."""
    return jnp.expand_dims(array, range(array.ndim, ndim))


def in_each_row(array: Array, places: Array) -> Array:
    """`take_along_axis` on the last axis. That one fails under `checkify`, and on some meshes."""
    rows = (positions(places.shape, axis) for axis in range(places.ndim - 1))
    return rows_at(array, *rows, places)


def ceil_div(size: _Count, divisor: Size) -> _Count:
    """Also of symbolic sizes."""
    return -(-size // divisor)


def added_up(terms: Iterable[Array]) -> Array:
    """`sum` would start from a constant 0, which is not linear."""
    return functools.reduce(operator.add, terms)


def magnitude(x: Array) -> Array:
    """The largest power of two up to `abs(x)`, as a constant. Dividing by it is exact.

    It stays clear of the ends of the range. XLA divides by multiplying with the reciprocal, and
    would flush that of a huge number to zero.
    """
    info = jnp.finfo(x.dtype)
    bits = abs(jax.lax.stop_gradient(x)).view(f"uint{info.bits}")
    power = (bits >> info.nmant << info.nmant).view(x.dtype)
    limit = 2.0 ** (info.maxexp - 28)
    return jnp.clip(power, 1 / limit, limit)


def fp16_unit(bound: Array) -> Array:
    """A power of two in which `bound` comes to the top of fp16's range."""
    return magnitude(bound) / 2**14


def mean_of(total: Array, weight: Array) -> Array:
    """`total / weight`. Where the weight is 0 it is 0, unless the total is NaN."""
    empty = weight == 0
    # The derivative squares the weight, which is safe once that is near 1.
    factor = jnp.where(empty, 0, 1 / magnitude(weight))
    return total * factor / jnp.where(empty, 1, weight * factor)


def nan_unless(holds: Array | bool, x: Array) -> Array:
    """The NaN is a factor, so that it reaches the row's tangent and gradient too."""
    return x * jnp.where(holds, 1, jnp.array(jnp.nan, x.dtype))


@jax.custom_jvp
def at_most(x: Array, limit: Array) -> Array:
    """`minimum`, with the derivative of `x` everywhere."""
    return jnp.minimum(x, limit)


at_most.defjvps(lambda tangent, *_: tangent, None)


@jax.custom_jvp
def with_tangent_of(value: Array, equal: Array) -> Array:
    """`value`, with the derivatives of an `equal` array, which need not be computed."""
    return value


@with_tangent_of.defjvp
def _tangent_of(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (value, equal), (_, tangent) = primals, tangents
    return with_tangent_of(value, equal), tangent.astype(value.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def rounded_value(x: Array, dtype: np.dtype) -> Array:
    """Rounds a value, but not its gradient. Without the barrier, XLA may skip that."""
    return jax.lax.optimization_barrier(x.astype(dtype)).astype(x.dtype)


rounded_value.defjvp(
    lambda dtype, primals, tangents: (rounded_value(primals[0], dtype), tangents[0])
)


def shallow(depth: Array, scale: Array | None) -> Array:
    """Stops a depth where `exp(-scale * depth)` has long been 0.

    One as large as a mask's would overflow a derivative before it met that 0.
    """
    limit = jnp.asarray(UNDERFLOW, depth.dtype)
    if scale is not None:
        scale = with_rank(scale, depth.ndim)
        limit = jnp.minimum(limit / scale, jnp.finfo(depth.dtype).max)
    return at_most(depth, limit)


def exp_or_zero(x: Array) -> Array:
    """`exp(x)`, as a constant where it underflows: a huge `x` may have an infinite tangent."""
    return jnp.exp(jnp.where(x < -UNDERFLOW, -jnp.inf, x))


def times(factor: Array, x: Array) -> Array:
    """`factor * x`, in which a factor of 0 wins over an infinite `x`."""
    return factor * jnp.where((factor == 0) & jnp.isinf(x), 0, x)


def scaled(scale: Array | None, x: Array) -> Array:
    """`scale * x` for a positive scale, whose derivative takes nothing from an infinite `x`."""
    if scale is None:
        return x
    return _scaled(with_rank(scale, x.ndim), x)


@jax.custom_jvp
def _scaled(scale: Array, x: Array) -> Array:
    return scale * x


@functools.partial(_scaled.defjvp, symbolic_zeros=True)
def _scaled_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (scale, x), (d_scale, dx) = primals, tangents
    terms = [] if isinstance(dx, SymbolicZero) else [scale * dx]
    if not isinstance(d_scale, SymbolicZero):
        terms.append(d_scale * jnp.where(jnp.isinf(x), 0, x))
    return _scaled(scale, x), added_up(terms)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def capped(x: Array, scale: float, cap: float) -> Array:
    """`cap * tanh(scale * x / cap)`."""
    angle = x * (scale / cap)
    return jnp.where(abs(angle) < 1e-9, x * scale, cap * jnp.tanh(angle))  # It may underflow.


@capped.defjvp
def _capped_jvp(
    scale: float, cap: float, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    # 1 - tanh**2 would lose all its digits as the cap saturates.
    twice = x * (2 * scale / cap)
    slope = 4 * scale * jax.nn.sigmoid(twice) * jax.nn.sigmoid(-twice)
    return capped(x, scale, cap), slope * dx


@jax.custom_jvp
def exp_excess(x: Array) -> Array:
    """`exp(x) - 1 - x` for `abs(x) < 1 / 2`, with all its digits."""
    terms = 16 if x.dtype == F64 else 9
    series = jnp.zeros_like(x)
    for power in range(terms, 1, -1):
        series = series * x + 1 / math.factorial(power)
    return series * x * x


exp_excess.defjvps(lambda tangent, _, x: jnp.expm1(x) * tangent)

"""Small pieces of `jax.numpy` that hold at both ends of the floating-point range."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.types import Shape


def positions(shape: Shape, axis: int) -> Array:
    """`arange` along one axis, and size 1 along the others."""
    axis %= len(shape)
    sizes = [size if i == axis else 1 for i, size in enumerate(shape)]
    return jax.lax.broadcasted_iota(jnp.int32, sizes, axis)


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


def mean_of(total: Array, weight: Array) -> Array:
    """`total / weight`. Where the weight is 0 it is 0, unless the total is NaN."""
    empty = weight == 0
    # The derivative squares the weight, which is safe once that is near 1.
    factor = jnp.where(empty, 0, 1 / magnitude(weight))
    return total * factor / jnp.where(empty, 1, weight * factor)


def times(factor: Array, x: Array) -> Array:
    """`factor * x`, in which a factor of 0 wins over an infinite `x`."""
    return factor * jnp.where((factor == 0) & jnp.isinf(x), 0, x)

"""The temperature, as two operands with a value for each token: `z = stretch * row_scale * u`.

The kernels take `row_scale`, which is a constant. `stretch` is exactly 1, and carries the
derivatives. Those of `1 / temperature` itself would leave f32's range long before a result's do.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import UNDERFLOW, scaled
from jaxlp._core.types import Arrays

SCALES = ("row_scale", "stretch")


def scales_of(temperature: Array, factor: float) -> Arrays:
    """`row_scale` is `factor / temperature`, and NaN where that is not positive."""
    held = jax.lax.stop_gradient(temperature)
    scale = factor / held
    return {
        "row_scale": jnp.where((scale > 0) & jnp.isfinite(scale), scale, jnp.nan),
        "stretch": 1 / (1 + (temperature - held) / held),
    }


def tempered(x: Arrays, u: Array) -> Array:
    """`u` times the SCALES that `x` holds."""
    return scaled(x.get("stretch"), scaled(x.get("row_scale"), u))


def decay(x: Arrays, depth: Array) -> tuple[Array, Array]:
    """`exp(-tempered(depth))`, and `depth` with 0 where that has underflowed.

    A depth as large as a mask's would overflow a derivative before it met the 0.
    """
    vanishes = tempered(x, depth) > UNDERFLOW
    depth = jnp.where(vanishes, 0, depth)
    return jnp.where(vanishes, 0, jnp.exp(-tempered(x, depth))), depth

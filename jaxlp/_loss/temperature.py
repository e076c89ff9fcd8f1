"""The temperature, as two operands with a value for each token: `z = stretch * row_scale * u`.

The kernels take `row_scale`, which is a constant. `stretch` is exactly 1, and carries the
derivatives. Those of `1 / temperature` itself would leave f32's range long before a result's do.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import scaled, shallow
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
    """`exp(-tempered(depth))`, and a finite `depth` to multiply it by."""
    depth = shallow(depth, x.get("row_scale"))
    return jnp.exp(-tempered(x, depth)), depth

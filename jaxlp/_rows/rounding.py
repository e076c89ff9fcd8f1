"""Random bits for each element of a table, and stochastic rounding, as in cc/rows/math.h."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arguments import prng_key
from jaxlp._core.arithmetic import positions
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.types import BF16, F16, F32, INT32, Size


def seeds_of(key: Array, count: int = 2) -> Array:
    return jax.random.bits(prng_key(key), (count,), jnp.uint32).astype(INT32)


def mix(x: Array) -> Array:
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def seeds_of_step(seeds: Array, step_count: Array, width: int) -> Array:
    """Other seeds for each step and each width."""
    salt = mix(mix(step_count.view(jnp.uint32)) + np.uint32(width))
    return mix(seeds.view(jnp.uint32) + salt).view(INT32)


def seeds_on_shard(shard: Shard, seeds: Array | None) -> Array | None:
    """Seeds that give each element of a shard the bits that it has in the whole table."""
    if seeds is None:
        return None
    corner = jnp.array([shard.split("rows").start, shard.split("width").start], INT32)
    return seeds + jnp.broadcast_to(corner, seeds.shape)


def noise(seeds: Array, ids: Array, width: Size) -> Array:
    """Bits for each column of some rows. `ids` is `[*stack, n, 1]`, and `seeds` `[*stack, 2]`."""
    seeds = jnp.expand_dims(seeds, range(seeds.ndim - 1, ids.ndim))
    columns = positions((*ids.shape[:-1], width), -1)
    row = (ids + seeds[..., 0]).view(jnp.uint32)
    column = (columns + seeds[..., 1]).view(jnp.uint32)
    return mix(column * np.uint32(0x9E3779B9) + mix(row))


def rounded(exact: Array, dtype: np.dtype, seeds: Array | None, ids: Array) -> Array:
    """The rows that `ids` name, in `dtype`. With `seeds`, 16-bit floats round stochastically."""
    if seeds is not None and dtype in (BF16, F16):
        bits = noise(seeds, ids, exact.shape[-1])
        exact = _round_stochastically(exact.astype(F32), bits, dtype)
    return exact.astype(dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _round_stochastically(x: Array, bits: Array, dtype: np.dtype) -> Array:
    dropped = np.uint32(2 ** (23 - jnp.finfo(dtype).nmant) - 1)
    smallest = np.float32(2**-14 if dtype == F16 else 0)
    offset = jnp.where(abs(x) < smallest, smallest, np.float32(0))
    kept = ((abs(x) + offset).view(jnp.uint32) + (bits & dropped)) & ~dropped
    return jnp.where(jnp.isnan(x), x, jnp.copysign(kept.view(F32) - offset, x))


_round_stochastically.defjvp(
    lambda dtype, primals, tangents: (_round_stochastically(*primals, dtype), tangents[0])
)

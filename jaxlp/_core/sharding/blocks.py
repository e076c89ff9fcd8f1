"""Arrays that hold one number for each block of another's axis, such as a matrix's scales."""

import dataclasses
import math
from collections.abc import Mapping

import jax.numpy as jnp

from jaxlp._core.sharding.signature import Axes, Shard, axis_under
from jaxlp._core.types import INT32, Arrays


def with_own_blocks(
    shard: Shard, axes: Mapping[str, Axes], operands: Arrays
) -> tuple[Shard, Arrays]:
    """Where blocks straddle devices, each has been given all. It takes its own, in smaller blocks.

    So an operation always sees blocks that divide its part of their axis.
    """
    layout, sizes, operands = dict(shard.layout), dict(shard.sizes), dict(operands)
    for name in operands:
        for position, axis in enumerate(axes[name]):
            under = axis_under(axis)
            if under is None or axis in shard.layout or shard.sizes[axis] == 1:
                continue
            split = shard.split(under)
            if not split.axes:
                continue
            block = split.total // shard.sizes[axis]
            smaller = math.gcd(block, split.length)
            starts = split.start + jnp.arange(0, split.length, smaller, dtype=INT32)
            operands[name] = jnp.take(operands[name], starts // block, position, mode="clip")
            layout[axis], sizes[axis] = split.axes, split.padded_total // smaller
    return dataclasses.replace(shard, layout=layout, sizes=sizes), operands

"""Small helpers for what JAX tracks in an array's type: dtype, sharding and varying mesh axes."""

from collections.abc import Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

MeshAxes = tuple[Hashable, ...]


def sum_dtype(*dtypes: Any) -> Any:
    return jnp.float64 if any(dtype == jnp.float64 for dtype in dtypes) else jnp.float32


def mesh_axes(entry: Any) -> MeshAxes:
    """The axes that one entry of a `PartitionSpec` names."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def spec_of(array: Any) -> tuple[Any, ...]:
    return tuple(jax.typeof(array).sharding.spec)


def out_sharding(spec: Iterable[Any], *operands: Array) -> jax.NamedSharding | None:
    """For an indexing operation, which on Explicit mesh axes has to be told its result's spec."""
    for operand in operands:
        if (mesh := jax.typeof(operand).sharding.mesh).explicit_axes:
            return jax.NamedSharding(mesh, jax.P(*spec))
    return None


def resharded(array: Array, spec: Iterable[Any] = ()) -> Array:
    """Changes the sharding over Explicit mesh axes, if there are any."""
    sharding = out_sharding(spec, array)
    return array if sharding is None else jax.sharding.reshard(array, sharding)


def varying_axes(*arrays: Any) -> frozenset[Hashable]:
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def varying_over(axes: Iterable[Hashable], array: Array) -> Array:
    """Inside `shard_map`, marks `array` as varying over `axes`.

    The transpose of this is the `psum` that a replicated operand's gradient needs.
    """
    missing = tuple(sorted(set(axes) - varying_axes(array), key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def positions(shape: tuple[Any, ...], axis: int) -> Array:
    """`arange` along one axis, and size 1 along the others."""
    axis %= len(shape)
    sizes = [size if i == axis else 1 for i, size in enumerate(shape)]
    return jax.lax.broadcasted_iota(jnp.int32, sizes, axis)

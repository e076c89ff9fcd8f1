"""How a table is split when it follows another array of another size.

It takes that array's mesh axes. If those of the rows do not divide its rows, they split its columns
instead, and failing that nothing.
"""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jaxlp._core.jax_internals.tracing import is_traced
from jaxlp._core.sharding.specs import MeshAxes, mesh_axes, part_of, placed
from jaxlp._core.types import Shape


@dataclass(frozen=True)
class Place:
    """How an array is split.

    Attributes:
      sharding: its spec has an entry for each axis of the array.
      is_open: it lacks the Auto axes, which XLA chooses only when it compiles.
    """

    sharding: NamedSharding
    is_open: bool = False

    @classmethod
    def of(cls, matrix: Array) -> "Place | None":
        """Where a matrix is, or None if it is on no mesh."""
        traced = is_traced(matrix)
        is_manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
        if is_manual and not traced:
            return None
        sharding = jax.typeof(matrix).sharding if traced else getattr(matrix, "sharding", None)
        if not isinstance(sharding, NamedSharding) or sharding.mesh.empty:
            return None
        rows, columns = (*sharding.spec.partitions, None, None)[:2]
        mesh = sharding.mesh
        is_open = traced and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
        return cls(NamedSharding(mesh, jax.P(rows, columns)), is_open)

    @property
    def may_split(self) -> bool:
        entries = self.sharding.spec.partitions
        return self.is_open or any(self._parts(mesh_axes(entry)) > 1 for entry in entries)

    def fitted(self, shape: Shape) -> "Place":
        """The nearest place whose mesh axes divide a matrix of this shape."""
        rows, columns = map(mesh_axes, self.sharding.spec.partitions)
        if shape[1] % self._parts(columns):
            columns = ()
        if shape[0] % self._parts(rows):
            if shape[1] % self._parts(columns + rows) == 0:
                columns += rows
            rows = ()
        return self._with(rows or None, columns or None)

    def leading(self, array: Array) -> "Place":
        """The place of an array that may have only the first of a matrix's axes."""
        return self._with(*self.sharding.spec.partitions[: array.ndim])

    def of_one_column(self) -> "Place":
        return self._with(self.sharding.spec.partitions[0], None)

    def replicated(self) -> "Place":
        return Place(self.sharding.update(spec=jax.P(None, None)))

    def received(self, matrix: Array) -> Array:
        """Sends each device its part of a matrix that is on no mesh. `jit` would send them all."""
        if self.is_open or is_traced(matrix) or Place.of(matrix):
            return matrix
        is_concrete = isinstance(self.sharding.mesh, Mesh)
        return jax.device_put(matrix, self.sharding if is_concrete else self.sharding.spec)

    def applied(self, array: Array) -> Array:
        mesh, spec = self.sharding.mesh.abstract_mesh, self.sharding.spec
        if not self.is_open:
            return placed(array, NamedSharding(mesh, spec))
        return jax.sharding.reshard(array, spec) if mesh.explicit_axes else array

    def _with(self, *entries: Hashable) -> "Place":
        return Place(self.sharding.update(spec=jax.P(*entries)), self.is_open)

    def _parts(self, axes: MeshAxes) -> int:
        return math.prod(self.sharding.mesh.shape[axis] for axis in axes)


def run_into(places: Any, function: Callable[..., Any], static: Hashable, operand: Any) -> Any:
    """Compiles and runs `function(*static, operand)`, and sends its results to any `places`."""
    leaves, structure = jax.tree.flatten(places)
    jitted = _jitted(function, static, tuple(leaves), structure)
    with jax.disable_jit(False):
        if places is None:
            return jitted(operand)
        with jax.sharding.use_abstract_mesh(leaves[0].sharding.mesh.abstract_mesh):
            return jitted(operand)


@functools.lru_cache(maxsize=256)
def _jitted(
    function: Callable[..., Any], static: Any, leaves: tuple[Place, ...], structure: Any
) -> Callable[[Any], Any]:
    places = structure.unflatten(leaves)

    def run(operand: Any) -> Any:
        found = function(*static, operand)
        return found if places is None else jax.tree.map(Place.applied, places, found)

    # A concrete mesh need not be set, so this is how `jit` learns its devices.
    if any(isinstance(place.sharding.mesh, Mesh) for place in leaves):
        return jax.jit(run, out_shardings=jax.tree.map(lambda place: place.sharding, places))
    return jax.jit(run, inline=True)


def zeros_beside(leader: Array, shape: Shape, dtype: np.dtype, place: Place) -> Array:
    """Zeros at `place`. If that is open, they follow the Auto axes of the matrix `leader`."""
    mesh = place.sharding.mesh.abstract_mesh
    explicit = part_of(place.sharding.spec, mesh.explicit_axes)
    if not place.is_open or 0 in (*leader.shape, *shape):
        typed = explicit if mesh.explicit_axes else None
        return place.applied(jnp.zeros(shape, dtype, out_sharding=typed))
    axis_sizes = [size for size in mesh.shape.values() if size > 1]
    derive = functools.partial(_zeros_from, shape=shape, axis_sizes=axis_sizes)
    if mesh.explicit_axes:
        derive = jax.sharding.auto_axes(derive, axes=mesh.explicit_axes, out_sharding=explicit)
    return derive(leader).astype(dtype)


def _zeros_from(leader: Array, shape: Shape, axis_sizes: list[int]) -> Array:
    """Zeros computed from `leader`, since XLA passes a sharding only along a program's data."""
    shares = _most_parts(len(leader), axis_sizes)
    sample = leader.reshape(shares, -1, leader.shape[1])[:, 0]
    never = sample > jnp.inf

    def split_like_rows(size: int) -> Array:
        parts = math.gcd(shares, _most_parts(size, axis_sizes))
        return jnp.repeat(never.any(1).reshape(parts, -1).any(1), size // parts)

    if len(shape) == 1:
        return split_like_rows(*shape)
    row_count, width = shape
    columns = never.any(0)
    if width != leader.shape[1]:
        parts = math.gcd(_most_parts(width, axis_sizes), _most_parts(len(columns), axis_sizes))
        columns = jnp.repeat(columns.reshape(parts, -1).any(1), width // parts)
    each_axis_fits = all(row_count % size == 0 for size in axis_sizes)
    if each_axis_fits or _most_parts(row_count, axis_sizes) >= _most_parts(width, axis_sizes):
        nowhere = split_like_rows(row_count)[:, None] | columns[None]
    else:
        nowhere = jnp.broadcast_to(split_like_rows(width) | columns, shape)
    return jnp.where(nowhere, sample.sum(), 0)  # So their tangent is split in the same way.


def _most_parts(size: int, axis_sizes: list[int]) -> int:
    """Into how many equal parts whole mesh axes can cut `size`."""
    parts = 1
    for axis_size in sorted(axis_sizes, reverse=True):
        if size % (parts * axis_size) == 0:
            parts *= axis_size
    return parts

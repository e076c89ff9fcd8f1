"""The operands of one call under `vmap`."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, Generic

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.jax_internals.tracing import mapped_first
from jaxlp._core.records import Other, Record, floats_of, named, names_of, omit, pick, rebuilt
from jaxlp._core.types import Arrays, Size, is_symbolic, sum_dtype

# Copying an operand for each example is quicker than a loop, and up to here it costs little.
_SMALL_BYTES = 2**20

Name = Any  # A field of `Batch.names`. That of a record holds the names of its arrays.


@dataclasses.dataclass(frozen=True)
class Mapped(Generic[Record]):
    """What a batching rule returns. The results have the mapped axis at `axis`, unless `unmapped`
    holds them too."""

    results: Record
    axis: int = 0
    unmapped: Record | None = None


@dataclasses.dataclass(frozen=True)
class Batch(Generic[Record]):
    """`axes` holds the mapped axis of each operand that has one, by its name."""

    operands: Record
    axes: Mapping[Name, int]
    size: Size
    mesh_axis: Hashable

    @property
    def names(self) -> Record:
        """Tells the operands apart, which may be one array: `batch.ndim(batch.names.table)`."""
        return names_of(self.operands)

    @property
    def in_axes(self) -> Record:
        """For `jax.vmap`."""
        return jax.tree.map(self.axes.get, self.names)

    def ndim(self, name: Name) -> int:
        """Without the mapped axis."""
        first, *_ = jax.tree.leaves(name)
        return named(self.operands)[first].ndim - (first in self.axes)

    def along(self, axis: int, shared: Collection[Name] = ()) -> Record:
        """The operands with the mapped axis at `axis`. Those without it get it, unless `shared`.

        The arrays of a shared record all get it if one of them has it.
        """
        groups = map(jax.tree.leaves, shared)
        spared = {name for group in groups if not pick(self.axes, group) for name in group}

        def moved(name: Name, x: Array) -> Array:
            if name in spared:
                return x
            first = mapped_first(x, self.axes.get(name), self.size, self.mesh_axis)
            return jnp.moveaxis(first, 0, axis)

        return jax.tree.map(moved, self.names, self.operands)

    def can_copy(self, name: Name) -> bool:
        """Whether `along` should give each example its own copy of this operand."""
        if name in self.axes or self.mesh_axis:  # A loop cannot run along a sharded axis.
            return True
        copies = self.size * named(self.operands)[name].nbytes
        return self.size == 1 or is_symbolic(copies) or copies <= _SMALL_BYTES

    def in_a_loop(self, function: Callable[[Record], Other], large: Name) -> Mapped[Other]:
        """Takes a few examples at a time, so that the operand `large` is not copied for all."""
        x = named(self.along(0, shared=named(self.operands)))
        shared = omit(x, self.axes)
        # A transposed loop would otherwise add up the examples' gradients in 16 bits.
        moving = pick(shared, named(floats_of(self.operands)))
        wide = {name: array.astype(sum_dtype(array.dtype)) for name, array in moving.items()}

        def run(example: Arrays) -> Other:
            floats = {name: _summed_in(shared[name], wide[name]) for name in wide}
            return function(rebuilt(self.operands, shared | floats | example))

        at_once = _SMALL_BYTES // shared[large].nbytes
        found = jax.lax.map(run, pick(x, self.axes), batch_size=at_once if at_once > 1 else None)
        return Mapped(found)


@jax.custom_jvp
def _summed_in(value: Array, wide: Array) -> Array:
    """`value`, whose gradient goes to its `wide` copy."""
    return value


@_summed_in.defjvp
def _wide_tangent(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # As the loop's own input, it is kept once for the backward pass, and not for each example.
    (value, _), (_, d_wide) = primals, tangents
    return value, d_wide.astype(value.dtype)

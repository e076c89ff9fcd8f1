"""The operands of one call under `vmap`."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import batching

from jaxlp._core.types import Arrays, Size, is_float, is_symbolic, omit, pick, sum_dtype

# Copying an operand for each example is quicker than a loop, and up to here it costs little.
_SMALL_BYTES = 2**20


class Mapped(NamedTuple):
    """What a batching rule returns: results with the mapped axis at `axis`, and ones without."""

    results: Arrays
    axis: int = 0
    unmapped: Collection[str] = ()


@dataclasses.dataclass(frozen=True)
class Batch:
    """`axes` holds the mapped axis of each operand that has one."""

    operands: Arrays
    axes: Mapping[str, int]
    size: Size
    mesh_axis: Hashable

    def ndim(self, name: str) -> int:
        """Without the mapped axis."""
        return self.operands[name].ndim - (name in self.axes)

    def along(self, axis: int, shared: Collection[str] = ()) -> Arrays:
        """The operands with the mapped axis at `axis`. Those without it get it, unless `shared`."""
        operands = dict(self.operands)
        for name, x in operands.items():
            if name in self.axes or name not in shared:
                x = batching.bdim_at_front(x, self.axes.get(name), self.size, self.mesh_axis)
                operands[name] = jnp.moveaxis(x, 0, axis)
        return operands

    def can_copy(self, name: str) -> bool:
        """Whether `along` should give each example its own copy of this operand."""
        if name in self.axes or self.mesh_axis:  # A loop cannot run along a sharded axis.
            return True
        copies = self.size * self.operands[name].nbytes
        return self.size == 1 or is_symbolic(copies) or copies <= _SMALL_BYTES

    def in_a_loop(self, function: Callable[..., Arrays], large: str) -> Mapped:
        """Takes a few examples at a time, so that the operand `large` is not copied for all."""
        mapped = pick(self.along(0, shared=self.operands), self.axes)
        shared = omit(self.operands, mapped)
        # A transposed loop would otherwise add up the examples' gradients in 16 bits.
        wide = {n: x.astype(sum_dtype(x.dtype)) for n, x in shared.items() if is_float(x.dtype)}

        def run(example: Arrays) -> Arrays:
            floats = {n: _with_tangent_of(shared[n], wide[n]) for n in wide}
            return function(**shared | floats | example)

        at_once = _SMALL_BYTES // shared[large].nbytes
        return Mapped(jax.lax.map(run, mapped, batch_size=at_once if at_once > 1 else None))


@jax.custom_jvp
def _with_tangent_of(value: Array, wide: Array) -> Array:
    return value


@_with_tangent_of.defjvp
def _tangent_of(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # As the loop's own input, it is kept once for the backward pass, and not for each example.
    value, _ = primals
    _, d_wide = tangents
    return value, d_wide.astype(value.dtype)

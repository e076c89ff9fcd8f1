"""An axis that is split, in order, over devices: a vocabulary, say."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import positions
from jaxlp._core.sharding.specs import MeshAxes, varying_axes
from jaxlp._core.types import Shape, Size


def once(axes: MeshAxes, array: Array) -> Array:
    """Makes a value that every device along `axes` has into terms whose sum is that value."""
    return jnp.where(jax.lax.axis_index(axes) == 0, array, 0) if axes else array


@dataclasses.dataclass(frozen=True)
class Split:
    """An axis, as one device sees it.

    Attributes:
      axes: the mesh axes that split it, major first. With none, this device has all of it.
      length: how many entries each device holds.
      total: how many of all the devices' entries are real. The rest is padding.
    """

    axes: MeshAxes
    length: Size
    total: Size

    @property
    def padded_total(self) -> Size:
        return self.length * jax.lax.axis_size(self.axes) if self.axes else self.length

    @property
    def is_padded(self) -> bool:
        return self.total != self.padded_total

    @property
    def start(self) -> Array | int:
        return jax.lax.axis_index(self.axes) * self.length if self.axes else 0

    @property
    def real_length(self) -> Array:
        """How many of this device's entries are real."""
        return jnp.clip(jnp.asarray(self.total, jnp.int32) - self.start, 0, self.length)

    def further(self, part: "Split") -> "Split":
        """When each device's entries are in turn split as `part`."""
        if not part.axes:  # An array may then be longer than `length`, to align its rows.
            return self
        return Split(self.axes + part.axes, part.length, self.total)

    def is_real(self, shape: Shape, axis: int) -> Array:
        """A mask for an array whose `axis` is this one."""
        return positions(shape, axis) < self.real_length

    def contains(self, indices: Array) -> Array:
        """Whether each index names a real entry on some device."""
        return (indices >= 0) & (indices < self.total)

    def local(self, indices: Array, elsewhere: Array | int) -> Array:
        """Indices into this device's entries, and `elsewhere` for any others."""
        offsets = indices - self.start
        here = self.contains(indices) & (offsets >= 0) & (offsets < self.length)
        return jnp.where(here, offsets, elsewhere).astype(jnp.int32)

    def sum(self, array: Array) -> Array:
        return jax.lax.psum(array, self.axes) if self.axes else array

    def max(self, array: Array) -> Array:
        """As a constant."""
        constant = jax.lax.stop_gradient(array)
        return jax.lax.pmax(constant, self.axes) if self.axes else constant

    def once(self, array: Array) -> Array:
        return once(self.axes, array)

    def agreed(self, array: Array, otherwise: float) -> Array:
        """A value that every device must share, with `otherwise` where they do not."""
        axes = tuple(axis for axis in self.axes if axis in varying_axes(array))
        if not axes:
            return array
        constant = jax.lax.stop_gradient(array)
        same = jax.lax.pmax(constant, axes) == jax.lax.pmin(constant, axes)
        return jnp.where(same, array, otherwise)

    def gathered(self, array: Array, axis: int) -> Array:
        """The whole of an array whose `axis` is this one, on every device."""
        if not self.axes:
            return array
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, self.padded_total - self.length)
        return self.sum(jnp.roll(jnp.pad(array, padding), self.start, axis))


def side_by_side(array: Array, over: MeshAxes) -> Array:
    """Joins the last axes of the devices along `over`."""
    if not over:
        return array
    length = array.shape[-1]
    return Split(over, length, length * jax.lax.axis_size(over)).gathered(array, -1)

"""Names for the axes of an operation's arrays, from which its sharding follows, as in einsum."""

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from jaxlp._core.split import Split
from jaxlp._core.types import MeshAxes, Shape, Size, Spec, Types, mesh_axes

Axes = tuple[str, ...]  # A name for each axis of an array.
Sizes = Mapping[str, Size]
Layout = Mapping[str, MeshAxes]  # The mesh axes that split each named axis.


def token_axes(count: int) -> Axes:
    return tuple(f"token{i}" for i in range(count))


def spec_for(axes: Axes, layout: Layout) -> jax.P:
    return jax.P(*(layout.get(axis) or None for axis in axes))


class Result(NamedTuple):
    axes: Axes
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Signature:
    """The axes of one call. It may name operands that are absent.

    Attributes:
      whole: axes that a kernel cannot take in parts.
      moves: more such axes, each with the axis that takes over its part of the mesh.
      new_sizes: of the axes that only results have.
      hints: the Explicit sharding of those axes.
    """

    operands: Mapping[str, Axes]
    results: Mapping[str, Result]
    whole: Axes = ()
    moves: Mapping[str, str] = dataclasses.field(default_factory=dict)
    new_sizes: Sizes = dataclasses.field(default_factory=dict)
    hints: Mapping[str, Hashable] = dataclasses.field(default_factory=dict)

    def sizes(self, types: Types) -> dict[str, Size]:
        sizes = dict(self.new_sizes)
        for name, type_ in types.items():
            sizes.update(zip(self.operands[name], type_.shape, strict=True))
        return sizes

    def layout(
        self, specs: Iterable[tuple[Axes, Spec]], mesh: AbstractMesh | Mesh, sizes: Sizes
    ) -> Layout:
        """Gives each mesh axis to at most one named axis, from the specs that arrays have now.

        Tokens choose first. So under FSDP, where a table's rows and the tokens are on one mesh
        axis, the table is gathered.
        """
        wishes = [wish for axes, spec in specs for wish in zip(axes, spec, strict=False)]
        wishes += self.hints.items()

        def turn(wish: tuple[str, Hashable]) -> tuple[bool, bool]:
            axis, _ = wish
            return not axis.startswith("token"), axis in self.moves

        layout: dict[str, MeshAxes] = {}
        for wisher, entry in sorted(wishes, key=turn):
            axis = self.moves.get(wisher, wisher)
            taken = set().union(*layout.values())
            free = tuple(name for name in mesh_axes(entry) if name not in taken)
            if not free or axis in layout or axis in self.whole:
                continue
            # Only Auto axes can split a size that they do not divide.
            parts = math.prod(mesh.shape[name] for name in free if name in mesh.explicit_axes)
            if axis == wisher or sizes[axis] % parts == 0:
                layout[axis] = free
        return layout


@dataclasses.dataclass(frozen=True)
class Shard:
    """Where an operation runs: on which kernels, and on which part of its arrays.

    Attributes:
      kernels: the compiled module, or None to use `jax.numpy`.
      platform: "cpu", "cuda", or None for any other.
      exported: the program may run on another machine.
      sizes: the whole size of each named axis.
    """

    kernels: ModuleType | None
    platform: str | None
    exported: bool
    sizes: Sizes
    layout: Layout = dataclasses.field(default_factory=dict)

    def has_kernel(self, target: str, portable: bool = True) -> bool:
        """An exported function may use only a `portable` kernel, which every CPU has."""
        built = self.kernels is not None and target in self.kernels.handlers
        return built and (portable or not self.exported)

    def split(self, axis: str) -> Split:
        parts = math.prod(map(jax.lax.axis_size, self.mesh_axes([axis])))
        return Split(self.mesh_axes([axis]), -(-self.sizes[axis] // parts), self.sizes[axis])

    def shape(self, axes: Axes) -> Shape:
        return tuple(self.split(axis).length for axis in axes)

    def mesh_axes(self, axes: Iterable[str]) -> MeshAxes:
        return tuple(name for axis in axes for name in self.layout.get(axis, ()))

    def sum(self, array: Array, axes: Iterable[str]) -> Array:
        """Adds up the devices that split these axes."""
        names = self.mesh_axes(axes)
        return jax.lax.psum(array, names) if names else array

    def unpad(self, array: Array, axes: Axes, filler: int | bool) -> Array:
        """Overwrites the padding that XLA adds to an axis that its mesh axes do not divide.

        `axes` names the last axes of the array.
        """
        for position, axis in enumerate(axes, start=-len(axes)):
            split = self.split(axis)
            if split.is_padded:
                array = jnp.where(split.is_real(array.shape, position), array, filler)
        return array

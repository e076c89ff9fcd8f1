"""Names for the axes of an operation's arrays, from which its sharding follows, as in einsum."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._types import MeshAxes, mesh_axes, positions

# A name for each axis of an array, or None for one that no kernel can take in parts.
Names = tuple[str | None, ...]


def token_names(count: int) -> tuple[str, ...]:
    return tuple(f"token{i}" for i in range(count))


class Result(NamedTuple):
    shape: tuple[Any, ...]
    dtype: Any
    names: Names


@dataclasses.dataclass(frozen=True)
class Signature:
    """The axes of one call.

    Attributes:
      hints: the Explicit sharding of axes that only results have.
      moves: axes that kernels need whole, and the axis that takes over their share of the mesh.
    """

    operands: Sequence[Names]
    results: Sequence[Result]
    hints: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    moves: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def arrays(self) -> list[Names]:
        return [*self.operands, *(result.names for result in self.results)]

    def sizes(self, operands: Sequence[Any]) -> dict[str, Any]:
        pairs = zip(self.arrays, (*operands, *self.results), strict=True)
        return {
            name: size
            for names, x in pairs
            for name, size in zip(names, x.shape, strict=True)
            if name
        }

    def split(
        self, specs: Sequence[Sequence[Any]], mesh: Any, sizes: Mapping[str, Any]
    ) -> dict[str, MeshAxes]:
        """Gives each mesh axis to at most one name, from the specs that the arrays have now.

        Tokens choose first. So under FSDP, where a table's rows and the tokens are on one mesh
        axis, the table is gathered.
        """
        wishes = [
            (name, mesh_axes(entry))
            for names, spec in zip(self.arrays, specs, strict=False)
            for name, entry in zip(names, spec, strict=False)
            if name
        ]
        wishes += [(name, mesh_axes(entry)) for name, entry in self.hints.items()]
        wishes.sort(key=lambda wish: (not wish[0].startswith("token"), wish[0] in self.moves))
        split: dict[str, MeshAxes] = {}
        for wisher, axes in wishes:
            name, taken = self.moves.get(wisher, wisher), set().union(*split.values())
            free = tuple(axis for axis in axes if axis not in taken)
            # Only Auto axes can split a size that they do not divide.
            parts = math.prod(mesh.shape[axis] for axis in free if axis in mesh.explicit_axes)
            if free and name not in split and (name == wisher or sizes[name] % parts == 0):
                split[name] = free
        return split


def spec_for(names: Names, split: Mapping[str, MeshAxes]) -> jax.P:
    return jax.P(*(split.get(name) if name else None for name in names))


@dataclasses.dataclass(frozen=True)
class Shard:
    """Where an operation runs: on which kernels, and on which part of its arrays.

    Attributes:
      kernels: the compiled module, or None to use `jax.numpy`.
      platform: "cpu", "cuda" or None for any other.
      portable: the program may run on another machine, so it needs kernels that all of them have.
      sizes: the whole size of each named axis.
      split: the mesh axes that split each named axis.
    """

    kernels: ModuleType | None
    platform: str | None
    portable: bool
    sizes: Mapping[str, Any]
    split: Mapping[str, MeshAxes] = dataclasses.field(default_factory=dict)

    def has_kernel(self, kernel: str) -> bool:
        return self.kernels is not None and f"jaxlp_{kernel}" in self.kernels.handlers

    def axes(self, *names: str | None) -> MeshAxes:
        return tuple(axis for name in names if name for axis in self.split.get(name, ()))

    def length(self, name: str) -> Any:
        return -(-self.sizes[name] // math.prod(map(jax.lax.axis_size, self.axes(name))))

    def shape(self, whole: Sequence[Any], names: Names) -> list[Any]:
        return [
            self.length(name) if name else size for size, name in zip(whole, names, strict=True)
        ]

    def start(self, name: str) -> Any:
        return jax.lax.axis_index(self.axes(name)) * self.length(name) if self.axes(name) else 0

    def sum(self, array: Array, names: Iterable[str | None]) -> Array:
        """Adds up the devices that split these axes."""
        axes = self.axes(*names)
        return jax.lax.psum(array, axes) if axes else array

    def is_padded(self, name: str | None) -> bool:
        """XLA pads an axis that its mesh axes do not divide, with arbitrary values."""
        return bool(
            name and self.axes(name) and self.sizes[name] % jax.lax.axis_size(self.axes(name))
        )

    def unpad(self, array: Array, names: Names, filler: Any) -> Array:
        """Puts `filler` in that padding."""
        for axis, name in enumerate(names):
            if name and self.is_padded(name):
                real = positions(array.shape, axis) + self.start(name) < self.sizes[name]
                array = jnp.where(real, array, filler)
        return array

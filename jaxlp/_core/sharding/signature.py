"""Names for the axes of an operation's arrays, from which its sharding follows, as in einsum."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import ceil_div
from jaxlp._core.records import Placeholder, named, rebuilt
from jaxlp._core.sharding.specs import NO_SPEC, MeshAxes
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import Shape, Size, Types

Axes = tuple[str, ...]  # A name for each axis of an array.
Sizes = Mapping[str, Size]
Layout = Mapping[str, MeshAxes]  # The mesh axes that split each named axis.

_ALONG = "_along_"


def token_axes(count: int) -> Axes:
    return tuple(f"token{i}" for i in range(count))


def is_token_axis(axis: str) -> bool:
    return axis.startswith("token")


def blocks_along(axis: str, owner: str) -> str:
    """The axis of an array that has a number for each block of `axis`, and is split like it."""
    return f"{owner}{_ALONG}{axis}"


def axis_under(axis: str) -> str | None:
    """The inverse of `blocks_along`, or None for any other axis."""
    return axis.partition(_ALONG)[2] or None


class Sum(NamedTuple):
    """The devices that split the axes `over` each give a term, which crosses in `dtype`."""

    over: Axes
    dtype: np.dtype


class Operand(Placeholder):
    """The axes of one operand."""

    def __init__(self, *axes: str) -> None:
        self.axes = axes


@dataclasses.dataclass(frozen=True)
class Result(Placeholder):
    """One result of an operation.

    Attributes:
      sum: how the core adds it up. Without one, the operation gives every device the whole value.
      spec: on Explicit mesh axes, that of its last axes, which no `vmap` may come between. The
        others follow the operands.
      internal: no user sees its type, so it stays where it is made.
    """

    axes: Axes
    dtype: np.dtype
    sum: Sum | None = None
    spec: jax.P = NO_SPEC
    internal: bool = False

    def terms_along(self, layout: Layout) -> MeshAxes:
        over = self.sum.over if self.sum else ()
        return tuple(name for axis in over for name in layout.get(axis, ()))

    def dtype_in(self, layout: Layout) -> np.dtype:
        """Of what one device gives."""
        return self.sum.dtype if self.sum and self.terms_along(layout) else self.dtype


@dataclasses.dataclass(frozen=True)
class Signature:
    """The axes of one call. It may name operands that are absent.

    Attributes:
      whole: axes that a kernel cannot take in parts.
      moves: more such axes, each with the axis that takes over its part of the mesh.
      new_sizes: of the axes that only results have.
      pinned: axes that keep their part of the mesh, even where moving them would be cheaper.
      repeatable: summed axes with so little work that every device may do all of it.
      record: the results as the operation returns them, if that is not by name.
    """

    operands: Mapping[str, Axes]
    results: Mapping[str, Result]
    whole: Axes = ()
    moves: Mapping[str, str] = dataclasses.field(default_factory=dict)
    new_sizes: Sizes = dataclasses.field(default_factory=dict)
    pinned: Axes = ()
    repeatable: Axes = ()
    record: Any = None

    @classmethod
    def of(cls, operands: object, results: object, **options: Any) -> "Signature":
        """From the operation's records, with an `Operand` or a `Result` for each array."""
        axes = {name: operand.axes for name, operand in named(operands).items()}
        return cls(axes, named(results), record=results, **options)

    def as_returned(self, values: Mapping[str, object]) -> Any:
        """Puts a value for each result into the operation's record."""
        return rebuilt(self.results if self.record is None else self.record, values)

    def sizes(self, types: Types) -> dict[str, Size]:
        sizes = dict(self.new_sizes)
        for name, type_ in types.items():
            sizes.update(zip(self.operands[name], type_.shape, strict=True))
        return sizes


@dataclasses.dataclass(frozen=True)
class Shard:
    """Where an operation runs: on which kernels, and on which part of its arrays.

    Attributes:
      kernels: the compiled module, or None to use `jax.numpy`.
      platform: "cpu", "cuda", or None for any other.
      exported: the program may run on another machine.
      sizes: the whole size of each named axis.
      dtypes: in which to give each result, or this device's term of it, in the results' record.
    """

    kernels: ModuleType | None
    platform: str | None
    exported: bool
    sizes: Sizes
    layout: Layout = dataclasses.field(default_factory=dict)
    dtypes: Any = None

    def has_kernel(self, target: str, portable: bool = True) -> bool:
        """An exported function may use only a `portable` kernel, which every CPU will have."""
        built = self.kernels is not None and target in self.kernels.handlers
        return built and (portable or not self.exported)

    def split(self, axis: str) -> Split:
        parts = math.prod(map(jax.lax.axis_size, self.mesh_axes([axis])))
        return Split(self.mesh_axes([axis]), ceil_div(self.sizes[axis], parts), self.sizes[axis])

    def shape(self, axes: Axes) -> Shape:
        return tuple(self.split(axis).length for axis in axes)

    def mesh_axes(self, axes: Iterable[str]) -> MeshAxes:
        return tuple(name for axis in axes for name in self.layout.get(axis, ()))

    def unpad(self, array: Array, axes: Axes, filler: int | bool) -> Array:
        """Overwrites the padding that XLA adds to an axis that its mesh axes do not divide.

        `axes` names the last axes of the array.
        """
        for position, axis in enumerate(axes, start=-len(axes)):
            split = self.split(axis)
            if split.is_padded:
                array = jnp.where(split.is_real(array.shape, position), array, filler)
        return array

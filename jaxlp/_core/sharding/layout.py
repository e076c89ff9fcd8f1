"""Chooses how one call is split over a mesh: the way that moves the fewest bytes.

A layout gives each mesh axis to at most one of the signature's axes. So where tokens and a table
are on one mesh axis, either the table or the tokens have to move.
"""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, Mesh

from jaxlp._core.records import omit
from jaxlp._core.sharding.signature import (
    Axes,
    Layout,
    Result,
    Signature,
    Sizes,
    axis_under,
    is_token_axis,
)
from jaxlp._core.sharding.specs import MeshAxes, mesh_of
from jaxlp._core.sharding.transfer import Cuts, Transfer, count_parts, cuts_of, spec_from
from jaxlp._core.types import Shape, Types, is_symbolic

Specs = Mapping[str, jax.P]

# A layout that leaves a mesh axis unused repeats work, and XLA might have merged the sum that it
# avoids with another gradient's. So it has to save this factor.
_SAVING_WORTH_REPEATS = 8
# The count of bytes leaves out each collective's latency, and what an operation sends by itself.
_ABOUT_THE_SAME = 1.1
# An operation that merges a result by itself usually takes a maximum and a sum, in f32.
_MERGED_BYTES = 8


class _Wish(NamedTuple):
    """Some array has `axis` split over the mesh axes `names`."""

    axis: str
    names: MeshAxes


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where the operands of a call are, and where its results are wanted."""

    signature: Signature
    types: Types
    mesh: AbstractMesh | Mesh
    operands: Specs
    results: Specs

    @classmethod
    def of_types(cls, signature: Signature, types: Types) -> "Placement":
        """On Explicit mesh axes. For the results' types the tokens choose first, at any size."""
        operands = {name: types[name].sharding.spec for name in signature.operands if name in types}
        given = cls(signature, types, mesh_of(types), operands, results={})
        if not given.mesh.explicit_axes:  # Tracing asks this often.
            whole = {name: _typed_spec(result, {}) for name, result in signature.results.items()}
            return dataclasses.replace(given, results=whole)
        public = {name: result for name, result in signature.results.items() if not result.internal}
        wishes = given._wishes()
        for result in public.values():
            # A spec is that of the last axes.
            wishes += map(_Wish, reversed(result.axes), reversed(cuts_of(result.spec)))
        layout = given._granted(wishes)
        results = {name: _typed_spec(result, layout) for name, result in public.items()}
        if internal := omit(signature.results, public):
            layout = dataclasses.replace(given, results=results).cheapest_layout()
            results |= {name: _typed_spec(result, layout) for name, result in internal.items()}
        return dataclasses.replace(given, results=results)

    @functools.cached_property
    def sizes(self) -> Sizes:
        return self.signature.sizes(self.types)

    def shape(self, axes: Axes) -> Shape:
        return tuple(self.sizes[axis] for axis in axes)

    def cheapest_layout(self) -> Layout:
        """Of those that cost about the same, the one that moves the tokens least."""
        layouts = list(self._layouts())
        if is_symbolic(*self.sizes.values()) or all(x == layouts[0] for x in layouts):
            return layouts[0]
        most_devices = max(map(self._devices_at_work, layouts))

        def cost(layout: Layout) -> float:
            repeats = self._devices_at_work(layout) < most_devices
            return self._bytes_moved(layout) * (_SAVING_WORTH_REPEATS if repeats else 1)

        enough = _ABOUT_THE_SAME * min(map(cost, layouts))
        return next(layout for layout in layouts if cost(layout) <= enough)

    def entering(self, name: str, layout: Layout) -> Transfer:
        axes = self.signature.operands[name]
        return Transfer(self._real_cuts(self.operands[name], axes), _cuts_in(layout, axes))

    def leaving(self, name: str, layout: Layout) -> Transfer:
        result = self.signature.results[name]
        spec = self.results[name]
        summed = tuple(axis for axis in result.terms_along(layout) if axis not in spec.unreduced)
        return Transfer(_cuts_in(layout, result.axes), self._real_cuts(spec, result.axes), summed)

    def _layouts(self) -> Iterator[Layout]:
        """One for each set of axes that could choose before the tokens do."""
        wishes = [_Wish(axis, self._dividing(names)) for axis, names in self._wishes()]
        wishing = {axis for axis, names in wishes if names and axis not in self.signature.whole}
        rivals = sorted(itertools.filterfalse(is_token_axis, wishing))
        for count in range(len(rivals) + 1):
            for first in itertools.combinations(rivals, count):
                yield self._granted(wishes, first=(*first, *self.signature.pinned))
        if repeatable := self.signature.repeatable:
            yield self._granted([wish for wish in wishes if wish.axis not in repeatable])

    def _wishes(self) -> list[_Wish]:
        arrays = [(self.signature.operands[name], spec) for name, spec in self.operands.items()]
        arrays += [(self.signature.results[name].axes, spec) for name, spec in self.results.items()]
        wishes = (wish for axes, spec in arrays for wish in map(_Wish, axes, cuts_of(spec)))
        return [wish for wish in wishes if not axis_under(wish.axis)]

    def _granted(self, wishes: list[_Wish], first: Collection[str] = ()) -> Layout:
        """Each axis in turn takes the mesh axes that it wishes for, as far as they are free."""
        moves = self.signature.moves

        def turn(wish: _Wish) -> tuple[bool, ...]:
            """Those in `first`, then tokens, then the others, and last the axes that move."""
            return wish.axis not in first, not is_token_axis(wish.axis), wish.axis in moves

        layout: dict[str, MeshAxes] = {}
        served = set()
        for wish in sorted(wishes, key=turn):
            axis = moves.get(wish.axis, wish.axis)
            taken = sum(layout.values(), ())
            free = tuple(name for name in wish.names if name not in taken)
            if not free or wish.axis in served or axis in self.signature.whole:
                continue
            names = layout.get(axis, ()) + free
            # Only Auto axes can split a size that they do not divide.
            explicit = tuple(name for name in names if name in self.mesh.explicit_axes)
            if self.sizes[axis] % count_parts(explicit, self.mesh.shape) == 0:
                layout[axis] = names
                served.add(wish.axis)
        return layout | self._of_blocks(layout)

    def _of_blocks(self, layout: Layout) -> dict[str, MeshAxes]:
        """Blocks are split like their axis, unless one would then straddle two devices."""
        found = {}
        for axis, size in self.sizes.items():
            under = axis_under(axis)
            if under is None or under not in layout:
                continue
            if size == self.sizes[under] or size % count_parts(layout[under], self.mesh.shape) == 0:
                found[axis] = layout[under]
        return found

    def _bytes_moved(self, layout: Layout) -> float:
        """What each device receives."""

        def received(transfer: Transfer, axes: Axes) -> float:
            return transfer.received(self.shape(axes), self.mesh.shape)

        total = 0.0
        for name in self.operands:
            elements = received(self.entering(name, layout), self.signature.operands[name])
            total += elements * self.types[name].dtype.itemsize
        for name in self.results:
            result = self.signature.results[name]
            elements = received(self.leaving(name, layout), result.axes)
            total += elements * result.dtype_in(layout).itemsize
            if result.sum is None:
                cuts = _cuts_in(layout, result.axes)
                lacking = _mesh_axes_in(omit(layout, result.axes))
                total += _MERGED_BYTES * received(Transfer(cuts, cuts, summed=lacking), result.axes)
        return total

    def _devices_at_work(self, layout: Layout) -> int:
        return count_parts(_mesh_axes_in(layout), self.mesh.shape)

    def _dividing(self, names: MeshAxes) -> MeshAxes:
        """Without the axes of size 1, of which a trainer's mesh often has many."""
        return tuple(name for name in names if self.mesh.shape[name] > 1)

    def _real_cuts(self, spec: jax.P, axes: Axes) -> Cuts:
        return tuple(map(self._dividing, cuts_of(spec, len(axes))))


def _mesh_axes_in(layout: Layout) -> MeshAxes:
    return sum((names for axis, names in layout.items() if not axis_under(axis)), ())


def _cuts_in(layout: Layout, axes: Axes) -> Cuts:
    return tuple(layout.get(axis, ()) for axis in axes)


def _typed_spec(result: Result, layout: Layout) -> jax.P:
    """The axes before those that have a spec, such as the ones that `vmap` adds, choose first."""
    own = cuts_of(result.spec)
    leading = _cuts_in(layout, result.axes[: len(result.axes) - len(own)])
    taken = set(sum(leading, ()))
    trailing = (tuple(name for name in names if name not in taken) for names in own)
    return spec_from((*leading, *trailing), unreduced=result.spec.unreduced - taken)

"""Gives forward mode and reverse mode each a fused pass.

JAX makes reverse mode by splitting up the jvp rule, so one rule has to serve both. Here that rule
binds `Dual`, which puts off the choice. If `Dual` reaches the compiler, this is forward mode. If
JAX splits it into what is known now and what is linear in the tangents, this is reverse mode.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxlp._core.jax_internals.primitives import Target
from jaxlp._core.operation.base import Operation, Smaller, X, Y, pull_back
from jaxlp._core.operation.batch import Batch, Mapped
from jaxlp._core.records import (
    Paired,
    floats_of,
    is_empty,
    jvp_of,
    named,
    only,
    overlaid,
    rebuilt,
    without,
)
from jaxlp._core.types import is_symbolic


class TwoModes(Operation[X, Y]):
    """An operation with three ways to get the same results and tangents."""

    def separately(self, x: X, dx: X) -> tuple[Y, Y]:
        """With results that no tangent reaches. Any transformation can take this apart."""
        raise NotImplementedError

    def forward(self, x: X, dx: X) -> tuple[Y, Y]:
        """In one pass."""
        return self.separately(x, dx)

    def reverse(self, x: X, dx: X) -> tuple[Y, Y]:
        """Like `separately`, but the results' pass leaves the transpose little to do."""
        return self.separately(x, dx)

    def jvp(self, x: X, dx: X) -> tuple[Y, Y]:
        found = Dual(self)(Paired(x, dx))
        return found.primal, found.tangent


@dataclasses.dataclass(frozen=True)
class Dual(TwoModes[Paired[Any], Paired[Any]]):
    """An operation's results, and the tangents of the floats among them."""

    operation: TwoModes[Any, Any]

    @property
    def order(self) -> int:
        return 1 + (self.operation.order if isinstance(self.operation, Dual) else 0)

    def result_types(self, types: Paired[Any]) -> Paired[Any]:
        y = self.operation.result_types(types.primal)
        return Paired(y, floats_of(y))

    def by(self, way: Callable[[Any, Any], tuple[Any, Any]], x: Paired[Any]) -> Paired[Any]:
        """This operation's results, in one of the three ways of its `operation`."""
        y, dy = way(x.primal, x.tangent)
        zeros = jax.tree.map(jnp.zeros_like, without(floats_of(y), dy))
        return Paired(y, rebuilt(floats_of(y), named(dy) | named(zeros)))

    def lowering(self, target: Target, types: Paired[Any]) -> Callable[[Any], Paired[Any]]:
        return functools.partial(self.by, self.operation.forward)

    def separately(self, x: Paired[Any], dx: Paired[Any]) -> tuple[Paired[Any], Paired[Any]]:
        return jvp_of(functools.partial(self.by, self.operation.separately), x, dx)

    def forward(self, x: Paired[Any], dx: Paired[Any]) -> tuple[Paired[Any], Paired[Any]]:
        return jvp_of(functools.partial(self.by, self.operation.forward), x, dx)

    def transpose(self, known: Paired[Any], linear: Paired[Any], cotangents: Any) -> Paired[Any]:
        push = functools.partial(self.by, self.operation.separately)
        return pull_back(push, known, linear, cotangents)

    def split(self, x: Paired[Any], known: Paired[Any]) -> Paired[Any] | None:
        if is_empty(without(x.primal, known.primal)):
            return self.by(self.operation.reverse, x)
        # At a higher order, some of the primals are themselves tangents.
        return self.by(self.operation.separately, x) if self.order > 1 else None

    def known_part(self, x: Paired[Any], known: Paired[Any], y: Paired[Any]) -> Smaller | None:
        is_known = is_empty(without(x.primal, known.primal))
        return (self.operation, x.primal, y.primal) if is_known else None

    def batch(self, batch: Batch[Paired[Any]]) -> Mapped[Paired[Any]]:
        mapped = rebuilt(batch.operands, batch.axes)
        has_a_first = not (batch.mesh_axis or is_symbolic(batch.size) or batch.size == 0)
        if self.order == 1 and is_empty(mapped.primal) and has_a_first:
            x = batch.along(0, shared=jax.tree.leaves(batch.names.primal))
            y = ManyTangents(self.operation)(x)
            return Mapped(y, unmapped=Paired(y.primal, None))
        to_copy = jax.tree.leaves(only(batch.names.tangent, mapped.primal))
        only_tangents = without(mapped.tangent, mapped.primal)
        if self.order > 1 or not is_empty(only_tangents) or not all(map(batch.can_copy, to_copy)):
            return self._batch_separately(batch)
        # Each tangent can be mapped just as its primal is, so `jvp` and `vmap` may change places.
        shared = without(batch.operands.primal, mapped.primal)
        x = batch.along(0, shared=named(Paired(shared, shared)))

        def run(moved: Any) -> Any:
            each = jax.vmap(lambda own: self.operation(overlaid(moved, own)))
            return each(only(moved, mapped.primal))

        return Mapped(Paired(*jvp_of(run, x.primal, x.tangent)))

    def _batch_separately(self, batch: Batch[Paired[Any]]) -> Mapped[Paired[Any]]:
        """`jacfwd` needs the results that no mapped tangent reaches to stay unmapped."""

        def orders(name: str) -> set[int]:
            """Those in which an array is a tangent."""
            path = name.split("/")[: self.order]
            return {order for order, field in enumerate(path) if field == "tangent"}

        def is_mapped(result: str) -> bool:
            return any(orders(operand) <= orders(result) for operand in batch.axes)

        def run(x: Paired[Any]) -> tuple[Paired[Any], Paired[Any]]:
            y = self.by(self.operation.separately, x)
            mapped = rebuilt(y, {name: a for name, a in named(y).items() if is_mapped(name)})
            return mapped, without(y, mapped)

        mapped, unmapped = jax.vmap(run, (batch.in_axes,), out_axes=(0, None))(batch.operands)
        return Mapped(overlaid(mapped, unmapped), unmapped=unmapped)


@dataclasses.dataclass(frozen=True)
class ManyTangents(Dual):
    """A `Dual` whose tangents start with an axis of directions. They share one forward pass."""

    def result_types(self, types: Paired[Any]) -> Paired[Any]:
        directions = jax.tree.leaves(types.tangent)[0].shape[0]

        def stacked(type_: Any) -> Any:
            spec = type_.sharding.spec
            sharding = type_.sharding.update(spec=spec.update(partitions=(None, *spec.partitions)))
            return type_.update(shape=(directions, *type_.shape), sharding=sharding)

        y = super().result_types(types)
        return Paired(y.primal, jax.tree.map(stacked, y.tangent))

    def by(self, way: Callable[[Any, Any], tuple[Any, Any]], x: Paired[Any]) -> Paired[Any]:
        each = functools.partial(Dual.by, self, way)
        if way != self.operation.forward:
            return jax.vmap(each, (Paired(None, 0),), out_axes=Paired(None, 0))(x)
        y = jax.vmap(each, (Paired(None, 0),))(x)  # A fused pass gives its results for each.
        return Paired(jax.tree.map(lambda copies: copies[0], y.primal), y.tangent)

    def batch(self, batch: Batch[Paired[Any]]) -> Mapped[Paired[Any]]:
        return self._batch_separately(batch)

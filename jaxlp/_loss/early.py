"""A weighted sum of losses, whose gradient is found early: in the pass that finds its value.

The cotangent of a scalar is a mere factor on its gradient. So the gradient can be found before that
cotangent is known, while the logits are still at hand. An f32 gradient is then scaled on the way
back. One that has been rounded serves only a cotangent of 1. For any other, the backward pass makes
the gradient anew, and the early one is never computed.
"""

import dataclasses
import functools
from typing import Any

import jax
from jax import Array

from jaxlp._core.jax_internals.tracing import is_one
from jaxlp._core.operation.base import Smaller, X
from jaxlp._core.operation.batch import Batch, Mapped
from jaxlp._core.operation.composite import Composite
from jaxlp._core.operation.modes import TwoModes
from jaxlp._core.records import along, is_empty, jvp_of, named, omit, rebuilt, record
from jaxlp._core.weighting import weighted
from jaxlp._loss.function import PerToken, Terms


@record
class Weighted:
    inputs: Any
    weights: Array = along(default=None)


@record
class Summed:
    each: PerToken
    total: Array = along(default=None)


@dataclasses.dataclass(frozen=True)
class Total(TwoModes[Weighted, Summed], Composite[Weighted, Summed]):
    """`example_axes` counts those that `vmap` has put before the tokens'."""

    terms: Terms[Any]
    example_axes: int = 0

    def parts(self, x: Weighted) -> Summed:
        each = self.terms(x.inputs)
        return Summed(each, self._sum(x.weights, each.loss))

    def separately(self, x: Weighted, dx: Weighted) -> tuple[Summed, Summed]:
        return jvp_of(self.parts, x, dx)

    def reverse(self, x: Weighted, dx: Weighted) -> tuple[Summed, Summed]:
        found = None
        if not is_empty(dx.inputs):
            found = self.terms.with_gradient(x.inputs, x.weights, dx.inputs)
        if found is None:
            return self.separately(x, dx)
        each, gradient = found

        # The usual route runs only as far as something uses it.
        usual, d_usual = jvp_of(self.parts, x, Weighted(dx.inputs))
        if self.terms.is_rounded:
            each, gradient = _Results()(_Routes(usual=usual.each, early=(each, gradient)))
            slope = self.terms.slope(x.inputs, gradient, dx.inputs)
            dy = _Tangents()(_Routes(usual=d_usual, early=slope))
        else:
            dy = Summed(d_usual.each, self.terms.slope(x.inputs, gradient, dx.inputs))

        total, by_weights = jvp_of(lambda w: self._sum(w, each.loss), x.weights, dx.weights)
        if by_weights is not None:
            dy = Summed(dy.each, dy.total + by_weights)
        return Summed(each, total), dy

    def batch(self, batch: Batch[Weighted]) -> Mapped[Summed]:
        mapped = tuple(named(batch.in_axes.inputs))
        if self.terms.is_rounded or not mapped:  # No example's cotangent is known to be 1.
            return super().batch(batch)
        total = Total(_Examples(self.terms, mapped), self.example_axes + 1)
        return Mapped(total(batch.along(0, shared=jax.tree.leaves(batch.names.inputs))))

    def _sum(self, weights: Array, losses: Array) -> Array:
        return weighted(weights, losses).sum(range(self.example_axes, losses.ndim))


@dataclasses.dataclass(frozen=True)
class _Examples(Terms[X]):
    """Terms under `vmap`. The inputs that `mapped` names start with its axis."""

    terms: Terms[X]
    mapped: tuple[str, ...]

    def _axes(self, x: X) -> X:
        return rebuilt(x, dict.fromkeys(self.mapped, 0))

    def __call__(self, x: X) -> PerToken:
        return jax.vmap(self.terms, (self._axes(x),))(x)

    def with_gradient(self, x: X, weights: Array, moving: X) -> tuple[PerToken, Any] | None:
        if omit(named(moving), self.mapped):  # A shared input would need a gradient for each.
            return None
        each = functools.partial(self.terms.with_gradient, moving=moving)
        return jax.vmap(each, (self._axes(x), 0))(x, weights)

    def slope(self, x: X, gradient: Any, dx: X) -> Array:
        return jax.vmap(self.terms.slope, (self._axes(x), 0, 0))(x, gradient, dx)


@record
class _Routes:
    """The same numbers, from the usual route and from the early one."""

    usual: Any
    early: Any


@dataclasses.dataclass(frozen=True)
class _Results(Composite[_Routes, tuple[PerToken, Any]]):
    """Each token's results, and the early gradient.

    Dead-code elimination leaves the route that is needed. Where it does not run, the results come
    from the usual one, so that XLA can still drop an unused gradient.
    """

    def parts(self, x: _Routes) -> tuple[PerToken, Any]:
        if x.early is None:
            return x.usual, None
        each, gradient = x.early
        return x.usual or each, gradient

    def pruned(self, x: _Routes, y: tuple[PerToken, Any], used: tuple[PerToken, Any]) -> Smaller:
        each, _ = y
        _, gradient = used
        if is_empty(gradient):
            return (self, _Routes(x.usual, None), (each, None)) if x.usual else (self, x, y)
        return self, _Routes(None, x.early), y

    def batch(self, batch: Batch[_Routes]) -> Mapped[tuple[PerToken, Any]]:
        return Mapped(self(batch.along(0)))


@dataclasses.dataclass(frozen=True)
class _Tangents(Composite[_Routes, Summed]):
    """Those of the usual route. On the way back, a cotangent of 1 takes the early one."""

    def parts(self, x: _Routes) -> Summed:
        return x.usual

    def transpose(self, known: _Routes, linear: _Routes, cotangents: Summed) -> _Routes:
        if is_empty(cotangents.each) and is_one(cotangents.total):
            return _Routes(usual=None, early=cotangents.total)
        return _Routes(usual=cotangents, early=None)

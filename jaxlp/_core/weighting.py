"""Factors on losses that may be infinite, where 0 times infinity has to be 0."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import mlir

from jaxlp._core.arithmetic import added_up
from jaxlp._core.batch import Batch, Mapped
from jaxlp._core.operation import Function, Operation
from jaxlp._core.specs import resharded, spec_of
from jaxlp._core.types import Arrays, Types


def is_dropped(weights: Array, losses: Array) -> Array:
    """Where a weight of 0 meets an infinite loss. Such a token adds 0 to every derivative too."""
    return (resharded(weights, spec_of(losses)) == 0) & jnp.isinf(losses)


def weighted(weights: Array, losses: Array) -> Array:
    """Each token's loss times its weight."""
    counted = jnp.where(is_dropped(weights, losses), 0, losses)
    return factored(resharded(weights, spec_of(losses)), counted)


def over_the_rest(mean: Array, share: Array | None) -> Array:
    """`mean / (1 - share)`, which takes a share of 0 out of the divisor and its derivative."""
    return mean if share is None else _over_the_rest(mean, share)


@jax.custom_jvp
def _over_the_rest(mean: Array, share: Array) -> Array:
    return mean  # A real division would hide that a gradient starts from a cotangent of 1.


@functools.partial(_over_the_rest.defjvp, symbolic_zeros=True)
def _over_the_rest_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (mean, share), (d_mean, d_share) = primals, tangents
    terms = [] if isinstance(d_mean, SymbolicZero) else [d_mean]
    if not isinstance(d_share, SymbolicZero):
        terms.append(d_share * mean)
    return _over_the_rest(mean, share), added_up(terms)


@jax.custom_jvp
def factored(factor: Array, loss: Array) -> Array:
    """`factor * loss`, which is 0 if one is 0 and the other is infinite.

    Tangents and cotangents count as factors too. So an infinite loss has an infinite derivative in
    its factor, but passes nothing back if it is not used.
    """
    return _zero_wins(factor, loss)


@functools.partial(factored.defjvp, symbolic_zeros=True)
def _factored_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (factor, loss), (d_factor, d_loss) = primals, tangents
    terms = [] if isinstance(d_loss, SymbolicZero) else [factor * d_loss]
    if not isinstance(d_factor, SymbolicZero):
        terms.append(_bilinear(d_factor, loss))
    return factored(factor, loss), added_up(terms)


def _zero_wins(left: Array, right: Array) -> Array:
    undefined = ((left == 0) & jnp.isinf(right)) | ((right == 0) & jnp.isinf(left))
    return jnp.where(undefined, 0, left * right)


def _bilinear(left: Array, right: Array) -> Array:
    left, right = jnp.broadcast_arrays(left, right)
    return _ZeroWins()(left=left, right=right)["product"]


@dataclasses.dataclass(frozen=True)
class _ZeroWins(Operation):
    """JAX could not transpose `_zero_wins`, because that compares a tangent with 0."""

    def result_types(self, types: Types) -> Types:
        return {"product": types["left"].update(weak_type=False)}

    def lowering(self, ctx: mlir.LoweringRuleContext, platform: str | None, x: Types) -> Function:
        return lambda x: {"product": _zero_wins(**x)}

    def batch(self, batch: Batch) -> Mapped:
        return Mapped({"product": _bilinear(**batch.along(0))})

    def jvp(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        terms = [self(**x | {name: tangent})["product"] for name, tangent in dx.items()]
        return self(**x), {"product": added_up(terms)}

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        (name,) = linear
        return {name: self(**known, **{name: cotangents["product"]})["product"]}

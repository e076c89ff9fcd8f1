"""The one way from a function of rows of logits to its results, for arrays and heads alike.

    arrays:  the function, once, on all the tokens
    heads:   the loop, whose body makes a chunk's logits and applies the function (head/body.py)

Arrays go through the loop too if they have masks or go to a user's function, so that only a chunk
of them is copied. Either is wrapped in a `Total` (early.py) if the losses are summed and that can
save a pass.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxlp._core.sharding.specs import resharded, spec_of
from jaxlp._core.weighting import over_the_rest
from jaxlp._loss.early import Summed, Total, Weighted
from jaxlp._loss.function import Given, PerToken, RowFunction, Terms, where_kept
from jaxlp._loss.head.body import Inputs
from jaxlp._loss.head.sampled import applying
from jaxlp._loss.head.terms import InChunks
from jaxlp._loss.tokens import Tokens


class Reduced(NamedTuple):
    """`aux` is 0 for each token that is not `counted`."""

    loss: Array
    aux: Any
    counted: Array


def over_tokens(function: RowFunction, tokens: Tokens, given: Given) -> Reduced:
    """Applies `function` to the logits of `tokens`, and weights and reduces its losses."""
    x = Inputs(tokens.kept, tuple(side.as_operand() for side in tokens.sides), given)
    terms: Terms[Inputs] = _AtOnce(function)
    early = tokens.finds_gradient_early
    if tokens.has_heads or function.is_users or any(side.masks for side in tokens.sides):
        terms = InChunks(applying(x.logits, tokens.may_skip and function.may_wait, function))
        early &= tokens.has_heads  # Without a product to save, it would only take more room.

    found = (
        Total(terms)(Weighted(x, tokens.weights(tokens.reduction))) if early else Summed(terms(x))
    )
    if isinstance(terms, InChunks):  # Each device that splits the classes has given a term.
        found = jax.tree.map(tokens.logits.classes.sum, found)

    losses = loss = found.each.loss
    if found.total is not None:
        loss = over_the_rest(found.total, tokens.dropped_share(losses))
    elif losses is not None:
        loss = tokens.reduced(losses)
    counted = tokens.counted(losses)
    return Reduced(loss, jax.tree.map(lambda y: where_kept(counted, y), found.each.aux), counted)


@dataclasses.dataclass(frozen=True)
class _AtOnce(Terms[Any]):
    """The function of whole arrays."""

    function: RowFunction

    is_rounded = True

    def __call__(self, x: Any) -> PerToken:
        return self.function.values(x.logits, x.given)

    def with_gradient(self, x: Any, weights: Array, moving: Inputs) -> tuple[PerToken, Any] | None:
        side = moving.only_side
        if side is None:
            return None
        return self.function.with_gradient(x.logits, x.given, PerToken(weights), side)

    def slope(self, x: Inputs, gradient: Any, dx: Inputs) -> Array:
        (tangent,) = jax.tree.leaves(dx)
        return (resharded(gradient.values, spec_of(tangent)) * tangent).sum(dtype=x.logits[0].wide)

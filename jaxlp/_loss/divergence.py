"""KL and Jensen-Shannon divergences between a student and a teacher."""

import dataclasses
from collections.abc import Hashable

import jax
from jax import Array

from jaxlp._core.arguments import Data, compiled
from jaxlp._core.jax_internals.tracing import min_dim
from jaxlp._core.records import record, static
from jaxlp._core.sharding.specs import mesh_of, open_axes, resharded, spec_of
from jaxlp._core.types import F64
from jaxlp._loss.arguments import check_divergence
from jaxlp._loss.dense import Dense, Gradient
from jaxlp._loss.function import PerToken, RowFunction, Sides
from jaxlp._loss.head.head import AnyLogits
from jaxlp._loss.logits import Logits
from jaxlp._loss.over_tokens import over_tokens
from jaxlp._loss.pair import formula
from jaxlp._loss.pair.rows import Pair
from jaxlp._loss.softmax.rows import Query
from jaxlp._loss.tokens import Tokens


def divergence(
    student: Logits | Data,
    teacher: Logits | Data,
    *,
    beta: float = 0.0,
    temperature: Data = 1.0,
    reduction: str = "mean",
    weights: Data | None = None,
    mask: Data | None = None,
    vocab_axis_name: Hashable | None = None,
) -> Array:
    """Computes a KL or Jensen-Shannon divergence between a student and a teacher, in f32.

    `beta` chooses how each token's two distributions are compared::

        S = softmax(student / temperature)
        T = softmax(teacher / temperature)

        beta = 0:  KL(T, S) = sum(T * log(T / S))
        beta = 1:  KL(S, T)
        between:   beta * KL(T, M) + (1 - beta) * KL(S, M),  M = beta * T + (1 - beta) * S

    It is differentiable in both sides, and a constant teacher costs no gradient. For two heads, a
    summed or averaged divergence and the student's gradients take four matrix products.

    Args:
      student: `[..., V]` floats, or a `Logits`. The leading axes are the tokens.
      teacher: The same, with as many classes. Its depth, cap, scale and padding may differ.
      beta: A constant in `[0, 1]`.
      temperature: Positive divisors that broadcast to the tokens. They may be traced, and are
        differentiable. The result is not multiplied by `temperature**2`.
      reduction: `"mean"`, `"sum"`, or `"none"` for each token's divergence. The mean divides by the
        sum of `abs(weights)` over the tokens that are not ignored, and is 0 if that sum is.
      weights: Differentiable factors that broadcast to the tokens. Bool weights act as a mask.
      mask: An array of any dtype that broadcasts to the tokens. Where it is 0, a token is ignored.
      vocab_axis_name: Inside `shard_map`, the mesh axis that splits the columns of both sides.

    Returns:
      The divergence in nats. It is f32, or f64 for f64 logits.

    Edge cases:
      - Equal logits give exactly 0 with a zero gradient, and no token's divergence is negative.
      - An ignored token has a result and derivatives of exactly 0, whatever its rows hold.
      - A token whose weight is 0 is ignored too, if its divergence is infinite.
      - A logit of `-inf` masks its class. `KL(T, S)` is `+inf` if only `S` masks a class.
      - A NaN or `+inf` logit, or a row that is all `-inf`, gives NaN.

    Example:
      >>> student, teacher = jnp.array([[0.0, 0.0]]), jnp.log(jnp.array([[0.9, 0.1]]))
      >>> print(f"{jaxlp.divergence(student, teacher):.4f}")
      0.3681
    """
    arguments = student, teacher, beta, temperature, reduction, weights, mask, vocab_axis_name
    return _divergence(*check_divergence(*arguments))


@compiled("beta", unless=Tokens.needs_a_known_cotangent)
def _divergence(tokens: Tokens, beta: float) -> Array:
    sides = tokens.sides
    if any(side.wide == F64 for side in sides):
        sides = tuple(side.in_f64() for side in sides)
    tokens = dataclasses.replace(tokens, sides=_split_alike(sides))
    given = _Given(Query(tokens.labels, tokens.scales()), beta)
    return over_tokens(RowFunction(_divergences, _divergences_with_gradient), tokens, given).loss


def _split_alike(sides: tuple[AnyLogits, ...]) -> tuple[AnyLogits, ...]:
    """A mesh has to cut both sides at the same classes. A head gives way to an array."""
    mesh = mesh_of(jax.tree.map(jax.typeof, sides))
    if not open_axes(mesh, mesh.manual_axes):
        return sides
    arrays = [side for side in sides if isinstance(side, Dense)]
    if sides[0].classes.length != sides[1].classes.length:
        narrower = min_dim(*(side.classes.length for side in sides))
        width = arrays[0].classes.length if len(arrays) == 1 else narrower
        sides = tuple(side.resized(width) for side in sides)
    dense = [side for side in sides if isinstance(side, Dense)]  # As they are now.
    if len(dense) < 2:
        return sides
    spec = next(filter(any, (spec_of(side.rows) for side in sides)), spec_of(sides[0].rows))
    return tuple(dataclasses.replace(side, values=resharded(side.rows, spec)) for side in dense)


@record
class _Given:
    query: Query
    beta: float = static()

    def only(self, kept: Array) -> "_Given":
        return _Given(self.query.only(kept), self.beta)

    @property
    def heavier(self) -> int:
        """The side with the larger weight in the mixture, which the kernels take as their own."""
        return int(self.beta > 0.5)

    def pair(self, sides: Sides) -> Pair:
        own, other = sides[self.heavier], sides[1 - self.heavier]
        return Pair(own, other, self.query, min(self.beta, 1 - self.beta))


def _divergences(sides: Sides, given: _Given) -> PerToken:
    return PerToken(formula.row_divergence(given.pair(sides)))


def _divergences_with_gradient(
    sides: Sides, given: _Given, cotangents: PerToken, of: int
) -> tuple[PerToken, Gradient] | None:
    if sides[0].classes.axes:
        return None
    side = "own" if of == given.heavier else "other"
    losses, gradient = formula.with_gradient(given.pair(sides), cotangents.loss, side)
    return PerToken(losses), Gradient(gradient)

"""The product of a softmax's Fisher matrix with a tangent."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arguments import Data, compiled
from jaxlp._core.loop.body import Chunk
from jaxlp._core.loop.loop import in_chunks
from jaxlp._core.records import floats_of, jvp_of, nonzero, overlaid
from jaxlp._core.sharding.specs import resharded, spec_of
from jaxlp._loss.arguments import as_gradient_of, check_fisher_product
from jaxlp._loss.dense import Dense, Gradient
from jaxlp._loss.function import PerToken, RowFunction, Sides, where_kept
from jaxlp._loss.head.body import Applying, Inputs
from jaxlp._loss.head.head import AnyLogits
from jaxlp._loss.logits import Logits
from jaxlp._loss.softmax.distribution import Distribution
from jaxlp._loss.softmax.gradients import in_two_passes
from jaxlp._loss.softmax.operations import softmax
from jaxlp._loss.softmax.rows import Query, Rows
from jaxlp._loss.tokens import Tokens

_Logits = TypeVar("_Logits", Logits, Array)


def fisher_product(
    logits: _Logits,
    tangent: _Logits,
    *,
    temperature: Data = 1.0,
    reduction: str = "mean",
    weights: Data | None = None,
    mask: Data | None = None,
    vocab_axis_name: Hashable | None = None,
) -> _Logits:
    """Multiplies a tangent by the Fisher matrix of the tokens' distributions.

    That matrix is also the Gauss-Newton matrix of the cross-entropy, for any labels. The result is
    the gradient, in the arrays of `logits`, of the reduced `sum(c * z)`, with `c` held constant::

        z = logits / temperature,  and dz is its tangent
        p = softmax(z)
        c = p * (dz - sum(p * dz))

    It leaves out the curvature of a head and of a cap, so the matrix is never indefinite. From a
    head it takes five matrix products, and holds the logits of one chunk of tokens at a time.

    Args:
      logits: `[..., V]` floats, or a `Logits`. The leading axes are the tokens.
      tangent: The same, with the same shapes and dtypes, as `jax.jvp` of a model returns it.
      temperature: Positive divisors that broadcast to the tokens. They may be traced.
      reduction: `"mean"` or `"sum"`. The mean divides by the sum of `abs(weights)` over the tokens
        that are not ignored, and is 0 if that sum is.
      weights: Factors that broadcast to the tokens. Bool weights act as a mask.
      mask: An array of any dtype that broadcasts to the tokens. Where it is 0, a token is ignored.
      vocab_axis_name: Inside `shard_map`, the mesh axis that splits the columns.

    Returns:
      An array or a `Logits` like `logits`, as `jax.vjp` of the model takes it.

    Edge cases:
      - An ignored token adds exactly 0, whatever it holds, and so does a class that is masked.
      - A NaN or `+inf` in `z`, or a row that is all `-inf`, gives NaN.

    Example:
      >>> print(jaxlp.fisher_product(jnp.zeros((1, 2)), jnp.array([[1.0, 0.0]])))
      [[ 0.25 -0.25]]
    """
    arguments = logits, tangent, temperature, reduction, weights, mask, vocab_axis_name
    return as_gradient_of(logits, _product(check_fisher_product(*arguments)))


@compiled()
def _product(tokens: Tokens) -> AnyLogits:
    if isinstance(tokens.logits, Dense):
        return dataclasses.replace(tokens.logits, values=_sloped(_of_arrays(tokens), tokens))
    return _in_the_loop(tokens)


def _of_arrays(tokens: Tokens) -> Array:
    unscaled, query = tokens.for_softmax(around_top=True)
    logits, tangent = unscaled.sides
    assert isinstance(logits, Dense)
    direction = resharded(tangent.rows, spec_of(logits.values))
    weights = tokens.weights(tokens.reduction)
    return _in_rows(logits.as_operand().masked(), direction, query, weights)


@jax.custom_jvp
def _sloped(product: Array, tokens: Tokens) -> Array:
    """The product, with the loop's derivatives.

    It is found outside, because jax 0.12 cannot transpose a `jvp` that is inside a `custom_jvp`.
    """
    return product


@functools.partial(_sloped.defjvp, symbolic_zeros=True)
def _sloped_jvp(
    primals: tuple[Array, Tokens], tangents: tuple[Array, Tokens]
) -> tuple[Array, Array]:
    """Third derivatives have no kernels. In chunks, their stand-ins take little room."""
    (product, tokens), (_, d_tokens) = primals, nonzero(tangents)
    _, slope = jvp_of(_in_the_loop, tokens, d_tokens)
    return _sloped(product, tokens), slope.rows


def _in_the_loop(tokens: Tokens) -> AnyLogits:
    unscaled, query = tokens.for_softmax(around_top=True)
    logits, tangent = unscaled.sides
    function = RowFunction(_change, _change_with_gradient)
    body = (_WithTangent if tokens.has_heads else Applying).of(
        tokens.sides, tokens.may_skip, function
    )

    def total(floats: AnyLogits) -> Array:
        moved = overlaid(logits, floats)
        x = Inputs(tokens.kept, (moved.as_operand(), tangent.as_operand()), query)
        changes = moved.classes.sum(in_chunks(body, x, x.chunk_size).loss)
        return (resharded(tokens.weights(tokens.reduction), spec_of(changes)) * changes).sum()

    return jax.grad(total)(floats_of(logits))


def _in_rows(logits: Dense, tangent: Array, query: Query, weights: Array) -> Array:
    """The Hessian product of a cross-entropy. At the likeliest class, it keeps all its digits."""
    tangent = tangent.astype(logits.values.dtype)  # A higher derivative may have widened either.
    if logits.shaping.softcap is not None:
        return _through_a_cap(logits, tangent, query, weights)
    likeliest = softmax(Rows.of(query, jax.lax.stop_gradient(logits)).unrounded).top.argmax
    labels = jnp.where(query.kept, likeliest, query.skip_label)
    query = dataclasses.replace(query, labels=labels, around_top=False)

    def gradient(values: Array) -> Array:
        rows = Rows.of(query, dataclasses.replace(logits, values=values))
        _, found = in_two_passes(Distribution.nll, rows, weights, in_units=False)
        return found.values

    _, product = jax.jvp(gradient, (logits.values,), (tangent,))
    return product


def _through_a_cap(logits: Dense, tangent: Array, query: Query, weights: Array) -> Array:
    def capped(values: Array) -> Array:
        return dataclasses.replace(logits, values=where_kept(query.kept, values)).shaped()

    u, push = jax.linearize(capped, logits.values)
    product = _in_rows(Dense(u, logits.classes), push(tangent), query, weights)
    (found,) = jax.linear_transpose(push, logits.values)(product)
    return found


def _change(sides: Sides, query: Query) -> PerToken:
    """The change in `sum(c * z)`, which is 0 here. The Fisher product is its gradient."""
    return PerToken(jnp.zeros_like(query.labels, sides[0].wide))


def _change_with_gradient(
    sides: Sides, query: Query, cotangents: PerToken, of: int
) -> tuple[PerToken, Gradient]:
    logits, tangent = sides
    return _change(sides, query), Gradient(_in_rows(logits, tangent.values, query, cotangents.loss))


@dataclasses.dataclass(frozen=True)
class _WithTangent(Applying):
    """Its second head is the first one's tangent, and makes the tangent of the logits."""

    def prepared(self, chunk: Chunk, x: Inputs, is_derivative: bool) -> Inputs:
        head, tangent = self.on_shard(chunk, x)
        logits = head.prepared(chunk, is_derivative), tangent.prepared(chunk, is_derivative=True)
        return dataclasses.replace(x, logits=logits)

    def sides(self, chunk: Chunk, x: Inputs) -> Sides:
        head, tangent = self.on_shard(chunk, x)
        _, d_logits = jvp_of(lambda moved: moved.logits(chunk, x.kept), head, floats_of(tangent))
        return self.side(chunk, x, 0), dataclasses.replace(d_logits, masks=None)

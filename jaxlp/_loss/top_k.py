"""The most probable classes of each token."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arguments import Data, compiled
from jaxlp._core.jax_internals.tracing import zero_tangent
from jaxlp._core.loop.loop import in_chunks
from jaxlp._core.records import jvp_of, nonzero, record, static
from jaxlp._core.sharding.specs import resharded, spec_of
from jaxlp._core.types import Size
from jaxlp._loss.arguments import check_top_k
from jaxlp._loss.function import PerToken, RowFunction, Sides, where_kept
from jaxlp._loss.head.body import Inputs
from jaxlp._loss.head.search import Search
from jaxlp._loss.log_probs import of_tokens
from jaxlp._loss.logits import Logits
from jaxlp._loss.over_tokens import over_tokens
from jaxlp._loss.softmax.largest import largest
from jaxlp._loss.softmax.rows import Query, Rows
from jaxlp._loss.tokens import Tokens


def top_k(
    logits: Logits | Data,
    k: int,
    *,
    temperature: Data = 1.0,
    mask: Data | None = None,
    vocab_axis_name: Hashable | None = None,
) -> tuple[Array, Array]:
    """Finds each token's `k` most probable classes, and their log-probabilities.

    It has the meaning of::

        jax.lax.top_k(jax.nn.log_softmax(logits / temperature), k)

    but it sorts no row. For a `Logits` with a head, it takes one matrix product, and goes through
    the classes in tiles, so that there may be millions of them.

    Args:
      logits: `[..., V]` floats, or a `Logits`. The leading axes are the tokens.
      k: How many classes to find, from 1 to the number of classes. Under `jax.export` it may be
        symbolic.
      temperature: Positive divisors that broadcast to the tokens. They may be traced, and are
        differentiable.
      mask: An array of any dtype that broadcasts to the tokens. Where it is 0, a token is ignored.
      vocab_axis_name: Inside `shard_map`, the mesh axis that splits the columns. The classes that
        it returns then refer to the whole vocabulary.

    Returns:
      The pair `(log_probs, ids)`, both of shape `[..., k]`. The log-probabilities descend and are
      differentiable. They are f32, or f64 for f64 logits. The ids are their classes, in int32.

    Edge cases:
      - Of classes with equal logits, the lower one comes first. Masked classes come last, with
        log-probabilities of `-inf`.
      - An ignored token has log-probabilities of 0 and ids of -1, whatever its row holds.
      - A row with a NaN or `+inf`, or one that is all `-inf`, gives NaN and ids of -1.

    Example:
      >>> log_probs, ids = jaxlp.top_k(jnp.array([0.0, 2.0, 1.0]), 2)
      >>> print(f"{log_probs[0]:.4f} {log_probs[1]:.4f}", ids)
      -0.4076 -1.4076 [1 2]
    """
    return _top_k(*check_top_k(logits, k, temperature, mask, vocab_axis_name))


@compiled("k")
def _top_k(tokens: Tokens, k: Size) -> tuple[Array, Array]:
    values, ids = _of_head(tokens, k) if tokens.has_heads else _of_array(tokens, k)
    return values, where_kept(tokens.kept, ids, -1) if tokens.may_skip else ids


@record
class _Given:
    query: Query
    k: Size = static()

    def only(self, kept: Array) -> "_Given":
        return _Given(self.query.only(kept), self.k)


def _best_classes(sides: Sides, given: _Given) -> PerToken:
    return PerToken(aux=largest(Rows.of(given.query, *sides), given.k).classes)


def _of_array(tokens: Tokens, k: Size) -> tuple[Array, Array]:
    unscaled, query = jax.lax.stop_gradient(tokens).for_softmax(around_top=True)
    ids = over_tokens(RowFunction(_best_classes), unscaled, _Given(query, k)).aux
    chosen = of_tokens(tokens.passing(ids=ids))
    assert chosen.values is not None
    ids = resharded(ids, spec_of(chosen.values))
    return chosen.values, jnp.where(jnp.isnan(chosen.lse)[..., None], -1, ids)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _of_head(tokens: Tokens, k: Size) -> tuple[Array, Array]:
    tokens, query = tokens.for_softmax(around_top=True)
    x = Inputs(tokens.kept, (tokens.logits.as_operand(),), query)
    found = in_chunks(Search.of(x.logits, tokens.may_skip, k), x, x.chunk_size)
    return jax.tree.map(tokens.logits.classes.sum, found.aux)


@functools.partial(_of_head.defjvp, symbolic_zeros=True)
def _of_head_jvp(
    k: Size, primals: tuple[Tokens], tangents: tuple[Tokens]
) -> tuple[tuple[Array, Array], Any]:
    """That of the log-probabilities of the classes that it finds."""
    (tokens,), (d_tokens,) = primals, nonzero(tangents)
    values, ids = _of_head(tokens, k)
    _, d_chosen = jvp_of(lambda moved: of_tokens(moved.passing(ids=ids)), tokens, d_tokens)
    return (values, ids), (d_chosen.values, zero_tangent(ids))

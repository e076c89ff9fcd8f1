"""Draws a class for each token."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arguments import MAX_COUNT, Data, compiled
from jaxlp._core.arithmetic import columns
from jaxlp._core.jax_internals.tracing import min_dim
from jaxlp._core.loop.body import TOKENS
from jaxlp._core.records import along, is_empty, record, static
from jaxlp._core.types import Size
from jaxlp._loss.dense import resized
from jaxlp._loss.draw.operands import Drawing, Filters
from jaxlp._loss.draw.operations import draw
from jaxlp._loss.function import PerToken, RowFunction, Sides, where_kept
from jaxlp._loss.logits import Logits
from jaxlp._loss.on_rows import NO_LABEL
from jaxlp._loss.over_tokens import over_tokens
from jaxlp._loss.results import Sample
from jaxlp._loss.sample_arguments import Options, check_sample
from jaxlp._loss.softmax.distribution import log_probs_of
from jaxlp._loss.softmax.largest import largest
from jaxlp._loss.softmax.operations import softmax
from jaxlp._loss.softmax.rows import Largest, Query, Rows, Statistics
from jaxlp._loss.tokens import Tokens


def sample(
    key: Array,
    logits: Logits | Data,
    *,
    temperature: Data = 1.0,
    top_k: Data | None = None,
    top_p: Data | None = None,
    min_p: Data | None = None,
    max_kept: int | None = None,
    mask: Data | None = None,
    vocab_axis_name: Hashable | None = None,
) -> Sample:
    """Draws one class for each token, from `softmax(logits / temperature)` after some filters.

    Each filter acts on what the one before left: first `min_p`, then `top_k` and `max_kept`, and
    then `top_p`. They are exact however many classes survive, and no row is sorted. `temperature`
    and the three filters broadcast to the tokens, and may be traced.

    Args:
      key: One PRNG key, or an array of keys shaped like the tokens. With such an array, a token's
        draw depends only on its own key, logits and options.
      logits: `[..., V]` floats, or a `Logits`. The leading axes are the tokens.
      temperature: Divisors of the logits. A temperature of 0 takes the first largest logit, and
        reports everything else as a temperature of 1 does.
      top_k: Keeps this many classes. An integer of 0 or less keeps all.
      top_p: In `[0, 1]`. Keeps the fewest classes that have at least this share of the survivors'
        probability, and always one.
      min_p: In `[0, 1]`. Keeps the classes that are at least this share as probable as the first.
      max_kept: A static bound on the number of survivors. With it, the result lists them.
      mask: An array of any dtype that broadcasts to the tokens. Where it is 0, a token is ignored.
      vocab_axis_name: Inside `shard_map`, the mesh axis that splits the columns. The key and the
        options are then equal on its devices, and the classes refer to the whole vocabulary.

    Returns:
      A `Sample`. It records a draw, so its derivatives are 0.

    Edge cases:
      - Of classes with equal logits, the lower one comes first. A masked class never survives.
      - An ignored token has an id of -1 and log-probabilities of 0, and keeps no class.
      - A NaN or `+inf` in `logits / temperature`, a row that is all `-inf`, or an option in an
        array that is out of range gives an id of -1 and NaN, and keeps no class.

    Example:
      >>> logits = jnp.log(jnp.array([0.1, 0.6, 0.3]))
      >>> drawn = jaxlp.sample(jax.random.key(0), logits, top_p=0.8, max_kept=3)
      >>> print(drawn.ids, f"{drawn.log_probs:.4f} {drawn.filtered_log_probs:.4f}", drawn.kept)
      2 -1.2040 -1.0986 [ 1  2 -1]
    """
    arguments = key, logits, temperature, top_k, top_p, min_p, max_kept, mask, vocab_axis_name
    return _sample(*check_sample(*arguments))


@compiled()
def _sample(tokens: Tokens, options: Options) -> Sample:
    tokens, options = jax.lax.stop_gradient((tokens, options))
    tokens, options, is_greedy = options.for_each_token(tokens)
    unscaled, query = tokens.for_softmax(around_top=True)
    points = where_kept(~is_greedy, options.points(tokens))
    given = _Given(query, _filters(options, query), points, options.max_kept)
    found: Sample = over_tokens(RowFunction(_draw_each, may_wait=False), unscaled, given).aux
    kept = None if found.kept is None else where_kept(tokens.kept, found.kept, -1)
    return dataclasses.replace(found, ids=where_kept(tokens.kept, found.ids, -1), kept=kept)


def _filters(options: Options, query: Query) -> Filters:
    depth = most = None
    if options.min_p is not None:
        scale = 1 if query.scales.row_scale is None else query.scales.row_scale
        depth = -jnp.log(options.min_p) / scale
    if options.top_k is not None:
        most = jnp.where(options.top_k > 0, options.top_k - 1, MAX_COUNT)
    if options.max_kept is not None:
        most = jnp.full_like(query.labels, MAX_COUNT) if most is None else most
        most = jnp.minimum(most, options.max_kept - 1)
    return Filters(depth, most, options.top_p)


@record
class _Given:
    query: Query
    filters: Filters
    points: Array = along(TOKENS, ...)
    max_kept: Size | None = static()

    def only(self, kept: Array) -> "_Given":
        return dataclasses.replace(self, query=self.query.only(kept))


def _draw_each(sides: Sides, given: _Given) -> PerToken:
    rows = Rows.of(given.query, *sides).unrounded
    statistics = softmax(rows)
    top, sums = statistics.top, statistics.sums
    # Without a distribution, a row's statistics would not describe it.
    is_valid = jnp.isfinite(given.query.scales.tempered(top.max) + sums.rest)
    is_valid &= top.argmax != NO_LABEL
    readable = dataclasses.replace(rows, query=given.query.only(given.query.kept & is_valid))
    drawn = draw(Drawing(readable, top, sums.rest, given.filters, given.points))

    def log_probs(rest: Array) -> Array:
        among = Statistics(top, dataclasses.replace(sums, rest=rest))
        chosen = Largest(drawn.logits[..., None], drawn.ids[..., None])
        return jnp.where(is_valid, log_probs_of(chosen, rows, among)[..., 0], jnp.nan)

    unfiltered = log_probs(sums.rest)
    filtered = unfiltered if is_empty(given.filters) else log_probs(drawn.weights)
    kept = None
    if given.max_kept is not None:
        best = largest(rows, min_dim(given.max_kept, rows.classes.total)).classes
        best = resized(best, -1, given.max_kept)
        survives = is_valid[..., None] & (columns(best) <= drawn.others[..., None])
        kept = jnp.where(survives, best, -1)
    return PerToken(aux=Sample(jnp.where(is_valid, drawn.ids, -1), unfiltered, filtered, kept))

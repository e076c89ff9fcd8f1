"""Log-probabilities of chosen classes, with each token's entropy."""

import dataclasses
from collections.abc import Hashable, Mapping

import jax.numpy as jnp

from jaxlp._core.arguments import Data, compiled
from jaxlp._core.arithmetic import nan_unless
from jaxlp._core.body import TOKENS, DTypes
from jaxlp._core.signature import Axes
from jaxlp._core.specs import resharded, spec_of
from jaxlp._core.types import Arrays, sum_dtype
from jaxlp._loss.arguments import check_log_probs
from jaxlp._loss.distribution import Distribution
from jaxlp._loss.head import HeadLoss
from jaxlp._loss.logits import Logits
from jaxlp._loss.over_head import over_head
from jaxlp._loss.results import LogProbs
from jaxlp._loss.softmax import softmax
from jaxlp._loss.tokens import Tokens, own_logits
from jaxlp._loss.types import RowOptions


def log_probs(
    logits: Logits | Data,
    ids: Data | None = None,
    *,
    temperature: Data = 1.0,
    mask: Data | None = None,
    ignore_index: int | None = -100,
    vocab_axis_name: Hashable | None = None,
) -> LogProbs:
    """Computes the log-probabilities of chosen classes, and each token's entropy.

    The results are all differentiable, and are defined by::

        z = logits / temperature
        lse = logsumexp(z)
        values = z[ids] - lse
        entropy = sum(exp(z - lse) * (lse - z))

    For a `Logits` with a head, the results and their gradients take four matrix products.

    Args:
      logits: `[..., V]` floats, or a `Logits`. The leading axes are the tokens.
      ids: `[...]` integers, or `[..., M]` for `M` classes of each token, which may repeat. Leave
        them out if you need only the entropy and `lse`.
      temperature: Positive divisors that broadcast to the tokens. They may be traced, and are
        differentiable.
      mask: An array of any dtype that broadcasts to the tokens. Where it is 0, a token is ignored.
      ignore_index: An id whose value is 0, or `None` for no such id. A token with no other id is
        ignored.
      vocab_axis_name: Inside `shard_map`, the mesh axis that splits the columns. `ids` then refer
        to the whole vocabulary.

    Returns:
      A `LogProbs` of `values`, `entropy` and `lse`, in f32, or in f64 for f64 logits.

    Edge cases:
      - An ignored token has results and derivatives of exactly 0, whatever its row and ids hold.
      - Any other id outside the classes gives NaN, and a NaN gradient for its row.
      - A logit of `-inf` masks its class, which then adds nothing to the entropy.
      - A NaN or `+inf` in `z`, or a row that is all `-inf`, gives NaN.

    Example:
      >>> found = jaxlp.log_probs(jnp.array([[2.0, 0.0, 0.0]]), jnp.array([1]))
      >>> print(f"{found.values[0]:.4f} {found.entropy[0]:.4f}")
      -2.2395 0.6656
    """
    return of_tokens(check_log_probs(logits, ids, temperature, mask, ignore_index, vocab_axis_name))


@compiled()
def of_tokens(tokens: Tokens) -> LogProbs:
    source = tokens.source
    rows = tokens.row_options(around_top=True)
    x = tokens.row_operands()
    if source.projection is None:
        x["logits"] = own_logits(source)
        found = _results(Distribution(softmax(x, rows), x, rows), x, rows)
    else:
        found = over_head(HeadLogProbs(source.projection, rows, "picks" in x), source, x)
    values = found.get("values")
    if values is not None and tokens.given["ids"].ndim < values.ndim:
        values = values[..., 0]
    return LogProbs(values, found["entropy"], found["lse"])


def _results(distribution: Distribution, x: Arrays, rows: RowOptions) -> Arrays:
    kept = resharded(x["labels"] != rows.skip_label, spec_of(distribution.lse))
    results = {"entropy": distribution.entropy(), "lse": distribution.lse}
    results = {name: jnp.where(kept, result, 0) for name, result in results.items()}
    if "picks" in x:
        asked = kept[..., None] & (x["picks"] != rows.skip_label)
        values = nan_unless(rows.classes.contains(x["picks"]) | ~asked, -distribution.surprise())
        results["values"] = jnp.where(asked, values, 0)
    return results


@dataclasses.dataclass(frozen=True)
class HeadLogProbs(HeadLoss):
    has_picks: bool

    @property
    def axes(self) -> Mapping[str, Axes]:
        return {**super().axes, "values": (TOKENS, "picks")}

    @property
    def results(self) -> DTypes:
        names = ("entropy", "lse", "values") if self.has_picks else ("entropy", "lse")
        return dict.fromkeys(names, sum_dtype(self.projection.dtype))

    def formula(self, distribution: Distribution, x: Arrays) -> Arrays:
        return _results(distribution, x, self.rows)

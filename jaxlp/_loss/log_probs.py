"""Log-probabilities of chosen classes, with each token's entropy."""

import dataclasses
from collections.abc import Hashable, Mapping

import jax.numpy as jnp

from jaxlp._core.arguments import Data, compiled
from jaxlp._core.body import TOKENS, DTypes
from jaxlp._core.signature import Axes
from jaxlp._core.types import Arrays, resharded, spec_of, sum_dtype
from jaxlp._loss.arguments import check_log_probs
from jaxlp._loss.distribution import Distribution, nan_unless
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
    """The log-probabilities of `ids` under `softmax(logits / temperature)`, and its entropy.

    From a head, the results and their gradients take four matrix products.

    Args:
      logits: `[..., V]` floats or a `Logits`. `-inf` masks a class.
      ids: `[...]` integers, or `[..., M]` for M classes a token, which may repeat. An id outside
        the classes gives NaN, and a NaN gradient for its row.
      temperature: positive, and broadcasts to the tokens. It may be traced, and is differentiable.
      mask: broadcasts to the tokens. Where it is 0, the token is ignored: its results and
        derivatives are 0, and its row is not read.
      ignore_index: an id that gives 0. A token with no other id is ignored.
      vocab_axis_name: inside `shard_map`, the mesh axis that splits the columns. `ids` then refer
        to the whole vocabulary.

    Returns:
      `values`, `entropy` and `lse`, in f32 (f64 for f64 logits).

    Example:
      >>> found = jaxlp.log_probs(jnp.zeros((1, 4)), [3])
      >>> print(f"{found.values[0]:.4f} {found.entropy[0]:.4f}")
      -1.3863 1.3863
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
    if values is not None and tokens.array("ids").ndim < values.ndim:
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

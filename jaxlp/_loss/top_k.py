"""The most probable classes of each token."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import max_dim, min_dim

from jaxlp._core.arguments import Data, compiled
from jaxlp._core.arithmetic import nan_unless
from jaxlp._core.body import KEPT, TOKENS, Chunk, Derivative, DTypes, Jvp
from jaxlp._core.chunks import sliced_in_a_loop
from jaxlp._core.loop import Loop
from jaxlp._core.modes import Pair
from jaxlp._core.signature import Axes, Shard, Signature
from jaxlp._core.specs import MeshAxes, resharded, spec_of
from jaxlp._core.split import Split
from jaxlp._core.types import INT32, Arrays, Size, Types, is_symbolic, pick, sum_dtype
from jaxlp._loss import kernels
from jaxlp._loss.arguments import check_top_k
from jaxlp._loss.head import HeadBody
from jaxlp._loss.log_probs import HeadLogProbs, of_tokens
from jaxlp._loss.logits import Logits
from jaxlp._loss.over_head import head_operands
from jaxlp._loss.plain import first_of
from jaxlp._loss.product_kernel import product
from jaxlp._loss.shards import in_all_classes, own_operands
from jaxlp._loss.softmax import OnSoftmax
from jaxlp._loss.temperature import SCALES, decay, tempered
from jaxlp._loss.tokens import Tokens, own_logits
from jaxlp._loss.types import NO_LABEL

# From a head, this many classes are made at once. With millions of them, whole rows would leave
# room for so few tokens that the head would be read again and again.
_TILE = 32768


def top_k(
    logits: Logits | Data,
    k: int,
    *,
    temperature: Data = 1.0,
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
      vocab_axis_name: Inside `shard_map`, the mesh axis that splits the columns. The classes that
        it returns then refer to the whole vocabulary.

    Returns:
      The pair `(log_probs, ids)`, both of shape `[..., k]`. The log-probabilities descend and are
      differentiable. They are f32, or f64 for f64 logits. The ids are their classes, in int32.

    Edge cases:
      - Of classes with equal logits, the lower one comes first.
      - A row with a NaN or `+inf`, or one that is all `-inf`, gives NaN and ids of -1.

    Example:
      >>> log_probs, ids = jaxlp.top_k(jnp.array([0.0, 2.0, 1.0]), 2)
      >>> print(f"{log_probs[0]:.4f} {log_probs[1]:.4f}", ids)
      -0.4076 -1.4076 [1 2]
    """
    return _top_k(*check_top_k(logits, k, temperature, vocab_axis_name))


@compiled("k")
def _top_k(tokens: Tokens, k: Size) -> tuple[Array, Array]:
    source = tokens.source
    classes = source.classes
    rows = tokens.row_options(around_top=True)
    if source.projection is not None:
        loop = _TopKLoop(_HeadTopK(source.projection, rows, k), classes, source.chunk_size)
        found = loop(**head_operands(source), **tokens.row_operands(), kept=tokens.kept)
        return classes.sum(found["values"]), classes.sum(found["ids"])

    logits = jax.lax.stop_gradient(own_logits(source))
    own = _Largest(rows, _at_most(k, classes.length))(logits=logits)
    ids = _merged(own, classes.axes, k)["classes"]
    chosen = of_tokens(dataclasses.replace(tokens, given=tokens.given | {"ids": ids}))
    assert chosen.values is not None
    ids = resharded(ids, spec_of(chosen.values))
    return chosen.values, jnp.where(jnp.isnan(chosen.lse)[..., None], -1, ids)


def _at_most(k: Size, length: Size) -> Size:
    return k if is_symbolic(length) and not is_symbolic(k) else min_dim(k, length)


def _side_by_side(array: Array, over: MeshAxes) -> Array:
    """Joins the last axes of the devices along `over`."""
    length = array.shape[-1]
    return (
        Split(over, length, length * jax.lax.axis_size(over)).gathered(array, -1) if over else array
    )


def _merged(own: Arrays, over: MeshAxes, k: Size) -> Arrays:
    if not over:
        return own
    return first_of(_side_by_side(own["top"], over), _side_by_side(own["classes"], over), k)


@dataclasses.dataclass(frozen=True)
class _Largest(OnSoftmax):
    """The `k` largest shaped logits as `top`, and their `classes`."""

    k: Size

    def result_dtypes(self, x: Types) -> Mapping[str, np.dtype]:
        return {"top": sum_dtype(x["logits"].dtype), "classes": INT32}

    def signature(self, x: Types) -> Signature:
        return dataclasses.replace(super().signature(x), new_sizes={"picks": self.k})

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        shard, options = self.on(shard)
        k = _at_most(self.k, options.classes.length)
        own = kernels.largest(shard, own_operands(x, options), options, k)
        own["classes"] = in_all_classes(own["classes"], options.classes)
        return _merged(own, shard.mesh_axes(["classes"]), self.k)


@dataclasses.dataclass(frozen=True)
class _HeadTopK(HeadBody):
    """Goes through the classes in tiles, with a running list of the largest."""

    k: Size

    @property
    def axes(self) -> Mapping[str, Axes]:
        return {**super().axes, **dict.fromkeys(self.results, (TOKENS, "picks"))}

    @property
    def results(self) -> DTypes:
        return {"values": sum_dtype(self.projection.dtype), "ids": INT32}

    @property
    def new_sizes(self) -> Mapping[str, Size]:
        return {"picks": self.k}

    @property
    def _tile(self) -> Size:
        return max_dim(_TILE, 4 * self.k)

    def floats_held(self, shard: Shard, derivatives: Sequence[Derivative]) -> int:
        return min_dim(super().floats_held(shard, derivatives), self._tile)

    def values(self, chunk: Chunk, x: Arrays) -> Arrays:
        x = self.harmless(x)
        length = x["head"].shape[self.projection.class_axis("head")]
        # The first tile takes the remainder, and has at least `k` classes.
        later = 0 if is_symbolic(length, self.k) else max(length - self.k, 0) // self._tile
        first = length - later * self._tile
        in_tile = functools.partial(self._in_tile, chunk, x)
        best, sums = in_tile(0, first)
        sums = {name: array[:, None] for name, array in sums.items()}

        def step(best: Arrays, index: Array) -> tuple[Arrays, Arrays]:
            found, sums = in_tile(first + index * self._tile, self._tile)
            both = {name: jnp.concatenate([best[name], found[name]], -1) for name in best}
            return first_of(both["top"], both["classes"], self.k), sums

        if later:
            best, more = jax.lax.scan(step, best, jnp.arange(later, dtype=jnp.int32))
            sums = {name: jnp.concatenate([sums[name], more[name].T], -1) for name in sums}
        over = chunk.vocabulary.axes
        sums = {name: _side_by_side(array, over) for name, array in sums.items()}
        best = _merged(best, over, self.k)
        return self.finished(chunk, x, _normalized(best, sums, x))

    def _in_tile(
        self, chunk: Chunk, x: Arrays, start: Array | int, length: Size
    ) -> tuple[Arrays, Arrays]:
        """A tile's largest logits, and its `max` and `rest`."""
        tile = {
            name: sliced_in_a_loop(
                chunk.shard, array, start, length, self.projection.class_axis(name)
            )
            for name, array in pick(x, ["head", "bias"]).items()
        }
        real = jnp.clip(chunk.vocabulary.real_length - start, 0, length)
        wide = sum_dtype(self.projection.dtype)
        factors = pick(x | tile, ["hidden", "head", KEPT])
        classes = Split((), length, real)  # type: ignore[arg-type]
        logits = product(chunk.shard, "logits", factors, self.projection, classes, wide)
        if "bias" in tile:
            logits += tile["bias"].astype(wide)[None]

        rows = dataclasses.replace(self.rows, classes=Split((), length, length))
        operands = pick(x, ["labels", *SCALES]) | {"logits": logits, "class_limit": real[None]}
        best = kernels.largest(chunk.shard, operands, rows, _at_most(self.k, length))
        best["classes"] += chunk.vocabulary.start + start
        return best, pick(kernels.softmax(chunk.shard, operands, rows), ["max", "rest"])


def _normalized(best: Arrays, sums: Arrays, x: Arrays) -> Arrays:
    """`sums` holds each tile's statistics. Each `rest` leaves out that tile's largest term, a 1."""
    top = best["top"][:, :1]
    rise = top - sums["max"]
    factors, _ = decay(x, rise)
    beaten = jnp.where(rise == 0, 0, factors).sum(-1) + ((rise == 0).sum(-1, top.dtype) - 1)
    log_sum = jnp.log1p((factors * sums["rest"]).sum(-1) + beaten)[:, None]
    valid = jnp.isfinite(tempered(x, top) + log_sum)
    values = nan_unless(valid, tempered(x, best["top"] - top) - log_sum)
    return {"values": values, "ids": jnp.where(valid, best["classes"], -1)}


@dataclasses.dataclass(frozen=True)
class _TopKLoop(Loop):
    """Its derivative is that of the log-probabilities of the classes that it finds."""

    def jvp(self, x: Arrays, dx: Arrays) -> Pair:
        body = self.body
        assert isinstance(body, _HeadTopK)
        y = self(**x)
        ids = self.vocabulary.sum(y["ids"])
        chosen = HeadLogProbs(body.projection, body.rows, has_picks=True)
        loop = Loop(body, self.vocabulary, self.chunk_size, self.mapped)
        loop = loop.of(chosen, [(name, "ids") for name in ("picks", *chosen.results)])
        picks = jnp.where(ids < 0, NO_LABEL, ids)
        _, dy = loop.differentiated(Jvp(chosen, with_results=False), x | {"picks": picks}, dx)
        return y, pick(dy, ["values"])

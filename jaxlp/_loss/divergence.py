"""KL and Jensen-Shannon divergences between a student and a teacher."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import min_dim

from jaxlp._core.arguments import Data, compiled
from jaxlp._core.body import KEPT, VOCABULARY, Chunk, Derivative, DTypes, origin
from jaxlp._core.modes import may_meet_a_known_one
from jaxlp._core.signature import Axes, Shard
from jaxlp._core.specs import mesh_of, resharded, spec_of, with_spec
from jaxlp._core.total import TOTAL
from jaxlp._core.types import F64, Arrays, Size, sum_dtype
from jaxlp._core.weighting import over_the_rest
from jaxlp._loss.arguments import check_divergence, check_reduction
from jaxlp._loss.head import HeadBody
from jaxlp._loss.logits import Logits, Source
from jaxlp._loss.over_head import head_operands, over_head
from jaxlp._loss.pair import row_divergence
from jaxlp._loss.pair_one_pass import summed_divergence
from jaxlp._loss.products import Products
from jaxlp._loss.tokens import Tokens, own_logits
from jaxlp._loss.types import OTHER, PairOptions, Projection, RowOptions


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
    tokens, other, beta = check_divergence(
        student, teacher, beta, temperature, weights, mask, vocab_axis_name
    )
    reduction = check_reduction(reduction)
    sides = tokens.source, other
    whole_rows = all(side.projection is None and not side.classes.axes for side in sides)
    may_pay = any(may_meet_a_known_one(side.rows) for side in sides)
    if whole_rows and reduction != "none" and may_pay:
        return _in_one_pass(tokens, other, beta, reduction)
    return _divergence(tokens, other, beta, reduction)


def _in_one_pass(tokens: Tokens, other: Source, beta: float, reduction: str) -> Array:
    """Not compiled as a whole, because `jit` would hide that the cotangent is 1."""
    with jax.disable_jit(False):
        tokens, other, options = _matched(tokens, other, beta)
        x, weights = _token_operands(tokens, reduction)
        found = summed_divergence(x | _both_logits(tokens.source, other), weights, options)
        return over_the_rest(found[TOTAL], tokens.dropped_share(found["loss"], reduction))


@compiled("beta", "reduction")
def _divergence(tokens: Tokens, other: Source, beta: float, reduction: str) -> Array:
    tokens, other, options = _matched(tokens, other, beta)
    source = tokens.source
    x, weights = _token_operands(tokens, reduction)
    if source.projection is None:
        losses = row_divergence(x | _both_logits(source, other), options)
        return tokens.reduced({"loss": losses}, reduction)

    x = OTHER.joined(x, head_operands(other) if other.projection else {"logits": own_logits(other)})
    body = _HeadDivergence(
        source.projection, options.rows, other.projection, options.other_rows, options.beta
    )
    source = dataclasses.replace(source, chunk_size=source.chunk_size or other.chunk_size)
    summed_with = None if reduction == "none" else weights
    return tokens.reduced(over_head(body, source, x, summed_with), reduction)


def _matched(tokens: Tokens, other: Source, beta: float) -> tuple[Tokens, Source, PairOptions]:
    """Both sides in one precision and width. The loop wants a head first, so they may swap."""
    source = tokens.source
    if F64 in (source.wide, other.wide):
        source, other = _in_f64(source), _in_f64(other)
    if source.projection is None and other.projection is not None:
        source, other, beta = other, source, 1 - beta
    source, other = _equally_wide(source, other)
    rows = RowOptions(source.classes, source.shaping, may_skip=tokens.may_skip)
    options = PairOptions(rows, RowOptions(other.classes, other.shaping), beta)
    return dataclasses.replace(tokens, source=source), other, options


@compiled("reduction")
def _token_operands(tokens: Tokens, reduction: str) -> tuple[Arrays, Array]:
    return {"labels": tokens.labels, **tokens.scales()}, tokens.weights(reduction)


def _both_logits(source: Source, other: Source) -> Arrays:
    sides = {"logits": own_logits(source), "other_logits": own_logits(other)}
    spec = next(filter(any, map(spec_of, sides.values())), spec_of(source.rows))
    return {name: resharded(side, spec) for name, side in sides.items()}


def _in_f64(source: Source) -> Source:
    if source.wide == F64:
        return source
    if source.projection is None:
        return dataclasses.replace(source, arrays={"logits": source.rows.astype(F64)})
    return dataclasses.replace(source, projection=dataclasses.replace(source.projection, dtype=F64))


def _equally_wide(source: Source, other: Source) -> tuple[Source, Source]:
    """The loop and a mesh cut both sides at the same classes. A head gives way to an array."""
    widths = source.classes.length, other.classes.length
    types = {name: jax.typeof(x) for name, x in OTHER.joined(source.arrays, other.arrays).items()}
    if widths[0] == widths[1] or (source.projection is None and mesh_of(types).empty):
        return source, other
    width = other.classes.length if source.projection and not other.projection else min_dim(*widths)
    return _resized(source, width), _resized(other, width)


def _resized(source: Source, width: Size) -> Source:
    """With more or less padding."""
    arrays = dict(source.arrays)
    for name in set(arrays) - {"hidden"}:
        array = arrays[name]
        axis = source.projection.class_axis(name) if source.projection else -1
        if array.shape[axis] == width:
            continue
        spec = list(spec_of(array))
        spec[axis] = None  # Its Explicit mesh axes might not divide the new width.
        padding = [(0, 0, 0)] * array.ndim
        padding[axis] = (0, width - array.shape[axis], 0)
        whole = with_spec(array, jax.P(*spec))
        arrays[name] = jax.lax.pad(whole, jnp.zeros((), array.dtype), padding)
    classes = dataclasses.replace(source.classes, length=width)
    return dataclasses.replace(source, arrays=arrays, classes=classes)


@dataclasses.dataclass(frozen=True)
class _HeadDivergence(HeadBody):
    """The other side is an array, or has a head of its own."""

    other_projection: Projection | None
    other_rows: RowOptions
    beta: float

    @property
    def axes(self) -> Mapping[str, Axes]:
        other = {
            name: tuple("other_depth" if axis == "depth" else axis for axis in axes)
            for name, axes in (self.other_projection or self.projection).axes.items()
        }
        return OTHER.joined(super().axes, other)

    @property
    def results(self) -> DTypes:
        return {"loss": sum_dtype(self.projection.dtype)}

    def floats_held(self, shard: Shard, derivatives: Sequence[Derivative]) -> int:
        return super().floats_held(shard, derivatives) + shard.split(VOCABULARY).length

    def prepare(self, chunk: Chunk, name: str, array: Array) -> Array:
        if not origin(name).startswith(OTHER.prefix):
            return super().prepare(chunk, name, array)
        products = Products(self.other_projection or self.projection, chunk)
        return products.prepare(name.replace(OTHER.prefix, ""), array)

    def of_logits(self, chunk: Chunk, x: Arrays) -> Arrays:
        if self.other_projection is not None:
            _, other = OTHER.parted(x)
            logits = Products(self.other_projection, chunk).logits(other | {KEPT: x[KEPT]})
            x = x | {"other_logits": logits}
        other_rows = dataclasses.replace(self.other_rows, classes=chunk.vocabulary)
        return {"loss": row_divergence(x, PairOptions(self.rows_in(chunk), other_rows, self.beta))}

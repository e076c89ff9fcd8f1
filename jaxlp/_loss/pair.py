"""The divergence between two rows of logits, and its derivatives."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxlp._core.arithmetic import nan_unless
from jaxlp._core.signature import Shard
from jaxlp._core.types import Arrays, Types, is_float, jvp_of, omit, pick, sum_dtype
from jaxlp._core.weighting import is_dropped
from jaxlp._loss import pair_kernels
from jaxlp._loss.on_rows import LinearOnRows, OnRows
from jaxlp._loss.pair_kernels import PAIR_SUMS, PULLS
from jaxlp._loss.shards import own_operands
from jaxlp._loss.softmax import softmax
from jaxlp._loss.temperature import SCALES
from jaxlp._loss.types import OTHER, TANGENT, PairOptions, RowOptions

SIDES = ("logits", "other_logits")
# Sums of the same terms in another order agree to within this many epsilons.
_SAME_TOTAL = 16


def row_divergence(x: Arrays, options: PairOptions) -> Array:
    """Of whole rows, also where the caller splits the classes. No label may be a class."""
    return _divergence(*heavier_first(pick(x, [*SIDES, "labels", *SCALES]), options))


def heavier_first(x: Arrays, options: PairOptions) -> tuple[Arrays, PairOptions]:
    """The kernels want the larger weight on `logits`, where f32 holds it exactly."""
    if options.beta <= 0.5:
        return x, options
    exchanged = dict(zip(SIDES, (x["other_logits"], x["logits"]), strict=True))
    return x | exchanged, PairOptions(options.other_rows, options.rows, 1 - options.beta)


def _evaluate(x: Arrays, options: PairOptions) -> tuple[Array, Arrays]:
    """The divergence, and the operands that its tangent takes."""
    options = options.unrounded
    x = x | normalizers(x, options)
    sums = jax.tree.map(options.rows.classes.sum, PairSums(options)(**x))
    return divergence_of(sums, x, options.beta), x | pick(sums, PULLS)


def normalizers(x: Arrays, options: PairOptions) -> Arrays:
    own = _normalizer(x, options.rows)
    other = _normalizer(x | {"logits": x["other_logits"]}, options.other_rows)
    # Equal logits have to give exactly 0. `excess` corrects the result for this small change.
    apart = jax.lax.stop_gradient(own["total"] - other["total"])
    same = abs(apart) <= _SAME_TOTAL * jnp.finfo(apart.dtype).eps * own["total"]
    other["total"] += jnp.where(same, apart, 0)
    return OTHER.joined(own, other)


def divergence_of(sums: Arrays, x: Arrays, beta: float) -> Array:
    """`x` holds the normalizers."""
    curvature = beta * (1 - beta) if beta else 1
    value = sums["divergence"] - curvature / 2 * sums["excess"] ** 2
    value -= jax.lax.stop_gradient(jnp.minimum(value, 0))
    return nan_unless(~jnp.isnan(x["total"] + x["other_total"]), value)


def _normalizer(x: Arrays, rows: RowOptions) -> Arrays:
    """The total of a row with no distribution is NaN, and that of an ignored one is 1."""
    found = softmax(x, rows)
    total = jnp.where(x["labels"] == rows.skip_label, 1, found["rest"])
    return {"max": found["max"], "total": nan_unless(total > 0, total)}


def without_unused_infinities(x: Arrays, cotangent: Array, rows: RowOptions) -> Arrays:
    """Ignores each infinite row whose cotangent is 0, since 0 times its gradient would be NaN."""
    unused = is_dropped(cotangent, x["other_pull"])
    return x | {
        "labels": jnp.where(unused, rows.skip_label, x["labels"]),
        "other_pull": jnp.where(unused, 0, x["other_pull"]),
    }


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _divergence(x: Arrays, options: PairOptions) -> Array:
    value, _ = _evaluate(x, options)
    return value


@functools.partial(_divergence.defjvp, symbolic_zeros=True)
def _divergence_jvp(
    options: PairOptions, primals: tuple[Arrays], tangents: tuple[Arrays]
) -> tuple[Array, Array]:
    """One tangent for the terms and the totals together, so that a gradient is rounded once."""
    (x,), (dx,) = primals, tangents
    dx = {n: d for n, d in dx.items() if not isinstance(d, SymbolicZero) and is_float(d.dtype)}
    value, operands = _evaluate(x, options)
    slope = jnp.zeros_like(value)
    if sides := pick(dx, SIDES):
        own = PairTangent(options)(**TANGENT.joined(operands, sides))["slope"]
        slope += options.rows.classes.sum(own)
    if "stretch" in dx:
        ones = {"stretch": jnp.ones_like(x["stretch"])}
        _, slopes = jvp_of(lambda x: {"value": _evaluate(x, options)[0]}, x, ones)
        slope += slopes["value"] * dx["stretch"]
    return value, slope


@dataclasses.dataclass(frozen=True)
class OnPair(OnRows):
    """Also takes `other_logits`, and the `max` and `total` of both."""

    options: PairOptions

    @property
    def rows(self) -> RowOptions:
        return self.options.rows

    def for_kernel(self, shard: Shard, x: Arrays) -> tuple[Shard, Arrays, PairOptions]:
        shard, rows = self.on(shard)
        other_rows = dataclasses.replace(self.options.other_rows, classes=rows.classes)
        return shard, own_operands(x, rows), PairOptions(rows, other_rows, self.options.beta)


@dataclasses.dataclass(frozen=True)
class PairSums(OnPair):
    def result_dtypes(self, x: Types) -> Mapping[str, np.dtype]:
        return dict.fromkeys(PAIR_SUMS, sum_dtype(x["max"].dtype))

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        own = pair_kernels.sums(*self.for_kernel(shard, x))
        return {name: shard.sum(array, ["classes"]) for name, array in own.items()}


@dataclasses.dataclass(frozen=True)
class PairTangent(LinearOnRows, OnPair):
    """From the PULLS, `d_logits` and `d_other_logits` to the divergence's `slope`."""

    def is_linear(self, name: str) -> bool:
        return name.startswith(TANGENT.prefix)

    def result_dtypes(self, x: Types) -> Mapping[str, np.dtype]:
        return {"slope": x["max"].dtype}

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        return {"slope": shard.sum(pair_kernels.tangent(*self.for_kernel(shard, x)), ["classes"])}

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        x, _ = TANGENT.parted(known)
        _, moving = TANGENT.parted(linear)
        found: Arrays = {}
        for name in moving:
            found |= PairGradient(self.options, of=name)(**x, **cotangents)
        return found


@dataclasses.dataclass(frozen=True)
class PairGradient(LinearOnRows, OnPair):
    """From the PULLS and the cotangent of `slope` to `d_logits` or `d_other_logits`."""

    of: str

    def is_linear(self, name: str) -> bool:
        return name == "slope"

    def result_dtypes(self, x: Types | Arrays) -> Mapping[str, np.dtype]:
        rows = self.options.rows if self.of == "logits" else self.options.other_rows
        return {TANGENT.prefix + self.of: rows.gradient_dtype or x[self.of].dtype}

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        ((name, dtype),) = self.result_dtypes(x).items()
        x = without_unused_infinities(x, x["slope"], self.rows)
        return {name: pair_kernels.gradient(*self.for_kernel(shard, x), self.of, dtype)}

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        tangent = {name: array.astype(known[self.of].dtype) for name, array in cotangents.items()}
        return PairTangent(self.options.unrounded)(**omit(known, ["slope"]), **tangent)

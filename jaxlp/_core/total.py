"""A loop that ends in a weighted sum over the tokens, and so can find its gradients as it goes."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import mlir

from jaxlp._core.arithmetic import added_up
from jaxlp._core.batch import Batch, Mapped
from jaxlp._core.body import KEPT, TOKENS, VOCABULARY, Vjp
from jaxlp._core.loop import Loop
from jaxlp._core.modes import TwoModes
from jaxlp._core.operation import Function
from jaxlp._core.specs import plainly_typed, resharded, spec_of, with_spec
from jaxlp._core.types import Arrays, Types, omit, sum_dtype
from jaxlp._core.weighting import is_dropped

WEIGHTS = "weights"
TOTAL = "total"


@dataclasses.dataclass(frozen=True)
class Total(TwoModes):
    """Takes the loop's operands and WEIGHTS, shaped like KEPT. Returns its results and TOTAL.

    The cotangent of a scalar is a mere factor on its gradients. So they can be found before that
    cotangent is known, while each chunk still has its intermediates.

    Attributes:
      term: the result, with a value for each token, that is summed.
    """

    loop: Loop
    term: str

    def result_types(self, types: Types) -> Types:
        results = self.loop.result_types(omit(types, [WEIGHTS]))
        terms = results[self.term]
        mapped = len(self.loop.mapped)
        sharding = terms.sharding.update(spec=jax.P(*terms.sharding.spec.partitions[:mapped]))
        return {**results, TOTAL: terms.update(shape=terms.shape[:mapped], sharding=sharding)}

    def lowering(self, ctx: mlir.LoweringRuleContext, platform: str | None, x: Types) -> Function:
        def evaluate(x: Arrays) -> Arrays:
            y = self.loop(**omit(x, [WEIGHTS]))
            return y | {TOTAL: self._total(x[WEIGHTS], y[self.term])}

        return evaluate

    def separately(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        return self._by_tokens(x, dx, fused=False)

    def forward(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        return self._by_tokens(x, dx, fused=True)

    def reverse(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        inputs = omit(x, [WEIGHTS])
        moving = omit(dx, [WEIGHTS])
        # Under `vmap`, an input that the examples share would need a gradient for each of them.
        shared = any(name not in names for names in self.loop.mapped for name in moving)
        if shared or not moving:
            return self.separately(x, dx)
        y, d_total = self.results_and_slope(inputs, x[WEIGHTS], moving)
        # This pass runs only if something uses these tangents.
        _, dy = self.loop.separately(inputs, moving)
        return self._with_total(x, dx, y, dy, d_total)

    def results_and_slope(self, x: Arrays, weights: Array, dx: Arrays) -> tuple[Arrays, Array]:
        """The loop's results, and the tangent of TOTAL from what that same pass leaves behind."""
        wide = tuple((name, sum_dtype(weights.dtype, x[name].dtype)) for name in dx)
        body = Vjp(self.loop.body, with_results=True, gradients=wide)
        y, gradients = self.loop.differentiated(body, x, {self.term: weights})
        slopes = [self._inner_product(gradients[n], self._used(n, dx[n], x[KEPT])) for n in dx]
        return y, added_up(slopes)

    def batch(self, batch: Batch) -> Mapped:
        weights = batch.along(0, shared=omit(batch.operands, [WEIGHTS]))[WEIGHTS]
        inputs = omit(batch.operands, [WEIGHTS])
        axes = omit(batch.axes, [WEIGHTS])
        if not axes:
            y = self.loop(**inputs)
            totals = jax.vmap(self._total, (0, None))(weights, y[self.term])
            return Mapped(y | {TOTAL: totals}, unmapped=y)
        loop, x = self.loop.with_mapped_axis(dataclasses.replace(batch, operands=inputs, axes=axes))
        return Mapped(dataclasses.replace(self, loop=loop)(**x, **{WEIGHTS: weights}))

    def _by_tokens(self, x: Arrays, dx: Arrays, fused: bool) -> tuple[Arrays, Arrays]:
        inputs = omit(x, [WEIGHTS])
        moving = omit(dx, [WEIGHTS])
        if moving:
            y, dy = (self.loop.forward if fused else self.loop.separately)(inputs, moving)
        else:
            y = self.loop(**inputs)
            dy = {name: jnp.zeros_like(value) for name, value in y.items()}
        slopes = _counted(dy[self.term], x[WEIGHTS], y[self.term])
        return self._with_total(x, dx, y, dy, self._inner_product(x[WEIGHTS], slopes))

    def _with_total(
        self, x: Arrays, dx: Arrays, y: Arrays, dy: Arrays, d_total: Array
    ) -> tuple[Arrays, Arrays]:
        terms = y[self.term]
        if WEIGHTS in dx:
            d_total += self._inner_product(_counted(terms, x[WEIGHTS], terms), dx[WEIGHTS])
        return y | {TOTAL: self._total(x[WEIGHTS], terms)}, dy | {TOTAL: d_total}

    def _total(self, weights: Array, terms: Array) -> Array:
        return self._inner_product(weights, _counted(terms, weights, terms))

    def _inner_product(self, constant: Array, other: Array) -> Array:
        """For each example under `vmap`."""
        products = resharded(constant, spec_of(other)) * other.astype(constant.dtype)
        return plainly_typed(products.sum(range(len(self.loop.mapped), products.ndim)))

    def _used(self, name: str, tangent: Array, kept: Array) -> Array:
        """Ignored tokens and padding have a zero gradient, which would still multiply a NaN."""
        axes = self.loop.body.axes[name]
        if TOKENS in axes:
            kept = resharded(kept, spec_of(tangent)[: kept.ndim])
            tangent = _only(jnp.expand_dims(kept, range(kept.ndim, tangent.ndim)), tangent)
        if VOCABULARY in axes and self.loop.vocabulary.is_padded:
            axis = axes.index(VOCABULARY) - len(axes)
            tangent = _only(self.loop.vocabulary.is_real(tangent.shape, axis), tangent)
        return tangent


def _counted(array: Array, weights: Array, terms: Array) -> Array:
    """With zeros for the tokens that are dropped."""
    return jnp.where(is_dropped(weights, terms), 0, array)


def _only(where: Array, array: Array) -> Array:
    """Zeros elsewhere. `jnp.where` cannot broadcast beside a `reduced` array."""
    where = with_spec(jnp.broadcast_to(where, array.shape), jax.typeof(array).sharding.spec)
    return jnp.where(where, array, jnp.zeros_like(array))

"""One device's loops over chunks of tokens, for each of the operations in linear.py.

Arrays here have one axis of tokens, and no stack of heads.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import min_dim

from jaxlp import _loss
from jaxlp._dense import cross_entropy as dense
from jaxlp._dense.cross_entropy import SKIP_ROW, Statistics, Sums
from jaxlp._primitives import cross_entropy, linear_chunk
from jaxlp._primitives.linear_chunk import BIAS, HEAD, HIDDEN, Parts, Projection
from jaxlp._primitives.signature import Shard
from jaxlp._types import varying_axes, varying_over

# Each chunk reads and writes the head's f32 gradient. On a GPU that takes as long as the products
# of about 300 tokens, so chunks have to be several thousand.
_GPU_LOGITS_BYTES = 3 * 2**29
_CPU_LOGITS_BYTES = 208 * 2**20
# XLA's CPU products are slow enough that small chunks cost little, and they skip more tokens.
_XLA_CPU_TOKENS = 256


@dataclasses.dataclass(frozen=True)
class Loop:
    shard: Shard
    projection: Projection
    hidden: Array
    head: Array
    bias: Array
    labels: Array
    class_weights: Array

    @property
    def share(self) -> Any:
        width = self.head.shape[self.projection.class_axis(HEAD)]
        return cross_entropy.share_of(width, self.projection.rows)

    def statistics(self, find_argmax: bool) -> Statistics:
        products = self._products()

        def step(labels: Array, hidden: Array, totals: Parts) -> Any:
            return products.forward(hidden, labels, find_argmax)[0], totals

        return self.share.number(self._fold(step, self.hidden)[0])

    def statistics_and_gradients(
        self, weights: Array, options: _loss.LossOptions, wanted: Sequence[int]
    ) -> tuple[Statistics, Parts]:
        """Three products in all, since each chunk goes backward while it still has its logits."""
        products = self._products()

        def step(labels: Array, per_token: Any, totals: Parts) -> Any:
            own, chunk = products.forward(per_token[0], labels, options.return_aux)
            targets = _loss.Targets(labels, per_token[1], self.class_weights)
            row_max, cotangents = loss_cotangents(own, targets, self.share, options)
            totals = products.backward(chunk, row_max, cotangents, wanted, totals)
            return (own, totals.pop(HIDDEN, None)), totals

        (own, d_hidden), totals = self._fold(step, (self.hidden, weights))
        return self.share.number(own), _joined(d_hidden, products.trim(totals))

    def gradients(self, row_max: Array, cotangents: Sums, wanted: Sequence[int]) -> Parts:
        products = self._products()

        def step(labels: Array, per_token: Any, totals: Parts) -> Any:
            _, chunk = products.forward(per_token[0], labels, False)
            totals = products.backward(chunk, per_token[1], per_token[2], wanted, totals)
            return totals.pop(HIDDEN, None), totals

        d_hidden, totals = self._fold(step, (self.hidden, row_max, cotangents))
        return _joined(d_hidden, products.trim(totals))

    def derivative(
        self,
        row_max: Array,
        directions: Sequence[Parts],
        cotangents: Sums | None,
        wanted: Sequence[int],
    ) -> Any:
        """The sums' derivative along all the directions or, with cotangents, its gradient.

        JAX differentiates each chunk in f32. A GPU's products round their operands if `hidden` is
        bf16; fp16 would underflow.
        """
        products = linear_chunk.XlaProducts(
            self.shard, self.projection, self.head, self.bias, self.class_weights
        )
        projection = self.projection
        if self.shard.platform == "cuda" and projection.dtype == jnp.bfloat16:
            projection = dataclasses.replace(
                projection, precision=jax.lax.DotAlgorithmPreset.BF16_BF16_F32
            )
        shared = [{HEAD: products.head, BIAS: products.bias}]
        shared += [
            {p: products.prepare(p, x) for p, x in parts.items() if p != HIDDEN}
            for parts in directions
        ]
        shared = _widened(shared)

        def step(labels: Array, per_token: Any, totals: Parts) -> Any:
            hiddens, row_max, cotangents = per_token
            point, *directions = map(_joined, _widened(hiddens), shared)
            classes, options = products.localize(labels)

            def logits(point: Parts) -> Array:
                return projection.logits(point[HIDDEN], point[HEAD], point[BIAS])

            def sums(point: Parts) -> Sums:
                return dense.row_sums(logits(point), classes, row_max, options)

            if len(directions) == 1 and cotangents is None:  # The first derivative has a kernel.
                z, dz = _moved(logits, point, *directions)
                return Sums(
                    *cross_entropy.local_tangent(self.shard, z, classes, options, row_max, dz)
                ), totals
            function: Callable[[Parts], Sums] = sums
            for direction in directions:
                function = _along(function, direction)
            if cotangents is None:
                return function(point), totals
            _, pull = jax.vjp(
                lambda moved: function(point | moved), {part: point[part] for part in wanted}
            )
            totals = linear_chunk.added(pull(cotangents)[0], totals)
            return totals.pop(HIDDEN, None), totals

        hiddens = [
            self.hidden.astype(projection.dtype),
            *(parts.get(HIDDEN) for parts in directions),
        ]
        result, totals = self._fold(step, (hiddens, row_max, cotangents), logits_arrays=3)
        return result if cotangents is None else _joined(result, products.trim(totals))

    def _is_fused(self) -> bool:
        return linear_chunk.has_fused_kernel(self.shard, self.projection, self.hidden.shape[-1])

    def _products(self) -> linear_chunk.XlaProducts:
        products = linear_chunk.FusedProducts if self._is_fused() else linear_chunk.XlaProducts
        return products(self.shard, self.projection, self.head, self.bias, self.class_weights)

    def _chunk_size(self, tokens: Any, logits_arrays: int) -> Any:
        size, on_cpu = self.projection.chunk_size, self.shard.platform == "cpu"
        if any(map(jax.export.is_symbolic_dim, (tokens, self.share.length))):
            return min_dim(size or (_XLA_CPU_TOKENS if on_cpu else 1024), tokens)
        if size is None:
            budget = _CPU_LOGITS_BYTES if on_cpu else _GPU_LOGITS_BYTES // logits_arrays
            size = max(budget // (4 * self.share.length), 1)
            if on_cpu and (logits_arrays > 1 or not self._is_fused()):
                size = min(size, _XLA_CPU_TOKENS)
            if size > 128:  # Whole tiles of the products, shared evenly among the chunks.
                chunks = -(-tokens // (size - size % 128))
                size = -(-tokens // (128 * chunks)) * 128
        return min(size, tokens)

    def _fold(
        self, step: Callable[..., Any], per_token: Any, logits_arrays: int = 1
    ) -> tuple[Any, Parts]:
        """Runs `step(labels, per_token, totals) -> (per_token_results, totals)` on each chunk.

        Ignored tokens reach it as zeros, and their results are zeros. `totals` starts empty.
        """
        labels, tokens = self.labels, self.labels.shape[0]
        if tokens == 0:  # One ignored token gives the results their types.
            per_token = jax.tree.map(
                lambda x: jnp.pad(x, [(0, 1)] + [(0, 0)] * (x.ndim - 1)), per_token
            )
            labels = jnp.append(labels, jnp.int32(SKIP_ROW))
        slots = labels.shape[0]
        size = self._chunk_size(slots, logits_arrays)
        needed: Any
        order, needed = (
            jnp.where(labels == SKIP_ROW, slots, jnp.arange(slots, dtype=jnp.int32)),
            slots,
        )
        if self.shard.platform == "cpu":  # A GPU would have to wait for the host to count.
            order, needed = jnp.sort(order), (order < slots).sum(dtype=jnp.int32)
        order = jnp.pad(order, (0, size), constant_values=slots)

        def run_chunk(index: Any, carry: Any) -> Any:
            members = jax.lax.dynamic_slice_in_dim(order, index * size, size)
            inputs = jax.tree.map(lambda x: x.at[members].get(mode="fill", fill_value=0), per_token)
            outputs, totals = step(
                labels.at[members].get(mode="fill", fill_value=SKIP_ROW), inputs, dict(carry[1])
            )
            results = carry[0]
            if results is None:
                results = jax.tree.map(
                    lambda x: jnp.zeros((tokens, *x.shape[1:]), x.dtype), outputs
                )
            return jax.tree.map(
                lambda all, x: all.at[members].set(x, mode="drop"), results, outputs
            ), totals

        # The first chunk stands outside the loop, so that nobody has to zero the totals.
        carry = run_chunk(0, (None, {}))
        return (
            carry if size == slots else jax.lax.fori_loop(1, -(-needed // size), run_chunk, carry)
        )


def loss_cotangents(
    own: Statistics, targets: _loss.Targets, share: Any, options: _loss.LossOptions
) -> tuple[Array, Sums]:
    """The rows' maxima over all shares, and the gradient of the summed loss in the sums there."""
    merged = share.merge(own, targets.class_weights, share.axes, options.rows.smoothing)
    merged = jax.tree.map(functools.partial(varying_over, varying_axes(own.max)), merged)

    def total(sums: Sums) -> Array:
        return _loss.token_losses(merged._replace(sums=sums), targets, share.total, options)[
            0
        ].sum()

    return merged.max, jax.grad(total)(merged.sums)


def _widened(tree: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(jnp.float32), tree)


def _joined(hidden: Array | None, others: Parts) -> Parts:
    return others if hidden is None else {HIDDEN: hidden, **others}


def _moved(function: Callable[[Parts], Any], point: Parts, direction: Parts) -> tuple[Any, Any]:
    moving = {part: point[part] for part in direction}
    return jax.jvp(lambda moved: function(point | moved), (moving,), (direction,))


def _along(function: Callable[[Parts], Sums], direction: Parts) -> Callable[[Parts], Sums]:
    return lambda point: _moved(function, point, direction)[1]

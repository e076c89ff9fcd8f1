"""The linear loss on one chunk of tokens and one device's share of the head.

A chunk goes forward to logits and their statistics, and back from those logits to f32 gradients.
XLA does the products, around the loss's kernels, unless this CPU has the fused kernel.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._dense.cross_entropy import Classes, RowOptions, Statistics, Sums
from jaxlp._primitives import backends, cross_entropy
from jaxlp._primitives.signature import Shard
from jaxlp._types import positions

HIDDEN, HEAD, BIAS = range(3)
Parts = dict[int, Array]  # Some of those three, or their tangents or gradients.


@dataclasses.dataclass(frozen=True)
class Projection:
    """The static options of the linear loss. Products take `dtype`."""

    rows: RowOptions
    layout: str
    dtype: Any
    precision: Any
    chunk_size: int | None

    def class_axis(self, part: int) -> int:
        return -2 if part == HEAD and self.layout == "vd" else -1

    def product(self, subscripts: str, left: Array, right: Array) -> Array:
        """An einsum in which "H" stands for the head's axes."""
        subscripts = subscripts.replace("H", self.layout)
        return jnp.einsum(
            subscripts, left, right, precision=self.precision, preferred_element_type=jnp.float32
        )

    def logits(self, hidden: Array, head: Array, bias: Array) -> Array:
        logits = self.product("td,H->tv", hidden, head)
        return logits if bias.shape == (0,) else logits + bias.astype(logits.dtype)[None]

    def without_padding(self, part: int, array: Array) -> Array:
        """Padding classes have a zero gradient, which would still multiply a NaN that they hold."""
        axis = self.class_axis(part)
        if part == HIDDEN or self.rows.num_classes is None:
            return array
        start = cross_entropy.share_of(array.shape[axis], self.rows).start
        return jnp.where(positions(array.shape, axis) + start < self.rows.num_classes, array, 0)


class Forward(NamedTuple):
    """What the backward pass needs of a chunk."""

    hidden: Array
    classes: Classes
    options: RowOptions
    logits: Array


def has_fused_kernel(shard: Shard, projection: Projection, depth: Any) -> bool:
    usable = shard.has_kernel("linear_forward") and not shard.portable
    return usable and projection.dtype == jnp.bfloat16 and depth > 0 and depth % 2 == 0


class XlaProducts:
    def __init__(
        self, shard: Shard, projection: Projection, head: Array, bias: Array, class_weights: Array
    ):
        self.shard, self.projection, self.class_weights = shard, projection, class_weights
        self.width = head.shape[projection.class_axis(HEAD)]
        self.head, self.bias = (
            self.prepare(HEAD, head.astype(projection.dtype)),
            self.prepare(BIAS, bias),
        )

    def forward(
        self, hidden: Array, labels: Array, find_argmax: bool
    ) -> tuple[Statistics, Forward]:
        classes, options = self.localize(labels)
        hidden = hidden.astype(self.projection.dtype)
        statistics, logits = self._project(hidden, classes, options, find_argmax)
        return statistics, Forward(hidden, classes, options, logits)

    def backward(
        self, chunk: Forward, row_max: Array, cotangents: Sums, wanted: Sequence[int], so_far: Parts
    ) -> Parts:
        """The hidden states' gradient, and the others' added to `so_far`."""
        scale = self._loss_scale(cotangents, chunk)
        (gradient,) = cross_entropy.local_gradient(
            self.shard,
            chunk.logits,
            chunk.classes,
            chunk.options,
            row_max,
            *(scale * c for c in cotangents),
            dtype=self.projection.dtype,
        )
        parts = {
            HIDDEN: lambda: self.projection.product("tv,H->td", gradient, self.head),
            HEAD: lambda: self.projection.product("tv,td->H", gradient, chunk.hidden),
            BIAS: lambda: gradient.sum(0, jnp.float32),
        }
        return added({part: parts[part]() / scale for part in wanted}, so_far)

    def prepare(self, part: int, array: Array) -> Array:
        """A head or a bias, or a tangent of one, as the products take it."""
        if array.shape == (0,):
            return array
        array = self.projection.without_padding(part, array)
        if (
            self.shard.platform != "cuda"
            or jax.export.is_symbolic_dim(self.width)
            or self.width % 8 == 0
        ):
            return array
        # Tensor cores need aligned rows. XLA would pad and slice the logits instead, in each chunk.
        padding = [(0, 0)] * array.ndim
        padding[self.projection.class_axis(part)] = (0, -self.width % 128)
        return jnp.pad(array, padding)

    def trim(self, gradients: Parts) -> Parts:
        """Undoes the padding of `prepare`."""
        return {
            part: jax.lax.slice_in_dim(x, 0, self.width, axis=self.projection.class_axis(part))
            for part, x in gradients.items()
        }

    def localize(self, labels: Array) -> tuple[Classes, RowOptions]:
        classes, options = cross_entropy.localize(
            self.width, labels, self.class_weights, self.projection.rows
        )
        if not jax.export.is_symbolic_dim(self.width):
            options = dataclasses.replace(options, num_classes=options.num_classes or self.width)
        return classes, options

    def _project(
        self, hidden: Array, classes: Classes, options: RowOptions, find_argmax: bool
    ) -> tuple[Statistics, Array]:
        logits = self.projection.logits(hidden, self.head, self.bias)
        return cross_entropy.local_statistics(
            self.shard, logits, classes, options, find_argmax
        ), logits

    def _loss_scale(self, cotangents: Sums, chunk: Forward) -> Any:
        """A power of two that lifts the logits' gradient to the top of fp16's range."""
        if self.projection.dtype != jnp.float16:
            return 1.0
        largest_weight = abs(self.class_weights).max(initial=1)
        bound = (
            abs(cotangents.rest)
            + abs(cotangents.label_logit)
            + abs(cotangents.gap) * largest_weight
        )
        bound = jnp.where(jnp.isfinite(bound), bound, 0).max() * abs(chunk.options.scale)
        return jnp.ldexp(np.float32(1), jnp.clip(15 - jnp.frexp(bound)[1], -100, 100))


class FusedProducts(XlaProducts):
    """See cc/linear/args.h."""

    def backward(
        self, chunk: Forward, row_max: Array, cotangents: Sums, wanted: Sequence[int], so_far: Parts
    ) -> Parts:
        shapes = chunk.hidden.shape, self.head.shape, (self.width,)
        results = [
            (shape if part in wanted else (0,), np.float32) for part, shape in enumerate(shapes)
        ]
        others = [
            *chunk.classes,
            row_max,
            *cotangents,
            chunk.logits,
            so_far.get(HEAD, jnp.zeros(0, np.float32)),
        ]
        aliases = {len(others) + 1: HEAD} if HEAD in so_far else {}
        gradients = self._call(
            "linear_backward", chunk.hidden, others, results, chunk.options, aliases=aliases
        )
        return added(
            {part: gradients[part] for part in wanted},
            {BIAS: so_far[BIAS]} if BIAS in so_far else {},
        )

    def prepare(self, part: int, array: Array) -> Array:
        return array if part == HEAD else array.astype(np.float32)

    def _project(
        self, hidden: Array, classes: Classes, options: RowOptions, find_argmax: bool
    ) -> tuple[Statistics, Array]:
        tokens, block = len(hidden), backends.cpu.logits_block
        results: list[backends.Type] = [
            ((tokens,), dtype) for dtype in cross_entropy.STATISTICS_DTYPES
        ]
        results.append(((-(-self.width // block), tokens, block), np.float32))
        *statistics, logits = self._call(
            "linear_forward",
            hidden,
            [*classes, self.bias],
            results,
            options,
            find_argmax=find_argmax,
        )
        return cross_entropy.as_statistics(statistics), logits

    def _call(
        self,
        kernel: str,
        hidden: Array,
        others: Sequence[Array],
        results: Any,
        options: RowOptions,
        **extra: Any,
    ) -> list[Array]:
        scratch = (backends.cpu.linear_scratch_bytes(*hidden.shape, self.width),), np.uint8
        attributes = {
            "head_transposed": self.projection.layout == "dv",
            **cross_entropy.attributes(options),
        }
        return backends.call(
            kernel, [hidden, self.head, *others], results, [scratch], **attributes, **extra
        )


def added(parts: Parts, so_far: Parts) -> Parts:
    return {
        part: so_far[part] + value if part in so_far else value for part, value in parts.items()
    }

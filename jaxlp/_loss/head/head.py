"""A head owns its arrays. It makes a chunk's logits, and takes their gradient back."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import fp16_unit, with_tangent_of
from jaxlp._core.loop.body import TOKENS, Chunk
from jaxlp._core.loop.chunks import sliced_in_a_loop
from jaxlp._core.records import added, is_empty, record, static
from jaxlp._core.sharding.signature import Operand, Shard
from jaxlp._core.sharding.specs import varying_axes, varying_over
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import BF16, F16, F32, F64, Shape, Size, is_symbolic, sum_dtype
from jaxlp._loss.dense import Dense, Gradient, resized
from jaxlp._loss.head.kernel import has_product_kernel
from jaxlp._loss.head.operands import Multiplied, Projection
from jaxlp._loss.head.product import Product
from jaxlp._loss.head.sparsify import Samples
from jaxlp._loss.masks import Masks
from jaxlp._loss.shaping import Shaping
from jaxlp._rows.quantized import Matrices, Quantized, operand_like, repeated, with_grids


@record
class Sampling:
    """A first gradient takes `count` classes of each token, which its random `bits` choose."""

    bits: Array
    count: int = static()
    samples: Samples | None = None

    def axes(self, slots: str) -> "Sampling":
        samples = jax.tree.map(lambda _: Operand(TOKENS, slots), self.samples)
        return Sampling(Operand(TOKENS), self.count, samples)


class Made(NamedTuple):
    """A chunk's logits, or unless `is_whole` those of the `bare` head."""

    values: Array
    is_whole: bool


@record
class LowRank:
    """A second product in a head's logits. `matrix_dtype` is as in `Projection.head_dtype`."""

    hidden: Array
    matrix: Matrices
    matrix_dtype: np.dtype = static()


@record
class Head:
    """The logits `hidden @ matrix.T + bias`, before their shaping and their masks.

    A `low_rank` adds its own product to them. Each method treats it as one more head: `thin`.
    """

    hidden: Array
    matrix: Matrices
    bias: Array | None
    projection: Projection = static()
    classes: Split = static()
    shaping: Shaping = static()
    chunk_size: Size | None = static()
    sampling: Sampling | None = None
    masks: Masks | None = None
    low_rank: LowRank | None = None

    @property
    def rows(self) -> Array:
        """The array that has a row for each token."""
        return self.hidden

    @property
    def tokens(self) -> Shape:
        return self.hidden.shape[:-1]

    @property
    def wide(self) -> np.dtype:
        """The dtype of results."""
        return sum_dtype(self.projection.dtype)

    @property
    def gradient_dtype(self) -> np.dtype:
        """Holds the logits' gradient at any scale, which fp16 would not."""
        return F32 if self.projection.dtype == F16 else self.projection.dtype

    # The low rank.

    @property
    def bare(self) -> "Head":
        """Without its bias and its low rank."""
        return dataclasses.replace(self, bias=None, low_rank=None)

    @property
    def thin(self) -> "Head":
        low_rank = self.low_rank
        assert low_rank is not None
        projection = dataclasses.replace(self.projection, head_dtype=low_rank.matrix_dtype)
        return Head(
            low_rank.hidden, low_rank.matrix, None, projection, self.classes, Shaping(), None
        )

    def with_thin(self, change: Callable[["Head"], "Head"]) -> "Head":
        """With `change` applied to its low rank, if it has one."""
        if self.low_rank is None:
            return self
        thin = change(self.thin)
        low_rank = dataclasses.replace(self.low_rank, hidden=thin.hidden, matrix=thin.matrix)
        return dataclasses.replace(self, low_rank=low_rank)

    @property
    def has_factors(self) -> bool:
        """Of a derivative, or of what is mapped: whether it has any array that makes the logits."""
        return not is_empty((self.hidden, self.matrix, self.bias, self.low_rank))

    # Sampled gradients.

    @property
    def samples(self) -> Samples:
        assert self.sampling is not None and self.sampling.samples is not None
        return self.sampling.samples

    def holding(self, samples: Samples) -> "Head":
        assert self.sampling is not None
        return dataclasses.replace(
            self, sampling=dataclasses.replace(self.sampling, samples=samples)
        )

    # Before the loop.

    def in_f64(self) -> "Head":
        return dataclasses.replace(self, projection=dataclasses.replace(self.projection, dtype=F64))

    def resized(self, width: Size) -> "Head":
        """With more or less padding."""
        return dataclasses.replace(
            self.with_thin(lambda thin: thin.resized(width)),
            matrix=_resized(self.matrix, self.projection.class_axis, width),
            bias=None if self.bias is None else resized(self.bias, -1, width),
            classes=dataclasses.replace(self.classes, length=width),
        )

    def as_operand(self) -> "Head":
        """If the caller splits the classes, the gradient of `hidden` crosses devices unrounded."""
        hidden = self.hidden.astype(self.wide) if self.classes.axes else self.hidden
        varying = varying_axes(self.classes.start)
        matrix = jax.tree.map(lambda array: varying_over(varying, array), self.matrix)
        return dataclasses.replace(self.with_thin(Head.as_operand), hidden=hidden, matrix=matrix)

    def axes(self, classes: str, depth: str) -> "Head":
        return dataclasses.replace(
            self.with_thin(lambda thin: thin.axes(classes, f"{depth}_rank")),
            hidden=Operand(*self.projection.axes("hidden", classes, depth)),
            matrix=operand_like(self.matrix, depth, *self.projection.axes("head", classes, depth)),
            bias=None if self.bias is None else Operand(classes),
            sampling=self.sampling and self.sampling.axes(f"{depth}_slots"),
            masks=self.masks and self.masks.axes(depth),
        )

    def prepared(self, chunk: Chunk, is_derivative: bool) -> "Head":
        """As the products take it. A derivative may lack any of the arrays."""
        by_xla = not has_product_kernel(chunk.shard)
        dtype = self.projection.dtype
        if not by_xla and dtype != F16:
            return self

        def rounded(array: Array) -> Array:
            # fp16 might not hold a derivative.
            fits = not is_derivative or dtype in (BF16, array.dtype)
            return array.astype(dtype if fits else self.wide)

        hidden, matrix = jax.tree.map(rounded, self.hidden), self.matrix
        if matrix is not None and not isinstance(matrix, Quantized):
            matrix = rounded(matrix)
            if by_xla and self.classes.is_padded and "reverse" in chunk.modes:
                real = self.classes.is_real(matrix.shape, self.projection.class_axis)
                matrix = jnp.where(real, matrix, 0)
        ready = self.with_thin(lambda thin: thin.prepared(chunk, is_derivative))
        return dataclasses.replace(ready, hidden=hidden, matrix=matrix)

    # In a chunk.

    def logits(self, chunk: Chunk, kept: Array, made: Made | None = None) -> Dense:
        """Of what has been `made` already, only the derivatives are computed."""
        if made is None or made.is_whole:
            values = self._both_products(kept)
        else:
            values = with_tangent_of(made.values, self.bare._both_products(kept))
            values = values if self.low_rank is None else values + self.thin._both_products(kept)
        if self.bias is not None:
            values += self.bias.astype(self.wide)[None]
        return Dense(
            with_tangent_of(made.values, values) if made and made.is_whole else values,
            self.classes,
            self.shaping,
            gradient_dtype=self.gradient_dtype,
            # fp16 could not hold a higher derivative.
            in_units=self.projection.dtype == F16
            and chunk.modes == ["reverse"]
            and not self.sampling,
            masks=self.masks,
        )

    def logits_from(self, shard: Shard, kept: Array, start: Array, length: Size) -> Array:
        """Those of a range of this device's classes, with their masks applied."""
        values = self._both_products(kept, start, length)
        if self.bias is not None:
            values += sliced_in_a_loop(shard, self.bias, start, length, 0).astype(self.wide)[None]
        return values if self.masks is None else self.masks.applied(values, self.classes, start)

    def _both_products(self, kept: Array, start: Array | None = None, length: Size = 0) -> Array:
        addend = None if self.low_rank is None else self.thin._both_products(kept, start, length)
        operands = Multiplied(
            kept, hidden=self.hidden, head=self.matrix, addend=addend, start=start
        )
        return Product(self.projection, self.classes, self.wide, length)(operands)

    def pull(
        self,
        kept: Array,
        gradient: Gradient,
        wanted: "Head",
        totals: "Head",
        scale: Array | None = None,
    ) -> "Head":
        """From the logits' gradient to the `wanted` ones, times `scale` and added to their totals.

        The products add in place, and round to the dtypes of `wanted`.
        """
        if gradient.units is None:
            found = self._pull_at_once(kept, gradient.values, wanted, totals, scale)
        else:
            assert scale is None  # Only a gradient that was kept whole has one.
            found = self._pull_in_units(kept, gradient.values, gradient.units, wanted, totals)
        return found.with_thin(
            lambda thin: thin.pull(kept, gradient, wanted.thin, totals.thin, scale)
        )

    def _pull_at_once(
        self, kept: Array, d_logits: Array, wanted: "Head", totals: "Head", scale: Array | None
    ) -> "Head":
        common = Multiplied(kept, logits=d_logits, scale=scale)
        hidden = matrix = bias = None
        if wanted.hidden is not None:
            operands = dataclasses.replace(common, head=self.matrix, addend=totals.hidden)
            hidden = self._product(wanted.hidden.dtype, operands)
        if wanted.matrix is not None:
            assert not isinstance(totals.matrix, Quantized)
            operands = dataclasses.replace(common, hidden=self.hidden, addend=totals.matrix)
            matrix = self._product(wanted.matrix.dtype, operands)
        if wanted.bias is not None:
            bias = jnp.where(kept[:, None], d_logits, 0).sum(0, self.wide)
            bias = added(bias if scale is None else bias * scale, totals.bias)
        return dataclasses.replace(self, hidden=hidden, matrix=matrix, bias=bias)

    def _pull_in_units(
        self, kept: Array, d_logits: Array, units: Array, wanted: "Head", totals: "Head"
    ) -> "Head":
        units = units[:, None]
        hidden = matrix = bias = None
        if wanted.hidden is not None:
            in_units = self._product(self.wide, Multiplied(kept, d_logits, head=self.matrix))
            hidden = added(units * in_units, totals.hidden)
        if wanted.matrix is not None:
            # The sum runs over the tokens, so their units move to the other factor.
            factor = units * jnp.where(kept[:, None], self.hidden, 0).astype(self.wide)
            unit = fp16_unit(abs(factor).max(initial=0))
            factor = (factor / unit).astype(F16)
            assert not isinstance(totals.matrix, Quantized)
            operands = Multiplied(kept, d_logits, factor, addend=totals.matrix, scale=unit)
            matrix = self._product(wanted.matrix.dtype, operands)
        if wanted.bias is not None:
            terms = jnp.where(kept[:, None], units * d_logits.astype(self.wide), 0)
            bias = added(terms.sum(0), totals.bias)
        return dataclasses.replace(self, hidden=hidden, matrix=matrix, bias=bias)

    def _product(self, dtype: np.dtype, operands: Multiplied) -> Array:
        return Product(self.projection, self.classes, dtype)(operands)


AnyLogits = Dense | Head


def _resized(matrix: Matrices, axis: int, length: Size) -> Matrices:
    if not isinstance(matrix, Quantized):
        return resized(matrix, axis, length)
    if matrix.shape[axis] == length:
        return matrix

    def of_grid(grid: Array) -> Array:
        is_for_all = grid.shape[axis] == 1
        return (
            grid if is_for_all else resized(repeated(grid, axis, matrix.shape[axis]), axis, length)
        )

    return with_grids(matrix, of_grid, values=resized(matrix.values, axis, length))


def alignment(shard: Shard, classes: Size, depth: Size, tokens: Size) -> int:
    """The classes to add, so that rows are aligned for tensor cores.

    XLA would pad and slice the logits instead, in each chunk. With few tokens that copies less.
    """
    if shard.platform != "cuda" or is_symbolic(classes, depth, tokens) or 2 * tokens <= depth:
        return 0
    multiple = 128 if classes % 8 and classes > 4096 else 8
    return -classes % multiple

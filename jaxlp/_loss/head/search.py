"""A head's most probable classes, found a tile of classes at a time."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.jax_internals.tracing import min_dim
from jaxlp._core.loop.body import Chunk, Modes
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import INT32, Size, is_symbolic
from jaxlp._loss.dense import Dense, resized
from jaxlp._loss.function import PerToken
from jaxlp._loss.head.body import Inputs, OnLogits
from jaxlp._loss.head.head import Head
from jaxlp._loss.head.kernel import has_product_kernel
from jaxlp._loss.on_rows import NO_LABEL
from jaxlp._loss.softmax import tiles
from jaxlp._loss.softmax.distribution import log_probs_of
from jaxlp._loss.softmax.largest import largest, largest_of_all
from jaxlp._loss.softmax.operations import Softmax
from jaxlp._loss.softmax.plain import first_of
from jaxlp._loss.softmax.rows import Largest, LikeLogits, Query, Rows
from jaxlp._loss.softmax.shards import merged

# With millions of classes, whole rows would leave room for so few tokens that the head would be
# read again and again.
_TILE = 32768
# XLA copies each tile of the head, so it takes whole rows if they have at most this many logits.
_UNTILED = 2**24


@dataclasses.dataclass(frozen=True)
class Search(OnLogits):
    """Gives as `aux` the `Largest` log-probabilities. It is never differentiated."""

    k: Size

    def results(self, x: Inputs) -> PerToken:
        values, ids = (jax.ShapeDtypeStruct((1, self.k), t) for t in (x.logits[0].wide, INT32))
        return PerToken(aux=(values, ids))

    @property
    def _tile(self) -> int:
        """A power of two, with room for several times `k`."""
        return _TILE if is_symbolic(self.k) else max(_TILE, 2 ** (4 * self.k - 1).bit_length())

    def floats_held(self, shard: Shard, modes: Modes) -> Size:
        return min_dim(super().floats_held(shard, modes), self._tile)

    def values(self, chunk: Chunk, x: Inputs) -> PerToken:
        (head,) = self.on_shard(chunk, x)
        query = x.given_for_kept
        best, totals = self._on_this_device(chunk, head, query)
        rows, over = Rows(LikeLogits(), query, head.classes), head.classes.axes
        best = largest_of_all(best, over, self.k)
        statistics = merged(tiles.statistics_of(totals), rows, over)
        values = log_probs_of(best, rows, statistics)
        ids = jnp.where(jnp.isnan(values[:, :1]), -1, best.classes)
        return self.finished(chunk, x, PerToken(aux=(values, ids)))

    def _on_this_device(
        self, chunk: Chunk, head: Head, query: Query
    ) -> tuple[Largest, tiles.Totals]:
        length = head.matrix.shape[head.projection.class_axis]
        if not self._has_tiles(chunk.shard, query.labels.size, length):
            return self._in_tile(chunk, head, query, jnp.int32(0), length, length)

        def with_tile(best: Largest, start: Array, size: int) -> tuple[Largest, tiles.Totals]:
            found, totals = self._in_tile(
                chunk, head, query, start, size, max(size, tiles.NARROWEST)
            )
            both = jax.tree.map(lambda *lists: jnp.concatenate(lists, -1), best, found)
            return first_of(both, self.k), totals

        whole, remainder = divmod(length, self._tile)
        best, first = self._in_tile(chunk, head, query, jnp.int32(0), self._tile, self._tile)
        parts = [jax.tree.map(lambda array: array[None], first)]
        if whole > 1:
            starts = jnp.arange(1, whole, dtype=INT32) * self._tile
            best, more = jax.lax.scan(functools.partial(with_tile, size=self._tile), best, starts)
            parts.append(more)
        if remainder:
            best, last = with_tile(best, jnp.int32(length - remainder), remainder)
            parts.append(jax.tree.map(lambda array: array[None], last))
        totals = jax.tree.map(lambda *arrays: jnp.concatenate(arrays).T, *parts)
        return best, tiles.merge(chunk.shard, totals, query.scales)

    def _has_tiles(self, shard: Shard, tokens: Size, length: Size) -> bool:
        if is_symbolic(length, self.k) or length <= self._tile:
            return False
        return has_product_kernel(shard) or is_symbolic(tokens) or tokens * length > _UNTILED

    def _in_tile(
        self, chunk: Chunk, head: Head, query: Query, start: Array, length: Size, width: Size
    ) -> tuple[Largest, tiles.Totals]:
        """Of `length` classes, which are padded to `width` columns."""
        values = resized(head.logits_from(chunk.shard, query.kept, start, length), -1, width)
        rows = Rows.of(query, Dense(values, Split((), width, width), head.shaping))
        real = jnp.clip(head.classes.real_length - start, 0, length)
        rows = dataclasses.replace(rows, class_limit=real[None])

        def in_all_classes(columns: Array) -> Array:
            return jnp.where(columns == NO_LABEL, NO_LABEL, columns + head.classes.start + start)

        best, statistics = largest(rows, self.k), Softmax()(rows)
        argmax = in_all_classes(statistics.top.argmax)
        totals = tiles.Totals(statistics.top.max, argmax, statistics.sums.rest)
        return Largest(best.values, in_all_classes(best.classes)), totals

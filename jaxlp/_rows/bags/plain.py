"""What the kernels of bags compute, in `jax.numpy`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import positions
from jaxlp._core.sharding.specs import resharded, rows_at, spec_of
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import INT32, Size, sum_dtype
from jaxlp._rows.bags import scaling
from jaxlp._rows.quantized import Matrices
from jaxlp._rows.sums.plain import gather, read, scatter_sum, stack_index, sum_rows
from jaxlp._rows.types import BAD_ID, PADDING, BagSource, Feature, Side, Sink, Source, is_id


def find_bags(offsets: Array, length: Size) -> tuple[Array, Array]:
    """Whether each bag's offsets are sound, and each slot's bag as `locate_slots` gives it."""
    in_range = (offsets >= 0) & (offsets <= length)
    reached = jax.lax.cummax(jnp.where(in_range, offsets, 0), offsets.ndim - 1)
    in_order = in_range & (offsets == reached)
    sound = in_order[..., :-1] & in_order[..., 1:]
    # Each offset moves the slots from it onward to the next bag. The lowest bit says whether that
    # bag is sound, so one running sum finds both.
    lists = [(0, 0)] * (offsets.ndim - 1)
    sound_bits = jnp.pad(sound, [*lists, (0, 1)]).astype(jnp.uint32)
    states = 2 * positions(offsets.shape, -1).astype(jnp.uint32) + sound_bits
    steps = states - jnp.pad(states[..., :-1], [*lists, (1, 0)])
    at_slots = scatter_sum(steps[..., None], reached, (*offsets.shape[:-1], length, 1))
    state = jnp.cumsum(at_slots[..., 0], -1, jnp.uint32)
    bags = jnp.maximum(jnp.minimum((state >> 1).astype(INT32), sound.shape[-1] - 1), 0)
    return sound, jnp.where(state & 1 == 1, bags, ~bags)


def striped(ids: Array, row_count: Size, bits: int) -> Array:
    """Where a matrix stores these rows, if it deals all its rows out into `2**bits` stripes."""
    return (ids & (2**bits - 1)) * (row_count // 2**bits) + (ids >> bits) if bits else ids


def locate_slots(offsets: Array, length: Size) -> Array:
    return find_bags(offsets, length)[1]


class _Slots:
    """A feature's slots and their rows. Without offsets, `located` and `sound` are None.

    Attributes:
      counts: whether each slot is in a sound bag, and is not padding.
      adds: whether it also has its row on this device.
    """

    def __init__(self, source: BagSource, feature: Feature, dtype: np.dtype) -> None:
        table, side, shrinks, stripe_bits = source
        ids, span = feature.ids, feature.span
        self.sound = self.located = None
        self.counts = ~is_id(ids, side.padding_id)
        if feature.offsets is not None:
            self.sound, self.located = find_bags(feature.offsets, ids.shape[-1])
            self.counts &= self.located >= 0
        self.adds = self.counts & ~is_id(ids, side.elsewhere_id)
        first, count = (0, table.shape[-2]) if span is None else (span.start, len(span))
        stored = striped(ids + first, table.shape[-2], stripe_bits)
        ids = jnp.where(self.adds, jnp.where((ids >= 0) & (ids < count), stored, BAD_ID), PADDING)
        wide = sum_dtype(table.dtype, dtype)
        self.rows = gather(Source(table, ids, Side(PADDING)), wide, linear=False)
        if shrinks is not None:
            self.rows = self.rows * shrinks[..., :1] * shrinks[..., 1:]

    def sum(self, terms: Array) -> Array:
        if self.located is None or self.sound is None:
            return terms.sum(-2)
        return scatter_sum(terms, self.located, (*self.sound.shape, terms.shape[-1]))

    def max(self, terms: Array, lowest: float) -> Array:
        if self.located is None or self.sound is None:
            return terms.max(-2, initial=lowest)
        *lists, count = self.sound.shape
        bags = resharded(jnp.maximum(self.located, -1) + 1)
        tops = jnp.full((*lists, count + 1, terms.shape[-1]), lowest, terms.dtype)
        tops = tops.at[*stack_index(bags, len(lists)), bags].max(resharded(terms))
        return resharded(tops[..., 1:, :], spec_of(self.sound))

    def spread(self, per_bag: Array) -> Array:
        return _read_rows(per_bag, self.located, self.counts.ndim)

    def nan_if_unsound(self, pooled: Array) -> Array:
        return pooled if self.sound is None else jnp.where(self.sound[..., None], pooled, jnp.nan)


def _read_rows(matrices: Matrices, ids: Array | None, ndim: int, otherwise: int = 0) -> Array:
    return read(Source(matrices, ids), ndim, matrices.dtype, bad=otherwise)[0]


def pool_rows(source: BagSource, features: Sequence[Feature], dtype: np.dtype) -> Sequence[Array]:
    def pool(feature: Feature) -> Array:
        slots = _Slots(source, feature, dtype)

        def sum_bags(per_slot: Array) -> Array:
            return slots.sum(per_slot[..., None])

        given = 1 if feature.weights is None else feature.weights
        weights = jnp.where(slots.counts, given, 0).astype(slots.rows.dtype)
        if feature.mode == "sqrtn" and feature.weights is not None:
            weights = scaling.in_own_units(weights, sum_bags, lambda x: slots.spread(x)[..., 0])
        sums = slots.sum(slots.rows * jnp.where(slots.adds, weights, 0)[..., None])
        pooled = scaling.divided(feature.mode, sums, weights, sum_bags)
        return slots.nan_if_unsound(pooled).astype(dtype)

    return tuple(map(pool, features))


def max_rows(source: BagSource, feature: Feature, dtype: np.dtype) -> tuple[Array, Array]:
    """The bags' maxima, and the place of the first slot that has each, or -1."""
    slots = _Slots(source, feature, dtype)
    adds = slots.adds[..., None]
    top = slots.max(jnp.where(adds, slots.rows, -jnp.inf), -jnp.inf)
    on_top = adds & ((slots.rows == slots.spread(top)) | jnp.isnan(slots.rows))
    never = jnp.iinfo(INT32).min
    earliest = slots.max(jnp.where(on_top, -positions(on_top.shape, -2), never), never)
    winners = jnp.where(earliest == never, -1, -earliest)
    return slots.nan_if_unsound(jnp.where(winners < 0, 0, top)).astype(dtype), winners


def shrink_rows(table: Matrices, ids: Array, side: Side, max_norm: float, width: Split) -> Array:
    """See `scaling.shrinks_of`. The kernel needs whole rows, but this takes them split."""
    rows = gather(Source(table, ids, side), sum_dtype(table.dtype), linear=True)
    return scaling.shrinks_of(jnp.where(width.is_real(rows.shape, -1), rows, 0), max_norm, width)


def spread_winners(source: Source, winners: Array, sink: Sink, weights: Array | None) -> Array:
    """Sums the rows of `source` into `sink`, each slot taking the columns that it won."""
    assert sink.ids is not None
    ndim = sink.ids.ndim
    has_won = _read_rows(winners, source.ids, ndim, -1) == positions((*sink.ids.shape, 1), -2)
    terms = jnp.where(has_won, _read_rows(source.matrices, source.ids, ndim), 0)
    return sum_rows(Source(terms), sink, weights, linear=True)


def take_winners(
    table: Array, ids: Array, side: Side, winners: Array, weights: Array | None
) -> Array:
    """Each column's element of its winner's row, times that slot's weight. It has no kernel."""
    if 0 in table.shape:
        return jnp.zeros_like(winners, table.dtype)
    ids = _read_rows(ids[..., None], winners, winners.ndim, -1)[..., 0]
    named = (ids >= 0) & (ids < table.shape[-2]) & ~is_id(ids, side.padding_id)
    columns = positions(ids.shape, -1) + jnp.zeros_like(ids)
    found = jnp.where(named, rows_at(table, *stack_index(ids, table.ndim - 2), ids, columns), 0)
    if weights is None:
        return found
    weights = _read_rows(weights[..., None], winners, winners.ndim)[..., 0]
    return found.astype(weights.dtype) * weights

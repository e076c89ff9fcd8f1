"""Which slots each bag holds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.types import Size, resharded, rows_at
from jaxlp._rows.sums import SumRows
from jaxlp._rows.types import Side, Source


@dataclasses.dataclass(frozen=True)
class FixedBags:
    """The last axis of the slots runs through each bag."""

    def pool(
        self, source: Source, dtype: np.dtype, weights: Array | None, rates: Array | None = None
    ) -> Array:
        """Each bag's weighted sum of the rows that its slots name."""
        assert source.ids is not None
        pool = SumRows(source.side, Side(), source.ids.ndim - 1, rows=None, dtype=dtype)
        found = pool(source=source.matrices, source_ids=source.ids, weights=weights, rates=rates)
        return found["sums"]

    def total(self, weights: Array) -> Array:
        """Each bag's sum, as a row of one."""
        return weights.sum(-1, keepdims=True)

    def spread_max(self, rows: Array, lowest: float) -> Array:
        """For each slot's row, the maximum over its bag."""
        return rows.max(-2, keepdims=True, initial=lowest)


@dataclasses.dataclass(frozen=True)
class RaggedBags:
    """Bags cut from one list of slots.

    Attributes:
      sound: for each bag, whether its offsets are.
      of_slot: the bag of each slot. A slot in none has a neighbour's, to keep them in order.
      holds: whether each slot is in a sound bag.
    """

    sound: Array
    of_slot: Array
    holds: Array

    @classmethod
    def from_offsets(cls, offsets: Array, slots: Size) -> "RaggedBags":
        offsets = resharded(offsets)
        in_range = (offsets >= 0) & (offsets <= slots)
        reached = jax.lax.cummax(jnp.where(in_range, offsets, 0))
        in_order = in_range & (offsets == reached)
        sound = in_order[:-1] & in_order[1:]
        # Each offset moves the slots from it onward to the next bag. The lowest bit says whether
        # that bag is sound, so one running sum finds both.
        sound_bits = jnp.pad(sound, (0, 1)).astype(jnp.uint32)
        states = 2 * jnp.arange(offsets.size, dtype=jnp.uint32) + sound_bits
        steps = states - jnp.pad(states[:-1], (1, 0))
        state = jnp.cumsum(jnp.zeros(slots + 1, jnp.uint32).at[reached].add(steps)[:-1])
        of_slot = jnp.minimum((state >> 1).astype(jnp.int32), sound.size - 1)
        return cls(sound, of_slot, holds=state & 1 == 1)

    def pool(
        self, source: Source, dtype: np.dtype, weights: Array | None, rates: Array | None = None
    ) -> Array:
        pool = SumRows(source.side, Side(ascending=True), 0, rows=self.sound.size, dtype=dtype)
        found = pool(
            source=source.matrices,
            source_ids=source.ids,
            sink_ids=self.of_slot,
            weights=weights,
            rates=rates,
        )
        return found["sums"]

    def total(self, weights: Array) -> Array:
        return self.pool(Source(jnp.ones(1, weights.dtype), None), weights.dtype, weights)

    def spread_max(self, rows: Array, lowest: float) -> Array:
        bags = self.of_slot + 1  # Where there are no bags, `of_slot` is -1.
        tops = jnp.full((self.sound.size + 1, rows.shape[-1]), lowest, rows.dtype)
        tops = tops.at[bags].max(resharded(rows), indices_are_sorted=True)
        return rows_at(tops, bags)

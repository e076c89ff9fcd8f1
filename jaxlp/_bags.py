"""Which slots each bag holds. Arrays with a value for each slot are `[*slots, k]`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._dense.rows import Side, Target, left_out
from jaxlp._types import out_sharding, resharded


@dataclasses.dataclass(frozen=True)
class FixedBags:
    """The last axis of the slots runs through each bag."""

    operations: Any

    def pool(self, matrices: Array, ids: Array, side: Side, weights: Array, dtype: Any) -> Array:
        """Each bag's weighted sum of the rows that its ids name."""
        sides, target = (side, Side(bags=True)), Target(ids.ndim - 2, 1, dtype)
        sums = self.operations.sum_rows(
            matrices, ids, left_out(ids), weights, sides=sides, target=target, linear=False
        )
        return sums.squeeze(-2)

    def total(self, values: Array) -> Array:
        return values.sum(-2)

    def spread_max(self, values: Array, lowest: Any) -> Array:
        """For each slot, the maximum over its bag."""
        return values.max(-2, keepdims=True, initial=lowest)


@dataclasses.dataclass(frozen=True)
class RaggedBags:
    """Bags cut from one list of slots.

    Attributes:
      sound: for each bag, whether its offsets are.
      of_slot: the bag of each slot. A slot in none has a neighbour's, to keep them in order.
      holds: whether each slot is in a sound bag.
    """

    operations: Any
    sound: Array
    of_slot: Array
    holds: Array

    @classmethod
    def from_offsets(cls, operations: Any, offsets: Array, slots: Any) -> "RaggedBags":
        offsets = resharded(offsets)
        in_range = (offsets >= 0) & (offsets <= slots)
        reached = jax.lax.cummax(jnp.where(in_range, offsets, 0))
        in_order = in_range & (offsets == reached)
        sound = in_order[:-1] & in_order[1:]
        # Each offset moves the slots from it onward to the next bag. The lowest bit says whether
        # that bag is sound, so one running sum finds both.
        states = 2 * jnp.arange(offsets.size, dtype=jnp.uint32) + jnp.pad(sound, (0, 1)).astype(
            jnp.uint32
        )
        steps = states - jnp.pad(states[:-1], (1, 0))
        state = jnp.cumsum(jnp.zeros(slots, jnp.uint32).at[reached].add(steps, mode="drop"))[
            :, None
        ]
        of_slot = jnp.minimum((state >> 1).astype(jnp.int32), sound.size - 1)
        return cls(operations, sound[:, None], of_slot, state & 1 == 1)

    def pool(self, matrices: Array, ids: Array, side: Side, weights: Array, dtype: Any) -> Array:
        sides, target = (side, Side(bags=True)), Target(0, self.sound.shape[0], dtype)
        return self.operations.sum_rows(
            matrices, ids, self.of_slot, weights, sides=sides, target=target, linear=False
        )

    def total(self, values: Array) -> Array:
        return self.pool(
            jnp.ones((1, 1), values.dtype), left_out(values), Side(), values, values.dtype
        )

    def spread_max(self, values: Array, lowest: Any) -> Array:
        bags, sharding = self.of_slot[:, 0], out_sharding((), values)
        tops = jnp.full((self.sound.shape[0] + 1, values.shape[-1]), lowest, values.dtype)
        return (
            tops.at[bags]
            .max(resharded(values), indices_are_sorted=True)
            .at[bags]
            .get(out_sharding=sharding)
        )

"""The operation that pools all the features of a group."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import positions
from jaxlp._core.operation.base import pull_back
from jaxlp._core.operation.batch import Batch, Mapped
from jaxlp._core.records import jvp_of, record
from jaxlp._core.sharding.partitioning import ShardedOperation
from jaxlp._core.sharding.signature import Operand, Result, Shard, Signature, Sum
from jaxlp._core.sharding.specs import resharded
from jaxlp._core.sharding.transfer import cuts_of, spec_from
from jaxlp._core.types import INT32, Size, sum_dtype
from jaxlp._rows.bags.kernels import pool_many, pool_rows
from jaxlp._rows.bags.operations import Pool, TableBags
from jaxlp._rows.slots import as_more_slots, own_bag_ids
from jaxlp._rows.sums.kernels import MAX_COMPILED_COPIES
from jaxlp._rows.tables.features import FeatureAxes, for_kernels
from jaxlp._rows.tables.group import STRIPE_BITS, in_matrix
from jaxlp._rows.types import PADDING, BagSource, Feature, Side


def pool_features(table: Array, features: Sequence[Feature], dtype: np.dtype) -> Sequence[Array]:
    features = for_kernels(features, sum_dtype(table.dtype, dtype))
    return PoolFeatures(dtype)(GroupBags(table, features))


@record
class GroupBags:
    table: Array
    features: tuple[Feature, ...]


@dataclass(frozen=True)
class PoolFeatures(ShardedOperation[GroupBags, Sequence[Array]]):
    """Pools the bags of each feature. Its derivatives are those of `_by_mode`."""

    dtype: np.dtype

    def signature(self, x: GroupBags) -> Signature:
        axes = FeatureAxes(x.features)
        table = Operand(*axes.bags[0][: x.table.ndim - 2], "rows", "width")
        terms = Sum(("rows",), sum_dtype(self.dtype))
        pooled = tuple(
            Result((*bags, "width"), self.dtype, terms, _pooled_spec(feature, x.table))
            for bags, feature in zip(axes.bags, x.features, strict=True)
        )
        return Signature.of(
            GroupBags(table, axes.operands),
            pooled,
            whole=axes.inner,
            new_sizes=axes.new_sizes,
            pinned=("rows", "width"),
        )

    def run(self, shard: Shard, x: GroupBags) -> Sequence[Array]:
        held, side = shard.split("rows"), Side(PADDING)
        # On a GPU, each gather would be one more launch.
        are_many = shard.platform == "cpu" and len(x.features) > MAX_COMPILED_COPIES
        pool = pool_many if are_many else pool_rows
        if not held.axes:
            source = BagSource(x.table, side, stripe_bits=STRIPE_BITS)
            return pool(shard, source, x.features, self.dtype)
        own = []
        for feature in x.features:
            stored = in_matrix(feature, held.total)
            ids, side = own_bag_ids(held, stored.ids, Side(PADDING))
            own.append(replace(stored, ids=ids))
        return pool(shard, BagSource(x.table, side), own, sum_dtype(self.dtype))

    def jvp(self, x: GroupBags, dx: GroupBags) -> tuple[Sequence[Array], Sequence[Array]]:
        _, dy = jvp_of(self._by_mode, x, dx)
        return self(x), dy

    def transpose(
        self, known: GroupBags, linear: GroupBags, cotangents: Sequence[Array]
    ) -> GroupBags:
        return pull_back(self._by_mode, known, linear, cotangents)

    def batch(self, batch: Batch[GroupBags]) -> Mapped[Sequence[Array]]:
        return as_more_slots(self, batch, batch.names.table)

    def _by_mode(self, x: GroupBags) -> Sequence[Array]:
        """The same results from one list of bags for each mode, whose features share a gradient."""
        features = [in_matrix(feature, x.table.shape[-2]) for feature in x.features]
        pooled: dict[int, Array] = {}
        for mode in sorted({feature.mode for feature in features}):
            chosen = [i for i, feature in enumerate(features) if feature.mode == mode]
            found = _pool_as_one_list(x.table, [features[i] for i in chosen], self.dtype)
            pooled.update(zip(chosen, found, strict=True))
        types: Any = self.result_types(jax.tree.map(jax.typeof, x))
        return tuple(resharded(pooled[i], t.sharding.spec.partitions) for i, t in enumerate(types))


def _pooled_spec(feature: Any, table: Any) -> jax.P:
    """From the operands' types: bags are split like their ids, and then like the table's width."""
    *lists, _ = cuts_of(feature.ids.sharding.spec)
    *_, width = cuts_of(table.sharding.spec)
    bags = [] if feature.offsets is None else [()]
    taken = sum(lists, ())
    return spec_from((*lists, *bags, tuple(name for name in width if name not in taken)))


def _pool_as_one_list(table: Array, features: Sequence[Feature], dtype: np.dtype) -> list[Array]:
    """Pools features of one mode. An offset of -1 after each of their lists keeps those apart."""
    *stack, _, width = table.shape

    def joined(arrays: list[Array]) -> Array:
        flat = [x.reshape(*stack, math.prod(x.shape[len(stack) :])) for x in arrays]
        return jnp.concatenate(flat, -1)

    features = jax.tree.map(resharded, features)
    offsets, first_slot = [], 0
    for feature in features:
        offsets.append(_offsets_in_one_list(feature, len(stack), first_slot))
        first_slot += math.prod(feature.ids.shape[len(stack) :])
    weights = None
    if given := [f.weights for f in features if f.weights is not None]:
        ones = functools.partial(jnp.ones, dtype=given[0].dtype)
        weights = joined([ones(f.ids.shape) if f.weights is None else f.weights for f in features])
    ids = joined([feature.ids for feature in features])
    all_offsets = joined([*offsets, jnp.full((*stack, 1), -1, INT32)])
    bags = Feature(ids, all_offsets, weights, features[0].mode)
    pooled = Pool(Side(PADDING), dtype)(TableBags(table, bags)).rows

    sizes = [math.prod(own.shape[len(stack) :]) for own in offsets]
    parts = jax.lax.split(resharded(pooled), sizes, axis=len(stack))
    # The last two bags of each list are those on either side of its -1.
    return [
        part.reshape(*own.shape, width)[..., :-2, :].reshape(*feature.bags_shape, width)
        for feature, own, part in zip(features, offsets, parts, strict=True)
    ]


def _offsets_in_one_list(feature: Feature, stack_ndim: int, first_slot: Size) -> Array:
    *lists, length = feature.ids.shape
    offsets = feature.offsets
    if offsets is None:
        offsets = jnp.broadcast_to(length * positions((*lists, 2), -1), (*lists, 2))
    inner = lists[stack_ndim:]
    numbers = jnp.arange(math.prod(inner), dtype=INT32).reshape(*[1] * stack_ndim, *inner, 1)
    in_range = (offsets >= 0) & (offsets <= length)
    moved = jnp.where(in_range, first_slot + numbers * length + offsets, -1)
    return jnp.pad(moved, [*[(0, 0)] * len(lists), (0, 1)], constant_values=-1)

"""The custom calls on bags, each beside its stand-in. cc/ffi/decode_bags.h is the other side."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.operation.kernel import Buffer, Kernel, call
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import F32, INT32, Size, is_symbolic
from jaxlp._rows.bags import plain
from jaxlp._rows.quantized import Matrices, kernel_operands
from jaxlp._rows.sums import kernels as sums
from jaxlp._rows.types import BagSource, Feature, Side, Sink, Source


def _pool_rows(
    target: str,
    source: BagSource,
    features: Sequence[Feature],
    dtype: np.dtype,
    gathers: bool = False,
) -> Sequence[Array]:
    """One call pools all the features. With `gathers`, kernels cut its result into theirs."""
    width = source.table.shape[-1]
    shapes = [feature.bags_shape for feature in features]
    bounds = [0, *itertools.accumulate(map(math.prod, shapes))]
    result = Buffer((bounds[-1], width), dtype)
    pooled, *_ = sums.call_pool(target, source, features, result, linear=False)

    def cut_out(begin: Size, end: Size) -> Array:
        if not gathers or is_symbolic(begin, end) or end - begin > sums.MAX_CONSTANT_IDS:
            return pooled[begin:end]
        ids = jnp.asarray(np.arange(begin, end, dtype=INT32))
        return sums.gather.custom_call(Source(pooled, ids), dtype, True)

    parts = itertools.starmap(cut_out, itertools.pairwise(bounds))
    return tuple(part.reshape(*shape, width) for part, shape in zip(parts, shapes, strict=True))


def _max_rows(
    target: str, source: BagSource, feature: Feature, dtype: np.dtype
) -> tuple[Array, Array]:
    result = Buffer((*feature.bags_shape, source.table.shape[-1]), dtype)
    maxima, *_, winners = sums.call_pool(target, source, [feature], result, linear=False)
    return maxima, winners


def _shrink_rows(table: Matrices, ids: Array, side: Side, max_norm: float, width: Split) -> Array:
    if width.axes:  # A row's squares have to cross devices.
        return plain.shrink_rows(table, ids, side, max_norm, width)
    shrinks = Buffer((*ids.shape, 2), F32)
    attributes = {"padding_id": sums.special_id(side.padding_id), "max_norm": np.float32(max_norm)}
    operands = {**kernel_operands("table", table), "ids": ids.ravel()}
    return call(shrink_rows.target, operands, shrinks, attributes)


def _spread_winners(source: Source, winners: Array, sink: Sink, weights: Array | None) -> Array:
    return sums.call_sum(spread_winners.target, source, sink, weights, linear=True, winners=winners)


def _locate_slots(offsets: Array, length: Size) -> Array:
    located = Buffer((*offsets.shape[:-1], length), INT32)
    return call(locate_slots.target, {"offsets": offsets}, located, {})


pool_rows = sums.BagKernel(sums.POOL_TARGET, _pool_rows, plain.pool_rows)
pool_many = sums.BagKernel(
    pool_rows.target, functools.partial(_pool_rows, gathers=True), plain.pool_rows
)
max_rows = sums.BagKernel("jaxlp_max_rows", _max_rows, plain.max_rows)
shrink_rows = Kernel("jaxlp_shrink_rows", _shrink_rows, plain.shrink_rows)
spread_winners = Kernel("jaxlp_spread_picks", _spread_winners, plain.spread_winners)
locate_slots = Kernel("jaxlp_locate_slots", _locate_slots, plain.locate_slots)

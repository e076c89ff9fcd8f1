"""The custom calls on rows, each beside its stand-in. cc/ffi/decode_rows.h is the other side."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Concatenate, Generic, ParamSpec, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core import backends
from jaxlp._core.arithmetic import ceil_div
from jaxlp._core.jax_internals.tracing import max_dim, min_dim
from jaxlp._core.operation.kernel import Buffer, Kernel, call
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.types import F32, INT32, Size, is_symbolic
from jaxlp._rows.quantized import kernel_operands
from jaxlp._rows.sums import plain
from jaxlp._rows.types import BagSource, Feature, Sink, Source, slots_shape

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

POOL_TARGET = "jaxlp_pool_rows"
_ON_CPU = "_on_cpu"
# XLA takes 30 ms to compile each copy of a part of an array, and next to none for a custom call.
# So beyond this many parts, kernels copy them. Their ids are constants, or XLA would compile those.
MAX_COMPILED_COPIES = 64
MAX_CONSTANT_IDS = 2**16

# A sum cuts its sorted slots into slices, each with two rows of f32 scratch. More slices mean more
# threads at work. The order of the additions follows from these numbers.
_MIN_SLICE_LENGTH = 32
_MIN_CPU_SLICE_LENGTH = 256  # As in `RangeSums`.
_MAX_SLICES = 16384
_MAX_SLICE_COLUMNS = 2**20
_PACK_BYTES = 16
_MODES = {"sum": 0, "mean": 1, "sqrtn": 2, "max": 0}  # A maximum has a target of its own.


@dataclasses.dataclass(frozen=True)
class BagKernel(Generic[_Arguments, _Result]):
    """A `Kernel` of which the CPU also has a form with less scratch, for programs that stay here.

    `custom_call` takes the target of the chosen form first.
    """

    target: str
    custom_call: Callable[Concatenate[str, _Arguments], _Result]
    stand_in: Callable[_Arguments, _Result]

    def __call__(
        self, shard: Shard, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Result:
        if shard.has_kernel(self.target + _ON_CPU, portable=False):
            return self.custom_call(self.target + _ON_CPU, *args, **kwargs)
        if shard.has_kernel(self.target):
            return self.custom_call(self.target, *args, **kwargs)
        return self.stand_in(*args, **kwargs)


def special_id(value: int | None) -> np.int64:
    return np.int64(2**32 if value is None else value)


def _flat(per_slot: Array | None) -> Array | None:
    return None if per_slot is None else per_slot.ravel()


def sort_scratch(entry_count: Size) -> tuple[Buffer, Buffer]:
    """Room for the entries before and after a pass of the sort, and for the counts of digits."""
    return Buffer((2, entry_count, 3), INT32), Buffer((backends.cpu.sort_counters,), INT32)


def slice_count(entry_count: Size, width: Size) -> Size:
    most = min_dim(_MAX_SLICES, _MAX_SLICE_COLUMNS // max_dim(width, 1))
    return max_dim(min_dim(entry_count // _MIN_SLICE_LENGTH, most), 1)


def count_entries(feature: Feature) -> Size:
    """One for each slot, and one more for each bag that may be empty."""
    *lists, length = feature.ids.shape
    if feature.offsets is None:
        return math.prod(lists) * (length + 1 - min_dim(length, 1))
    bags = feature.offsets.shape[-1] - 1
    return math.prod(lists) * (length + bags) * min_dim(bags, 1)


def feature_operands(features: Sequence[Feature]) -> dict[str, Array | None]:
    operands: dict[str, Array | None] = {}
    for i, f in enumerate(features):
        operands |= {f"ids{i}": f.ids, f"offsets{i}": f.offsets, f"weights{i}": f.weights}
    return operands


def feature_attributes(features: Sequence[Feature]) -> dict[str, np.ndarray]:
    spans = [feature.span for feature in features]
    return {
        "modes": np.array([_MODES[feature.mode] for feature in features], np.int64),
        "first_rows": np.array([0 if span is None else span.start for span in spans], np.int64),
        "rows": np.array([-1 if span is None else len(span) for span in spans], np.int64),
    }


def _pool_scratch(target: str, features: Sequence[Feature], pooled: Buffer) -> list[Buffer]:
    is_max = features[0].mode == "max"
    bag_count, width = math.prod(pooled.shape[:-1]), pooled.shape[-1]
    entry_count = sum(map(count_entries, features))
    slices = slice_count(entry_count, width)
    starts = Buffer((bag_count,), INT32)
    if target.endswith(_ON_CPU):
        slices = min_dim(slices, ceil_div(max_dim(entry_count, 1), _MIN_CPU_SLICE_LENGTH))
        return [starts] if is_max else [starts, Buffer((slices, width), F32)]
    words_per_column = 2 if is_max else 1
    entries = Buffer((entry_count, 3), INT32)
    scales = Buffer((bag_count, 2), F32)
    return [entries, starts, scales, Buffer((2 * words_per_column * slices, width), F32)]


def call_pool(
    target: str, source: BagSource, features: Sequence[Feature], pooled: Buffer, linear: bool
) -> tuple[Array, ...]:
    """Calls a kernel that reads bags straight from their ids. A maximum also gives its winners."""
    winners = [Buffer(pooled.shape, INT32)] if features[0].mode == "max" else []
    scratch = _pool_scratch(target, features, pooled)
    table = kernel_operands("table", source.table)
    operands = {**table, "shrinks": source.shrinks, **feature_operands(features)}
    attributes = {
        "padding_id": special_id(source.side.padding_id),
        "elsewhere_id": special_id(source.side.elsewhere_id),
        "linear": linear,
        "stripe_bits": np.int64(source.stripe_bits),
        **feature_attributes(features),
    }
    return call(target, operands, (pooled, *scratch, *winners), attributes)


def call_sum(
    target: str,
    source: Source,
    sink: Sink,
    weights: Array | None,
    linear: bool,
    *more_scratch: Buffer,
    **more_operands: Array | None,
) -> Array:
    """Calls a kernel that sorts the slots by their sink's row. An operand `table` is added to."""
    slot_count, width = math.prod(slots_shape(source.ids, sink.ids, weights)), sink.shape[-1]
    sums = Buffer(sink.shape, sink.dtype, in_place_of="table", may_overlap="table")
    partials = Buffer((2 * slice_count(slot_count, width), width), F32)
    per_slot = {"from_ids": _flat(source.ids), "to_ids": _flat(sink.ids), "weights": _flat(weights)}
    operands = {**kernel_operands("from", source.matrices), **per_slot, **more_operands}
    results = sums, sort_scratch(slot_count), partials, more_scratch
    attributes = {
        "from_padding_id": special_id(source.side.padding_id),
        "to_padding_id": special_id(sink.side.padding_id),
        "ascending": sink.ids is None or sink.side.ascending,
        "linear": linear,
    }
    return call(target, operands, results, attributes)[0]


def _gather(source: Source, dtype: np.dtype, linear: bool) -> Array:
    rows = Buffer((*slots_shape(source.ids), source.matrices.shape[-1]), dtype)
    attributes = {"padding_id": special_id(source.side.padding_id), "linear": linear}
    operands = {**kernel_operands("table", source.matrices), "ids": _flat(source.ids)}
    return call(gather.target, operands, rows, attributes)


def _sum_rows(source: Source, sink: Sink, weights: Array | None, linear: bool) -> Array:
    # CUDA zeroes the untouched rows while it sums the others, if rows are whole packs.
    row_bytes = sink.shape[-1] * sink.dtype.itemsize
    is_aligned = is_symbolic(row_bytes) or row_bytes % _PACK_BYTES == 0
    touched = Buffer((math.prod(sink.shape[:-1]) if is_aligned else 0,), np.uint8)
    return call_sum(sum_rows.target, source, sink, weights, linear, touched)


def _sum_fixed_bags(
    target: str, source: Source, sink: Sink, weights: Array | None, linear: bool
) -> Array:
    """`sum_rows` into a sink without ids, whose stack is at least as long as the source's."""
    assert source.ids is not None
    lists = sink.shape[:-1]
    shape = (*lists, math.prod(source.ids.shape[len(lists) :]))
    weights = None if weights is None else weights.reshape(shape)
    features = [Feature(source.ids.reshape(shape), weights=weights)]
    sums = Buffer(sink.shape, sink.dtype)
    return call_pool(target, BagSource(source.matrices, source.side), features, sums, linear)[0]


def _dot_rows(left: Source, right: Source) -> Array:
    operands = {
        **kernel_operands("left", left.matrices),
        **kernel_operands("right", right.matrices),
        "left_ids": _flat(left.ids),
        "right_ids": _flat(right.ids),
    }
    dots = Buffer(slots_shape(left.ids, right.ids), F32)
    attributes = {
        "left_padding_id": special_id(left.side.padding_id),
        "right_padding_id": special_id(right.side.padding_id),
    }
    return call(dot_rows.target, operands, dots, attributes)


def _add_rows(table: Array, ids: Array, updates: Array, seeds: Array | None) -> Array:
    source, sink = Source(updates), Sink(table.shape, table.dtype, ids)
    return call_sum(add_rows.target, source, sink, None, linear=True, table=table, seeds=seeds)


def _set_rows(table: Array, ids: Array, values: Array) -> Array:
    written = Buffer(table.shape, table.dtype, in_place_of="table")
    return call(set_rows.target, {"values": values, "ids": ids, "table": table}, written, {})


def _distinct(ids: Array, row_count: Size) -> tuple[Array, Array]:
    # Sizes travel as shapes, to allow symbolic ones.
    operands = {"ids": ids, "table_shape": jnp.zeros((row_count, 0), INT32)}
    per_id = Buffer(ids.shape, INT32)
    return call(distinct.target, operands, (per_id, per_id, sort_scratch(ids.shape[-1])), {})[:2]


gather = Kernel("jaxlp_gather", _gather, plain.gather)
sum_rows = Kernel("jaxlp_sum_rows", _sum_rows, plain.sum_rows)
sum_fixed_bags = BagKernel(POOL_TARGET, _sum_fixed_bags, plain.sum_rows)
dot_rows = Kernel("jaxlp_dot_rows", _dot_rows, plain.dot_rows)
add_rows = Kernel("jaxlp_add_rows", _add_rows, plain.add_rows)
# Only the CPU has these. On a GPU, XLA's own radix sort and scatter do them well.
set_rows = Kernel("jaxlp_set_rows", _set_rows, plain.set_rows)
distinct = Kernel("jaxlp_distinct", _distinct, plain.distinct)

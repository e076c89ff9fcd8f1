"""The custom calls of the softmax, each beside its stand-in. cc/ffi/decode_loss.h reads them.

Labels, picks and class weights are those of this device's classes alone.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxlp._core import backends
from jaxlp._core.operation.kernel import Buffer, Kernel, call
from jaxlp._core.records import named
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import F32, INT32, Size, is_symbolic, sum_dtype
from jaxlp._loss.on_rows import Linear
from jaxlp._loss.shaping import Shaping
from jaxlp._loss.softmax import plain
from jaxlp._loss.softmax.rows import (
    Factors,
    Largest,
    LikeLogits,
    Point,
    Rows,
    Statistics,
    Sums,
    Top,
)
from jaxlp._loss.softmax.shards import total_weight

Operands = Mapping[str, Array | None]


def statistics_buffers(x: Rows) -> Statistics:
    query = x.query
    wide = sum_dtype(x.logits.dtype)
    each = Buffer(query.labels.shape, wide)
    top, sums = Top(each), Sums(rest=each, pivot_logit=each, gap=each)
    if query.around_top:
        top = Top(each, Buffer(each.shape, INT32))
        sums = dataclasses.replace(sums, moment=each)
    if query.picks is not None:
        sums = dataclasses.replace(sums, picked=Buffer(query.picks.shape, wide))
    if x.has_targets:
        sums = dataclasses.replace(sums, target_mass=each, target_gap=each, pivot_target=each)
    return Statistics(top, sums)


def gradient_buffer(x: Rows) -> Buffer:
    return Buffer(x.logits.shape, x.gradient_dtype or x.logits.dtype)


def largest_buffers(x: Rows, k: Size) -> Largest:
    shape = (*x.query.labels.shape, k)
    return Largest(Buffer(shape, sum_dtype(x.logits.dtype)), Buffer(shape, INT32))


def row_scratch() -> Buffer:
    return Buffer((backends.cpu.row_scratch_bytes // 4,), F32)


def shaping_attributes(shaping: Shaping, prefix: str = "") -> dict[str, object]:
    scale, softcap = np.float32(shaping.scale), np.float32(shaping.softcap or 0)
    return {prefix + "scale": scale, prefix + "softcap": softcap}


def class_attributes(classes: Split, shaping: Shaping) -> dict[str, object]:
    count = classes.length if classes.axes else classes.total
    num_classes = np.int64(0 if is_symbolic(count) else count)  # 0 stands for all.
    return {"num_classes": num_classes, **shaping_attributes(shaping)}


def _row_attributes(x: Rows) -> dict[str, object]:
    flags = {"smoothing": x.query.smoothing, "skip_label": np.int64(x.query.skip_label)}
    return class_attributes(x.classes, x.shaping) | flags


def _label_operands(x: Rows) -> dict[str, Array | None]:
    return {
        "logits": x.logits,
        "labels": x.query.labels,
        "class_weights": x.query.class_weights,
        "class_limit": x.class_limit,
        "row_scale": x.query.scales.row_scale,
    }


def _call(target: str, x: Rows, operands: Operands, results: Any, **flags: bool) -> Any:
    """Adds what every call takes, but those for the curvature and the largest logits."""
    common = _label_operands(x) | {"picks": x.query.picks, "targets": x.matrices.targets}
    attributes = _row_attributes(x) | {"around_top": x.query.around_top} | flags
    found, _ = call(target, {**common, **operands}, (results, row_scratch()), attributes)
    return found


def _softmax(x: Rows) -> Statistics:
    return _call(softmax.target, x, {}, statistics_buffers(x))


def _with_tangent(x: Rows, tangents: LikeLogits) -> tuple[Statistics, Sums]:
    operands = {"d_logits": tangents.logits, "d_targets": tangents.targets}
    statistics = statistics_buffers(x)
    return _call(with_tangent.target, x, operands, (statistics, statistics.sums))


def _with_gradient_target(x: Rows) -> str:
    return "jaxlp_soft_targets_with_gradient" if x.has_targets else "jaxlp_softmax_with_gradient"


def has_with_gradient(shard: Shard, x: Rows) -> bool:
    return shard.has_kernel(_with_gradient_target(x), portable=not x.has_targets)


def with_gradient(x: Rows, factors: Factors) -> tuple[Statistics, Array]:
    """It has no stand-in, since it is a softmax and then a gradient."""
    # The spread is `sum(class_weights) * lse - sum(class_weights * z)`.
    spread = factors.per_spread
    weight = total_weight(x.query, x.classes.total, factors.per_nll)
    operands = {
        "per_nll": factors.per_nll,
        "per_lse": None if spread is None else spread * weight,
        "per_lse_squared": factors.per_lse_squared,
        "per_logit": None if spread is None else -spread,
    }
    result = gradient_buffer(x)
    if x.gradient_dtype is not None:  # A head has made the logits, and nothing else needs them.
        in_place_of = "logits" if result.dtype == x.logits.dtype else None
        result = Buffer(result.shape, result.dtype, in_place_of, may_overlap="logits")
    return _call(_with_gradient_target(x), x, operands, (statistics_buffers(x), result))


def _gradient(x: Linear[Point, Sums], buffers: LikeLogits) -> LikeLogits:
    rows, cotangents = x.point.rows, x.direction
    if rows.query.picks is None or cotangents.picked is None:
        rows = rows.asking(picks=None)
    elif cotangents.picked.shape[-1] != 1:  # The kernel adds up neighbours that pick one class.
        picks, picked = jax.lax.sort((rows.query.picks, cotangents.picked), num_keys=1)
        rows, cotangents = rows.asking(picks=picks), dataclasses.replace(cotangents, picked=picked)
    (result,) = jax.tree.leaves(buffers)
    if result.dtype == rows.logits.dtype and not rows.has_targets:
        result = dataclasses.replace(result, may_overlap="logits")
    operands = {"max": x.point.top.max, **vars(cotangents)}
    found = _call(gradient.target, rows, operands, result, of_targets=buffers.logits is None)
    return jax.tree.map(lambda _: found, buffers)


def _curvature(x: Linear[Point, Sums], dx: Linear[Point, Sums], buffers: LikeLogits) -> LikeLogits:
    rows = x.point.rows
    operands = _label_operands(rows) | {"max": x.point.top.max, "d_logits": dx.point.rows.logits}
    for prefix, sums in (("", x.direction), ("d_", dx.direction)):
        operands |= {prefix + n: named(sums).get(n) for n in ("rest", "pivot_logit", "gap")}
    results = buffers.logits, row_scratch()
    found, _ = call(curvature.target, operands, results, _row_attributes(rows))
    return LikeLogits(found)


def _largest(x: Rows, k: Size) -> Largest:
    operands = {"logits": x.logits, "class_limit": x.class_limit}
    results = largest_buffers(x, k), Buffer((backends.cpu.top_k_scratch_bytes // 4,), F32)
    found, _ = call(largest.target, operands, results, class_attributes(x.classes, x.shaping))
    return found


softmax = Kernel("jaxlp_softmax", _softmax, plain.softmax)
with_tangent = Kernel("jaxlp_softmax_with_tangent", _with_tangent, plain.softmax_with_tangent)
gradient = Kernel("jaxlp_softmax_gradient", _gradient, plain.gradient)
curvature = Kernel("jaxlp_softmax_curvature", _curvature, plain.curvature)
largest = Kernel("jaxlp_top_k", _largest, plain.largest)

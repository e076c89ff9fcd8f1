"""The custom calls of the softmax, each beside its stand-in. cc/ffi/decode_loss.h reads them.

Labels, picks and class weights are those of this device's classes alone.
"""

import functools
from collections.abc import Collection, Iterable

import jax
import numpy as np
from jax import Array

from jaxlp._core import backends
from jaxlp._core.kernel import Buffer, Kernel, call
from jaxlp._core.signature import Shard
from jaxlp._core.types import F32, INT32, Arrays, Shape, Size, is_symbolic, omit
from jaxlp._loss import plain
from jaxlp._loss.types import LABEL_SUMS, SUMS, TANGENT, TARGET_SUMS, RowOptions, Shaping

_LABEL_OPERANDS = ("labels", "class_weights", "class_limit", "row_scale")
_SOFTMAX_OPERANDS = ("logits", *_LABEL_OPERANDS, "picks", "targets")
_KERNEL_FACTORS = ("per_nll", "per_lse", "per_lse_squared", "per_logit")

Buffers = dict[str, Buffer | None]


def operands_of(x: Arrays, names: Iterable[str]) -> dict[str, Array | None]:
    return {name: x.get(name) for name in names}


def sums_of(operands: Collection[str], options: RowOptions) -> list[str]:
    """The sums that a softmax with these operands has."""
    names = [*LABEL_SUMS]
    names += ["moment"] if options.around_top else []
    names += ["picked"] if "picks" in operands else []
    names += TARGET_SUMS if "targets" in operands else []
    return names


def shaping_attributes(shaping: Shaping) -> dict[str, object]:
    return {"scale": np.float32(shaping.scale), "softcap": np.float32(shaping.softcap or 0)}


def class_attributes(options: RowOptions) -> dict[str, object]:
    classes = options.classes
    count = classes.length if classes.axes else classes.total
    num_classes = np.int64(0 if is_symbolic(count) else count)  # 0 stands for all.
    return {"num_classes": num_classes, **shaping_attributes(options.shaping)}


def _row_attributes(options: RowOptions) -> dict[str, object]:
    flags = {"smoothing": options.smoothing, "skip_label": np.int64(options.skip_label)}
    return class_attributes(options) | flags


def row_scratch() -> Buffers:
    return {"scratch": Buffer((backends.cpu.row_scratch_bytes // 4,), F32)}


def _sum_buffers(x: Arrays, options: RowOptions) -> Buffers:
    def shape(name: str) -> Shape:
        return x["picks" if name == "picked" else "labels"].shape

    return dict.fromkeys(SUMS) | {name: Buffer(shape(name), F32) for name in sums_of(x, options)}


def _call_softmax(
    target: str,
    x: Arrays,
    options: RowOptions,
    more_operands: Iterable[str] = (),
    more_results: Buffers | None = None,
    in_place: dict[str, str] | None = None,
    may_overlap: Collection[str] = (),
) -> Arrays:
    rows = x["labels"].shape
    argmax = Buffer(rows, INT32) if options.around_top else None
    statistics = {"max": Buffer(rows, F32), "argmax": argmax, **_sum_buffers(x, options)}
    found = call(
        target,
        operands=operands_of(x, [*_SOFTMAX_OPERANDS, *more_operands]),
        results=statistics | (more_results or {}) | row_scratch(),
        attributes=_row_attributes(options) | {"around_top": options.around_top},
        in_place=in_place,
        may_overlap=may_overlap,
    )
    return omit(found, ["scratch"])


def _softmax(x: Arrays, options: RowOptions) -> Arrays:
    return _call_softmax(softmax.target, x, options)


def _with_tangent(x: Arrays, options: RowOptions) -> Arrays:
    tangents = TANGENT.joined({}, _sum_buffers(x, options))
    return _call_softmax(with_tangent.target, x, options, ["d_logits", "d_targets"], tangents)


_WITH_GRADIENT = "jaxlp_softmax_with_gradient"
_TARGETS_WITH_GRADIENT = "jaxlp_soft_targets_with_gradient"


def has_with_gradient(shard: Shard, x: Arrays) -> bool:
    if "targets" in x:
        return shard.has_kernel(_TARGETS_WITH_GRADIENT, portable=False)
    return shard.has_kernel(_WITH_GRADIENT)


def with_gradient(x: Arrays, options: RowOptions, dtype: np.dtype, in_place: bool) -> Arrays:
    """It has no stand-in, since it is a softmax and then a gradient. See `SoftmaxWithGradient`."""
    factors = {}
    if "per_spread" in x:  # The spread is `sum(class_weights) * lse - sum(class_weights * z)`.
        factors["per_lse"] = x["per_spread"] * x["total_weight"]
        factors["per_logit"] = -x["per_spread"]
    logits = x["logits"]
    return _call_softmax(
        _TARGETS_WITH_GRADIENT if "targets" in x else _WITH_GRADIENT,
        x | factors,
        options,
        more_operands=_KERNEL_FACTORS,
        more_results={"d_logits": Buffer(logits.shape, dtype)},
        in_place={"logits": "d_logits"} if in_place and logits.dtype == dtype else None,
        may_overlap=("logits", "d_logits") if in_place else (),  # These logits are no slice.
    )


def _gradient(x: Arrays, options: RowOptions, of: str, dtype: np.dtype) -> Array:
    if "picked" not in x:
        x = omit(x, ["picks"])
    elif x["picks"].shape[-1] != 1:  # The kernel adds up neighbours that pick the same class.
        picks, picked = jax.lax.sort((x["picks"], x["picked"]), num_keys=1)
        x = x | {"picks": picks, "picked": picked}
    is_like_logits = dtype == x["logits"].dtype
    found = call(
        gradient.target,
        operands=operands_of(x, [*_SOFTMAX_OPERANDS, "max", *SUMS]),
        results={"gradient": Buffer(x["logits"].shape, dtype), **row_scratch()},
        attributes=_row_attributes(options)
        | {"around_top": options.around_top, "of_targets": of == "targets"},
        may_overlap=("logits", "gradient") if is_like_logits and "targets" not in x else (),
    )
    return found["gradient"]


def _curvature(x: Arrays, options: RowOptions, dtype: np.dtype) -> Array:
    cotangents = dict.fromkeys(LABEL_SUMS)
    names = ["logits", *_LABEL_OPERANDS, "max", "d_logits", *TANGENT.joined(cotangents, cotangents)]
    found = call(
        curvature.target,
        operands=operands_of(x, names),
        results={"curvature": Buffer(x["logits"].shape, dtype), **row_scratch()},
        attributes=_row_attributes(options),
    )
    return found["curvature"]


def _largest(x: Arrays, options: RowOptions, k: Size) -> Arrays:
    scratch = Buffer((backends.cpu.top_k_scratch_bytes // 4,), F32)
    buffer = functools.partial(Buffer, (*x["logits"].shape[:-1], k))
    found = call(
        _top_k.target,
        operands=operands_of(x, ["logits", "class_limit"]),
        results={"top": buffer(F32), "classes": buffer(INT32), "scratch": scratch},
        attributes=class_attributes(options),
    )
    return omit(found, ["scratch"])


softmax = Kernel("jaxlp_softmax", _softmax, plain.softmax)
with_tangent = Kernel("jaxlp_softmax_with_tangent", _with_tangent, plain.softmax_with_tangent)
gradient = Kernel("jaxlp_softmax_gradient", _gradient, plain.gradient)
curvature = Kernel("jaxlp_softmax_curvature", _curvature, plain.curvature)
_top_k = Kernel("jaxlp_top_k", _largest, plain.largest)


def largest(shard: Shard, x: Arrays, options: RowOptions, k: Size) -> Arrays:
    """The `k` largest shaped logits as `top`, and their `classes`."""
    limit = getattr(shard.kernels, "top_k_limit", None)  # CUDA keeps its list in shared memory.
    if limit is not None and (is_symbolic(k) or k > limit):
        return plain.largest(x, options, k)
    return _top_k(shard, x, options, k)

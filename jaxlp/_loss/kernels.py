"""The custom calls of the loss, each beside its stand-in. cc/ffi/decode_loss.h is the other side.

Labels and class weights are those of this device's classes alone.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core import backends
from jaxlp._core.body import TOKENS, VOCABULARY
from jaxlp._core.kernel import Buffer, Kernel, call
from jaxlp._core.split import Split
from jaxlp._core.types import BF16, F32, INT32, Arrays, Shape, Size, is_symbolic
from jaxlp._loss import plain
from jaxlp._loss.types import Labels, Projection, RowOptions, Statistics, Sums


def label_operands(labels: Labels, options: RowOptions) -> dict[str, Array | None]:
    classes = options.classes
    limit = classes.real_length[None] if classes.axes else None
    return {"labels": labels.labels, "class_weights": labels.class_weights, "class_limit": limit}


def row_attributes(options: RowOptions) -> dict[str, object]:
    classes = options.classes
    count = classes.length if classes.axes else classes.total
    return {
        "num_classes": np.int64(0 if is_symbolic(count) else count),  # 0 stands for all.
        "scale": np.float32(options.scale),
        "softcap": np.float32(options.softcap or 0),
        "smoothing": options.smoothing,
    }


def statistics_buffers(rows: Shape) -> dict[str, Buffer]:
    floats = dict.fromkeys(("max", *Sums._fields), Buffer(rows, F32))
    return floats | {"argmax": Buffer(rows, INT32)}


def _row_scratch() -> dict[str, Buffer]:
    return {"scratch": Buffer((backends.cpu.row_scratch_bytes // 4,), F32)}


def _statistics(
    logits: Array, labels: Labels, options: RowOptions, find_argmax: bool
) -> Statistics:
    found = call(
        statistics.target,
        operands={"logits": logits, **label_operands(labels, options)},
        results=statistics_buffers(logits.shape[:-1]) | _row_scratch(),
        attributes=row_attributes(options) | {"find_argmax": find_argmax},
    )
    return Statistics.among(found)


def _tangent(
    logits: Array, labels: Labels, row_max: Array, d_logits: Array, options: RowOptions
) -> Sums:
    found = call(
        tangent.target,
        operands={
            "logits": logits,
            **label_operands(labels, options),
            "max": row_max,
            "tangent": d_logits,
        },
        results=dict.fromkeys(Sums._fields, Buffer(logits.shape[:-1], F32)) | _row_scratch(),
        attributes=row_attributes(options),
    )
    return Sums.among(found)


def _gradient(
    logits: Array,
    labels: Labels,
    row_max: Array,
    cotangents: Sums,
    options: RowOptions,
    dtype: np.dtype,
) -> Array:
    found = call(
        gradient.target,
        operands={
            "logits": logits,
            **label_operands(labels, options),
            "max": row_max,
            **cotangents._asdict(),
        },
        results={"gradient": Buffer(logits.shape, dtype)},
        attributes=row_attributes(options),
    )
    return found["gradient"]


def _product(
    result: str, x: Arrays, projection: Projection, classes: Split, dtype: np.dtype
) -> Array:
    sizes: dict[str, Size] = {}
    left, right = (name for name in ("logits", "hidden", "head") if name != result)
    for name in (left, right):
        sizes.update(zip(projection.axes[name], x[name].shape, strict=True))
    scratch = backends.cpu.product_scratch_bytes(sizes[TOKENS], sizes["depth"], sizes[VOCABULARY])
    rounding = np.int64(projection.dtype == BF16)
    if rounding and projection.head_dtype == BF16 and "head" in x:
        # XLA cancels this against the widening that a higher derivative has done.
        x = x | {"head": x["head"].astype(BF16)}
    shape = tuple(sizes[axis] for axis in projection.axes[result])
    found = call(
        product.target,
        operands={
            "left": x[left],
            "right": x[right],
            "addend": x.get("addend"),
            "kept": x["kept"].astype(jnp.uint8),
            "class_limit": classes.real_length[None],
            "scale": x["scale"][None] if "scale" in x else None,
        },
        results={
            "product": Buffer(shape, F32 if "addend" in x else dtype),
            "scratch": Buffer((scratch,), jnp.uint8),
        },
        attributes={
            "result": np.int64(("logits", "hidden", "head").index(result)),
            "head_transposed": projection.layout == "dv",
            "round_left": rounding,
            "round_right": rounding,
        },
        in_place={"addend": "product"},
    )
    return found["product"].astype(dtype)


statistics = Kernel("jaxlp_cross_entropy_statistics", _statistics, plain.statistics)
tangent = Kernel("jaxlp_cross_entropy_tangent", _tangent, plain.tangent)
gradient = Kernel("jaxlp_cross_entropy_gradient", _gradient, plain.gradient)
product = Kernel("jaxlp_head_product", _product, plain.product, portable=False)

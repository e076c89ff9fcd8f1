"""The statistics of rows of logits, their tangent, and its transpose.

All three primitives take `(logits, labels, class_weights, ...)`. `tangent` and `gradient` go on
with the rows' maxima, then with the operands that they are linear in.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jaxlp import _dense
from jaxlp._dense import RowOptions, Statistics, Sums
from jaxlp._primitives import backends, kernel


def row_statistics(
    logits: Array, labels: Array, class_weights: Array, options: RowOptions, find_argmax: bool
) -> Statistics:
    operands = kernel.vary_together(logits, labels, class_weights)
    row_max, *sums, argmax = statistics_p.bind(*operands, options=options, find_argmax=find_argmax)
    return Statistics(row_max, Sums(*sums), argmax)


def _per_row(logits: ShapedArray, *dtypes: Any) -> list[ShapedArray]:
    spec = tuple(logits.sharding.spec)[: logits.ndim - 1]
    return [kernel.array_type(logits, logits.shape[:-1], np.dtype(t), spec) for t in dtypes]


def _call(*_: ShapedArray, options: RowOptions, reduces: bool, **flags: bool) -> kernel.Call:
    attributes = {
        "num_classes": np.int64(options.num_classes or 0),
        "scale": np.float32(options.scale),
        "softcap": np.float32(options.softcap or 0),
        "smoothing": options.smoothing,
        **flags,
    }
    scratch = ShapedArray((backends.cpu.row_scratch_bytes // 4,), np.float32)
    return kernel.Call(attributes, [scratch] if reduces else [])


def _dense_statistics(*operands: Array, **params: Any) -> list[Array]:
    return jax.tree.leaves(_dense.row_statistics(*operands, **params))


def _dense_tangent(logits: Array, *operands: Array, options: RowOptions) -> list[Array]:
    labels, class_weights, row_max, tangent = operands
    _, sums = jax.jvp(
        lambda x: _dense.row_sums(x, labels, class_weights, row_max, options), (logits,), (tangent,)
    )
    return list(sums)


def _dense_gradient(logits: Array, *operands: Array, options: RowOptions) -> list[Array]:
    labels, class_weights, row_max, *cotangents = operands
    _, pull = jax.vjp(lambda x: _dense.row_sums(x, labels, class_weights, row_max, options), logits)
    return list(pull(Sums(*cotangents)))


statistics_p = kernel.define(
    "jaxlp_cross_entropy_statistics",
    result_types=lambda logits, *_, **__: _per_row(logits, *4 * [np.float32], np.int32),
    call=functools.partial(_call, reduces=True),
    dense=_dense_statistics,
)
tangent_p = kernel.define(
    "jaxlp_cross_entropy_tangent",
    result_types=lambda logits, *_, **__: _per_row(logits, *3 * [np.float32]),
    call=functools.partial(_call, reduces=True),
    dense=_dense_tangent,
)
gradient_p = kernel.define(
    "jaxlp_cross_entropy_gradient",
    result_types=lambda logits, *_, **__: [logits.update(weak_type=False)],
    call=functools.partial(_call, reduces=False),
    dense=_dense_gradient,
)


def _statistics_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, options: RowOptions, find_argmax: bool
) -> tuple[list[Array], list[Any]]:
    results = statistics_p.bind(*primals, options=options, find_argmax=find_argmax)
    row_max, *_, argmax = results
    sums = tangent_p.bind(*primals, row_max, ad.instantiate_zeros(tangents[0]), options=options)
    d_max, d_argmax = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in (row_max, argmax))
    return results, [d_max, *sums, d_argmax]


def _derivative_jvp(
    primitive: Primitive,
    dense: Callable[..., list[Array]],
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    options: RowOptions,
) -> tuple[list[Array], list[Array]]:
    logits, *constants = primals[:4]
    linear, d_linear = primals[4:], [ad.instantiate_zeros(t) for t in tangents[4:]]
    results = primitive.bind(*primals, options=options)
    if isinstance(tangents[0], ad.Zero):
        return results, primitive.bind(logits, *constants, *d_linear, options=options)
    # The second derivative in the logits has no kernel. Its two terms largely cancel, so both go to
    # XLA, which adds them before it rounds.
    _, d_results = jax.jvp(
        lambda x, *rest: dense(x, *constants, *rest, options=options),
        (logits, *linear),
        (tangents[0], *d_linear),
    )
    return results, d_results


def _tangent_transpose(cotangents: Sequence[Any], *operands: Any, options: RowOptions) -> list[Any]:
    *constants, tangent = operands
    (gradient,) = gradient_p.bind(
        *constants, *map(ad.instantiate_zeros, cotangents), options=options
    )
    return [None] * 4 + [kernel.sharded_like(tangent.aval, gradient)]


def _gradient_transpose(
    cotangents: Sequence[Any], *operands: Any, options: RowOptions
) -> list[Any]:
    sums = tangent_p.bind(*operands[:4], ad.instantiate_zeros(cotangents[0]), options=options)
    return [None] * 4 + [
        kernel.sharded_like(operand.aval, value) if ad.is_undefined_primal(operand) else None
        for operand, value in zip(operands[4:], sums, strict=True)
    ]


def _batch(
    primitive: Primitive,
    axis_data: Any,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    **params: Any,
) -> tuple[list[Array], list[int | None]]:
    if all(dim is None for dim in dims):
        results = primitive.bind(*operands, **params)
        return results, [None] * len(results)
    # The mapped axis is one more axis of rows. Class weights that all rows share stay as they are.
    shared_weights = dims[2] is None and operands[2].ndim == 1
    batched = [
        operand if i == 2 and shared_weights else kernel.batch_first(axis_data, operand, dim)
        for i, (operand, dim) in enumerate(zip(operands, dims, strict=True))
    ]
    results = primitive.bind(*kernel.vary_together(*batched), **params)
    return results, [0] * len(results)


ad.primitive_jvps[statistics_p] = _statistics_jvp
ad.primitive_jvps[tangent_p] = functools.partial(_derivative_jvp, tangent_p, _dense_tangent)
ad.primitive_jvps[gradient_p] = functools.partial(_derivative_jvp, gradient_p, _dense_gradient)
ad.primitive_transposes[tangent_p] = _tangent_transpose
ad.primitive_transposes[gradient_p] = _gradient_transpose
for _primitive in (statistics_p, tangent_p, gradient_p):
    batching.fancy_primitive_batchers[_primitive] = functools.partial(_batch, _primitive)

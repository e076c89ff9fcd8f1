"""The statistics of rows of logits, their tangent, and its transpose.

All three take `(logits, labels, class_weights, ...)`. `tangent` and `gradient` go on with the rows'
maxima, then with the operands that they are linear in. With `options.vocab_axes`, labels and
weights span the whole vocabulary, and the results are those of this device's share of it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxlp._dense import cross_entropy as dense
from jaxlp._dense.cross_entropy import Classes, RowOptions, Statistics, Sums
from jaxlp._primitives import backends
from jaxlp._primitives.operation import Batch, Operation, is_zero, zero_like
from jaxlp._primitives.signature import Result, Shard, Signature, token_names
from jaxlp._types import MeshAxes
from jaxlp._vocabulary import Share

STATISTICS_DTYPES = (*4 * [np.float32], np.int32)


def row_statistics(
    logits: Array, labels: Array, class_weights: Array, options: RowOptions, find_argmax: bool
) -> Statistics:
    return as_statistics(
        statistics(logits, labels, class_weights, options=options, find_argmax=find_argmax)
    )


def as_statistics(results: Sequence[Array]) -> Statistics:
    return Statistics(results[0], Sums(*results[1:4]), results[4])


def share_of(width: Any, options: RowOptions) -> Share:
    """`width` is the number of columns that this device holds."""
    everything = width * jax.lax.axis_size(options.vocab_axes) if options.vocab_axes else width
    return Share(options.vocab_axes, width, options.num_classes or everything)


def split_further(options: RowOptions, axes: MeshAxes, width: Any) -> RowOptions:
    """The options for each part, when `width` columns are split over `axes`."""
    if not axes:
        return options
    total = share_of(width, options).total
    return dataclasses.replace(options, num_classes=total, vocab_axes=options.vocab_axes + axes)


def localize(
    width: Any, labels: Array, class_weights: Array, options: RowOptions
) -> tuple[Classes, RowOptions]:
    """The same problem in terms of this device's columns alone."""
    classes = share_of(width, options).classes(labels, class_weights)
    if options.vocab_axes:
        options = dataclasses.replace(options, num_classes=None, vocab_axes=())
    return classes, options


def attributes(options: RowOptions) -> dict[str, Any]:
    return {
        "num_classes": np.int64(options.num_classes or 0),
        "scale": np.float32(options.scale),
        "softcap": np.float32(options.softcap or 0),
        "smoothing": options.smoothing,
    }


# Each kernel, or what stands in for it, on one device's columns.


def _reduce(kernel: str, dtypes: Sequence[Any], *operands: Array, **attributes: Any) -> list[Array]:
    results = [(operands[0].shape[:-1], dtype) for dtype in dtypes]
    scratch = (backends.cpu.row_scratch_bytes // 4,), np.float32
    return backends.call(kernel, operands, results, [scratch], **attributes)


def local_statistics(
    shard: Shard, logits: Array, classes: Classes, options: RowOptions, find_argmax: bool
) -> Statistics:
    if not shard.kernels:
        return dense.row_statistics(logits, classes, options)
    flags = {"find_argmax": find_argmax, **attributes(options)}
    return as_statistics(
        _reduce("cross_entropy_statistics", STATISTICS_DTYPES, logits, *classes, **flags)
    )


def local_tangent(
    shard: Shard,
    logits: Array,
    classes: Classes,
    options: RowOptions,
    row_max: Array,
    d_logits: Array,
) -> list[Array]:
    if not shard.kernels:
        sums = functools.partial(dense.row_sums, classes=classes, row_max=row_max, options=options)
        return list(jax.jvp(sums, (logits,), (d_logits,))[1])
    operands = logits, *classes, row_max, d_logits
    return _reduce("cross_entropy_tangent", 3 * [np.float32], *operands, **attributes(options))


def local_gradient(
    shard: Shard,
    logits: Array,
    classes: Classes,
    options: RowOptions,
    row_max: Array,
    *cotangents: Array,
    dtype: Any = None,
) -> list[Array]:
    dtype = dtype or logits.dtype
    if not shard.kernels:
        _, pull = jax.vjp(lambda x: dense.row_sums(x, classes, row_max, options), logits)
        return [pull(Sums(*cotangents))[0].astype(dtype)]
    operands = logits, *classes, row_max, *cotangents
    return backends.call(
        "cross_entropy_gradient", operands, [(logits.shape, dtype)], **attributes(options)
    )


# The operations.


def _signature(result_dtypes: Sequence[Any] | None, *types: ShapedArray, **_: Any) -> Signature:
    """With `result_dtypes`, each result has a value a row. Without, one is like the logits."""
    logits, _labels, class_weights, *others = types
    tokens = token_names(logits.ndim - 1)
    full = (*tokens, "classes")
    operands = [
        full,
        tokens,
        (*tokens[: class_weights.ndim - 1], None),
        *(full[: x.ndim] for x in others),
    ]
    if result_dtypes is None:
        return Signature(operands, [Result(logits.shape, logits.dtype, full)])
    return Signature(
        operands, [Result(logits.shape[:-1], dtype, tokens) for dtype in result_dtypes]
    )


def _run_statistics(
    shard: Shard,
    logits: Array,
    labels: Array,
    class_weights: Array,
    *,
    options: RowOptions,
    find_argmax: bool,
) -> list[Array]:
    options = split_further(options, shard.axes("classes"), shard.sizes["classes"])
    share = share_of(logits.shape[-1], options)
    own = local_statistics(
        shard, logits, *localize(share.length, labels, class_weights, options), find_argmax
    )
    return jax.tree.leaves(
        share.merge(share.number(own), class_weights, shard.axes("classes"), options.smoothing)
    )


def _run_derivative(
    local: Callable[..., list[Array]],
    shard: Shard,
    logits: Array,
    *operands: Array,
    options: RowOptions,
) -> list[Array]:
    options = split_further(options, shard.axes("classes"), shard.sizes["classes"])
    labels, class_weights, *others = operands
    results = local(
        shard, logits, *localize(logits.shape[-1], labels, class_weights, options), *others
    )
    return results if local is local_gradient else [shard.sum(x, ["classes"]) for x in results]


_run_tangent = functools.partial(_run_derivative, local_tangent)
_run_gradient = functools.partial(_run_derivative, local_gradient)
statistics = Operation(
    "cross_entropy_statistics", functools.partial(_signature, STATISTICS_DTYPES), _run_statistics
)
tangent = Operation(
    "cross_entropy_tangent", functools.partial(_signature, 3 * [np.float32]), _run_tangent
)
gradient = Operation("cross_entropy_gradient", functools.partial(_signature, None), _run_gradient)


@statistics.def_jvp
def _statistics_jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, options: RowOptions, find_argmax: bool
) -> Any:
    results = statistics(*primals, options=options, find_argmax=find_argmax)
    row_max, *_, argmax = results
    sums = tangent(*primals, row_max, ad.instantiate_zeros(tangents[0]), options=options)
    return results, [zero_like(row_max), *sums, zero_like(argmax)]


def _derivative_jvp(
    operation: Operation,
    run: Callable[..., list[Array]],
    primals: Sequence[Array],
    tangents: Sequence[Any],
    *,
    options: RowOptions,
) -> Any:
    logits, *constants = primals[:4]
    linear, d_linear = primals[4:], [ad.instantiate_zeros(t) for t in tangents[4:]]
    results = operation(*primals, options=options)
    if is_zero(tangents[0]):
        return results, operation(logits, *constants, *d_linear, options=options)
    # The second derivative in the logits has no kernel. Its two terms largely cancel, so both go to
    # XLA, which adds them before it rounds.
    plain = Shard(None, None, True, {"classes": logits.shape[-1]})
    _, d_results = jax.jvp(
        lambda x, *rest: run(plain, x, *constants, *rest, options=options),
        (logits, *linear),
        (tangents[0], *d_linear),
    )
    return results, d_results


tangent.def_jvp(functools.partial(_derivative_jvp, tangent, _run_tangent))
gradient.def_jvp(functools.partial(_derivative_jvp, gradient, _run_gradient))


def _transpose(
    other: Operation, cotangents: Sequence[Any], *operands: Any, options: RowOptions
) -> Any:
    results = other(*operands[:4], *map(ad.instantiate_zeros, cotangents), options=options)
    return dict(enumerate(results, start=4))


tangent.def_transpose(functools.partial(_transpose, gradient))
gradient.def_transpose(functools.partial(_transpose, tangent))


def _batch(operation: Operation, batch: Batch, **params: Any) -> Any:
    # The mapped axis is one more axis of rows. Class weights that all rows share stay as they are.
    shared = [2] if not batch.is_mapped(2) and batch.operands[2].ndim == 1 else []
    return operation(*batch.along(0, shared), **params), 0


for _operation in (statistics, tangent, gradient):
    _operation.def_batching(functools.partial(_batch, _operation))

"""The custom calls of a divergence, each beside its stand-in. See cc/loss/divergence_args.h."""

import numpy as np
from jax import Array

from jaxlp._core.kernel import Buffer, Kernel, call
from jaxlp._core.types import F32, Arrays, omit
from jaxlp._loss import kernels, pair_plain
from jaxlp._loss.types import OTHER, TANGENT, PairOptions

PULLS = ("pull", "other_pull")
PAIR_SUMS = ("divergence", *PULLS, "excess")
OPERANDS = (
    *("logits", "other_logits", "labels", "class_limit", "row_scale"),
    *("max", "total", "other_max", "other_total"),
)


def _call(
    target: str,
    x: Arrays,
    options: PairOptions,
    more_operands: list[str],
    results: kernels.Buffers,
    **flags: bool,
) -> Arrays:
    other_shaping = kernels.shaping_attributes(options.other_rows.shaping)
    attributes = OTHER.joined(kernels.class_attributes(options.rows), other_shaping)
    attributes["skip_label"] = np.int64(options.rows.skip_label)
    attributes["beta"] = np.float32(options.beta)
    operands = kernels.operands_of(x, [*OPERANDS, *more_operands])
    found = call(target, operands, results | kernels.row_scratch(), attributes | flags)
    return omit(found, ["scratch"])


def _sum_buffers(x: Arrays) -> kernels.Buffers:
    return dict.fromkeys(PAIR_SUMS, Buffer(x["max"].shape, F32))


def _sums(x: Arrays, options: PairOptions) -> Arrays:
    return _call(sums.target, x, options, [], _sum_buffers(x))


def _tangent(x: Arrays, options: PairOptions) -> Array:
    operands = [*PULLS, "d_logits", "d_other_logits"]
    found = _call(tangent.target, x, options, operands, {"slope": Buffer(x["max"].shape, F32)})
    return found["slope"]


def _gradient(x: Arrays, options: PairOptions, of: str, dtype: np.dtype) -> Array:
    results: kernels.Buffers = {"gradient": Buffer(x[of].shape, dtype)}
    found = _call(gradient.target, x, options, [*PULLS, "slope"], results, of_other=of != "logits")
    return found["gradient"]


WITH_GRADIENT = "jaxlp_divergence_with_gradient"


def with_gradient(x: Arrays, options: PairOptions, of: str, dtype: np.dtype) -> Arrays:
    """It has no stand-in, since it is `sums` and then `gradient`."""
    results = _sum_buffers(x) | {TANGENT.prefix + of: Buffer(x[of].shape, dtype)}
    return _call(WITH_GRADIENT, x, options, ["slope"], results, of_other=of != "logits")


sums = Kernel("jaxlp_divergence", _sums, pair_plain.sums)
tangent = Kernel("jaxlp_divergence_tangent", _tangent, pair_plain.tangent)
gradient = Kernel("jaxlp_divergence_gradient", _gradient, pair_plain.gradient)

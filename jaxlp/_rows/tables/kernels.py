"""The custom calls on a group's gradient. cc/ffi/decode_updates.h is the other side."""

import math

import jax
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import ceil_div
from jaxlp._core.operation.kernel import Buffer, Kernel, call
from jaxlp._core.records import names_of
from jaxlp._core.types import F32, INT32
from jaxlp._rows.sums import kernels
from jaxlp._rows.tables import plain
from jaxlp._rows.tables.group import STRIPE_BITS
from jaxlp._rows.tables.operands import Gradient, Update
from jaxlp._rows.tables.optimizers import Moment, Trained

_BAGS_PER_PAGE = 256  # As in `GradientPages`.


def _step_rows(x: Update) -> Trained:
    operands = {
        "tables": x.old.tables,
        "first_moments": x.old.first_moments,
        "second_moments": x.old.second_moments,
        "factors": x.factors,
        "seeds": x.seeds,
        "first_row": x.gradient.first_row,
        **_operands(x.gradient),
    }
    new = jax.tree.map(lambda old, name: Buffer(old.shape, old.dtype, name), x.old, names_of(x.old))
    attributes = {
        "first_moments": np.array(x.rule.first or Moment(0, 0), F32),
        "second_moments": np.array(x.rule.second or Moment(0, 0), F32),
        "eps": np.float32(x.rule.eps),
        "stripe_bits": np.int64(STRIPE_BITS),
        **_attributes(x.gradient),
    }
    return call(step_rows.target, operands, (new, *_scratch(x.gradient)), attributes)[0]


def _row_squares(x: Gradient) -> Array:
    squares = Buffer((sum(map(kernels.count_entries, x.features)),), F32)
    attributes = {"width": np.int64(x.width), **_attributes(x)}
    return call(row_squares.target, _operands(x), (squares, *_scratch(x)), attributes)[0]


def _operands(x: Gradient) -> dict[str, Array | None]:
    gradients = {f"gradient{i}": gradient for i, gradient in enumerate(x.of_bags)}
    return kernels.feature_operands(x.features) | gradients


def _attributes(x: Gradient) -> dict[str, object]:
    return {"all_rows": np.int64(x.row_count), **kernels.feature_attributes(x.features)}


def _scratch(x: Gradient) -> tuple[object, ...]:
    entry_count = sum(map(kernels.count_entries, x.features))
    page_count = sum(ceil_div(math.prod(f.bags_shape), _BAGS_PER_PAGE) for f in x.features)
    # On a CPU, each table's entries begin a new slice.
    slice_count = kernels.slice_count(entry_count, x.width) + len(x.features)
    starts = Buffer((page_count * _BAGS_PER_PAGE,), INT32)
    scales = Buffer((page_count * _BAGS_PER_PAGE, 2), F32)
    partials = Buffer((2 * slice_count, x.width), F32)
    pages = Buffer((page_count, 2), INT32)
    return kernels.sort_scratch(entry_count), starts, scales, partials, pages


step_rows = Kernel("jaxlp_step_rows", _step_rows, plain.step_rows)
row_squares = Kernel("jaxlp_row_squares", _row_squares, plain.row_squares)

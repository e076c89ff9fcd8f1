"""Checks of the first release's custom calls for the loss, which only stored exports make.

With `e = exp(logits - max)`, their sums for each row are::

    rest = sum(e) - e[label]
    label_logit = logits[label]
    gap = sum(max - logits)
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxlp._check import oracle
from jaxlp._check.check import Check, Draw, Trial
from jaxlp._check.loss import MANY_ROWS, labelled_logits
from jaxlp._check.oracle import f64

_STATISTICS = "jaxlp_cross_entropy_statistics"
_TANGENT = "jaxlp_cross_entropy_tangent"
_GRADIENT = "jaxlp_cross_entropy_gradient"
_OPTIONS = {
    "num_classes": np.int64(0),
    "scale": np.float32(1),
    "softcap": np.float32(0),
    "smoothing": True,
}
_PER_ROW = jax.ShapeDtypeStruct(MANY_ROWS[:1], np.float32)
_SCRATCH = jax.ShapeDtypeStruct((10240,), np.float32)


def _call(target: str, results: Any, **options: Any) -> Callable[..., Any]:
    return functools.partial(jax.ffi.ffi_call(target, results), **_OPTIONS, **options)


def _call_with_scratch(target: str, results: Sequence[Any], **options: Any) -> Callable[..., Any]:
    return lambda *operands: _call(target, [*results, _SCRATCH], **options)(*operands)[:-1]


class _Rows:
    def __init__(self, draw: Draw) -> None:
        self.logits, self.labels = labelled_logits(draw, MANY_ROWS)
        absent = np.zeros(0, np.float32)  # The class weights and the limit on the classes.
        self.operands = self.logits, self.labels, absent, absent
        self.max = self.logits.max(-1).astype(np.float32)
        self.below_max = self.max[:, None] - f64(self.logits)
        self.is_label = oracle.one_hot(self.labels, self.logits.shape[-1])
        self.terms_of_rest = np.exp(-self.below_max) * (1 - self.is_label)


def _stored_statistics(draw: Draw) -> Trial:
    rows = _Rows(draw)
    argmax = jax.ShapeDtypeStruct(_PER_ROW.shape, np.int32)
    program = _call_with_scratch(_STATISTICS, [*4 * [_PER_ROW], argmax], find_argmax=True)
    label_logit = oracle.at_labels(f64(rows.logits), rows.labels)
    sums = rows.terms_of_rest.sum(-1), label_logit, rows.below_max.sum(-1)
    return Trial(program, rows.operands, (f64(rows.max), *sums, rows.logits.argmax(-1)))


def _stored_tangent(draw: Draw) -> Trial:
    rows = _Rows(draw)
    tangent = draw.factors(*MANY_ROWS).astype(rows.logits.dtype)
    exact = [(f64(tangent) * slope).sum(-1) for slope in (rows.terms_of_rest, rows.is_label, -1)]
    program = _call_with_scratch(_TANGENT, 3 * [_PER_ROW])
    return Trial(program, (*rows.operands, rows.max, tangent), exact)


def _stored_gradient(draw: Draw) -> Trial:
    rows = _Rows(draw)
    d_rest, d_label, d_gap = draw.factors(3, len(rows.logits))
    d_gap *= -1e-3  # So that it neither hides the other terms nor cancels them.
    exact = d_rest[:, None] * rows.terms_of_rest + d_label[:, None] * rows.is_label - d_gap[:, None]
    program = _call(_GRADIENT, jax.ShapeDtypeStruct(MANY_ROWS, rows.logits.dtype))
    return Trial(program, (*rows.operands, rows.max, d_rest, d_label, d_gap), exact)


CHECKS = (
    Check(_STATISTICS, _stored_statistics),
    Check(_TANGENT, _stored_tangent),
    Check(_GRADIENT, _stored_gradient),
)

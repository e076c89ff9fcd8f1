"""Checks of the arguments that `cross_entropy` and `linear_cross_entropy` share."""

from typing import Any

import jax
from jax import Array

from jaxlp import _arguments, _types
from jaxlp._dense.cross_entropy import RowOptions
from jaxlp._loss import LossOptions


def check(
    inputs: Array,
    width: Any,
    labels: Any,
    *,
    reduction: Any,
    ignore_index: Any,
    weights: Any,
    class_weights: Any,
    label_smoothing: Any,
    z_loss: Any,
    softcap: Any,
    logit_scale: Any,
    num_classes: Any,
    return_aux: Any,
    vocab_axis_name: Any,
) -> tuple[Array, Array | None, Array | None, LossOptions]:
    """Returns labels, weights, class weights and options. `inputs` has a row for each token."""
    tokens = inputs.shape[:-1]
    labels, ignore_index = _arguments.indices(
        "labels", labels, _arguments.integer("ignore_index", ignore_index)
    )
    if labels.shape != tokens:
        raise ValueError(f"labels must have shape {tokens}, one for each token; got {labels.shape}")
    if any(spec := _types.spec_of(inputs)):
        labels = _types.resharded(labels, spec[:-1])
    vocab_axes, width = _arguments.vocabulary(vocab_axis_name, width)
    _arguments.check_count("the vocabulary", width, "classes")

    num_classes = _arguments.integer("num_classes", num_classes)
    limit = _arguments.MAX_COUNT if jax.export.is_symbolic_dim(width) else width
    if num_classes is not None and not 0 <= num_classes <= limit:
        raise ValueError(f"num_classes must be in [1, {width}], the vocabulary; got {num_classes}")
    smoothing = _arguments.number("label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1]; got {label_smoothing}")
    scale, softcap = (
        _arguments.number("logit_scale", logit_scale),
        _arguments.positive("softcap", softcap),
    )
    options = LossOptions(
        RowOptions(num_classes or None, scale, softcap, smoothing > 0, vocab_axes),
        _arguments.choice("reduction", reduction, "none", "sum", "mean"),
        ignore_index,
        smoothing,
        _arguments.number("z_loss", z_loss),
        _arguments.flag("return_aux", return_aux),
    )
    if weights is not None:
        weights = _token_weights(weights, labels.shape)
        if any(_types.spec_of(weights)):
            weights = _types.resharded(
                jax.numpy.broadcast_to(weights, tokens), _types.spec_of(labels)
            )
    if class_weights is not None:
        class_weights = _class_weights(class_weights, num_classes or width)
    return labels, weights, class_weights, options


def _token_weights(value: Any, shape: tuple[Any, ...]) -> Array:
    weights = _arguments.real_array("weights", value)
    pairs = zip(reversed(weights.shape), reversed(shape), strict=False)
    if weights.ndim > len(shape) or any(size not in (1, needed) for size, needed in pairs):
        raise ValueError(
            f"weights must broadcast to the labels' shape {shape}; got {weights.shape}"
        )
    return weights


def _class_weights(value: Any, classes: Any) -> Array:
    weights = _arguments.real_array("class_weights", value)
    if weights.shape != (classes,):
        raise ValueError(f"class_weights must have shape ({classes},); got {weights.shape}")
    return weights

"""Checks the arguments of the losses, for the kernels and the reference alike."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core import arguments
from jaxlp._core.arguments import Data
from jaxlp._core.types import F64, Shape, Size, is_symbolic, resharded, spec_of
from jaxlp._loss.types import Projection, RowOptions


class Keywords(TypedDict, total=False):
    """Those that both losses take, apart from `return_aux`."""

    reduction: str
    ignore_index: int | None
    weights: Data | None
    class_weights: Data | None
    label_smoothing: float
    z_loss: float
    softcap: float | None
    logit_scale: float
    num_classes: int | None
    vocab_axis_name: Hashable | None


class LinearKeywords(Keywords, total=False):
    bias: Data | None
    layout: str
    chunk_size: int | None


@dataclasses.dataclass(frozen=True)
class Options:
    rows: RowOptions
    reduction: str
    ignore_index: int | None
    label_smoothing: float
    z_loss: float
    return_aux: bool


class Targets(NamedTuple):
    labels: Array
    weights: Array | None
    class_weights: Array | None


class Head(NamedTuple):
    hidden: Array
    head: Array
    bias: Array | None


def check_logits(value: Data) -> Array:
    logits = arguments.float_array("logits", value)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits must have shape [..., V] with V > 0; got {logits.shape}")
    return logits


def check_head(hidden: Data, head: Data, bias: Data | None, layout: str) -> tuple[Head, Projection]:
    hidden = arguments.float_array("hidden", hidden)
    head = arguments.matrix("head", head)
    layout = arguments.choice("layout", layout, "vd", "dv")
    classes, depth = head.shape if layout == "vd" else head.shape[::-1]
    if classes == 0:
        raise ValueError(f"head must have at least one class; got shape {head.shape}")
    if hidden.shape[-1:] != (depth,):
        raise ValueError(
            f"hidden must have shape [..., {depth}] for a head of shape {head.shape} and "
            f"layout {layout!r}; got {hidden.shape}"
        )
    checked = Head(hidden, head, None if bias is None else arguments.float_array("bias", bias))
    if checked.bias is not None and checked.bias.shape != (classes,):
        raise ValueError(f"bias must have shape ({classes},); got {checked.bias.shape}")

    any_f64 = any(x is not None and x.dtype == F64 for x in checked)
    # The products are traced later, when this setting may have ended.
    precision = jax.config.values["jax_default_matmul_precision"] or "default"
    return checked, Projection(layout, F64 if any_f64 else hidden.dtype, head.dtype, precision)


def check_chunk_size(value: int | None) -> int | None:
    chunk_size = arguments.optional_integer("chunk_size", value)
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be positive or None; got {chunk_size}")
    return chunk_size


def check_loss(
    rows: Array,
    columns: Size,
    labels: Data,
    *,
    reduction: str,
    ignore_index: int | None,
    weights: Data | None,
    class_weights: Data | None,
    label_smoothing: float,
    z_loss: float,
    softcap: float | None,
    logit_scale: float,
    num_classes: int | None,
    return_aux: bool,
    vocab_axis_name: Hashable | None,
) -> tuple[Targets, Options]:
    """`rows` has a row for each token, and this device has `columns` of each token's logits."""
    tokens = rows.shape[:-1]
    ignore_index = arguments.optional_integer("ignore_index", ignore_index)
    labels, ignore_index = arguments.indices("labels", labels, ignore_index)
    if labels.shape != tokens:
        raise ValueError(f"labels must have shape {tokens}, one for each token; got {labels.shape}")
    if any(spec_of(rows)):
        labels = resharded(labels, spec_of(rows)[:-1])

    classes = arguments.vocabulary(vocab_axis_name, columns)
    num_classes = arguments.optional_integer("num_classes", num_classes)
    if num_classes:
        most = arguments.MAX_COUNT if is_symbolic(classes.total) else classes.total
        if not 0 < num_classes <= most:
            raise ValueError(
                f"num_classes must be in [1, {classes.total}], the vocabulary; got {num_classes}"
            )
        classes = dataclasses.replace(classes, total=num_classes)

    smoothing = arguments.number("label_smoothing", label_smoothing)
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be in [0, 1]; got {label_smoothing}")
    scale = arguments.number("logit_scale", logit_scale)
    softcap = arguments.optional_positive("softcap", softcap)
    if softcap is not None and abs(scale) / softcap > 1e38:
        raise ValueError(f"softcap must be at least logit_scale / 1e38; got {softcap} and {scale}")

    options = Options(
        rows=RowOptions(classes, scale, softcap, smoothing=smoothing > 0),
        reduction=arguments.choice("reduction", reduction, "none", "sum", "mean"),
        ignore_index=ignore_index,
        label_smoothing=smoothing,
        z_loss=arguments.number("z_loss", z_loss),
        return_aux=arguments.flag("return_aux", return_aux),
    )
    targets = Targets(
        labels,
        None if weights is None else _token_weights(weights, labels),
        None if class_weights is None else _class_weights(class_weights, (classes.total,)),
    )
    return targets, options


def _token_weights(value: Data, labels: Array) -> Array:
    weights = arguments.real_array("weights", value)
    pairs = zip(reversed(weights.shape), reversed(labels.shape), strict=False)
    if weights.ndim > labels.ndim or any(size not in (1, needed) for size, needed in pairs):
        raise ValueError(
            f"weights must broadcast to the labels' shape {labels.shape}; got {weights.shape}"
        )
    if any(spec_of(weights)):
        return resharded(jnp.broadcast_to(weights, labels.shape), spec_of(labels))
    return weights


def _class_weights(value: Data, shape: Shape) -> Array:
    weights = arguments.real_array("class_weights", value)
    if weights.shape != shape:
        raise ValueError(f"class_weights must have shape {shape}; got {weights.shape}")
    return weights

"""Checks the arguments beside the logits, for the kernels and the reference alike."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple, TypedDict

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core import arguments
from jaxlp._core.arguments import Data
from jaxlp._core.specs import out_sharding, resharded, spec_of
from jaxlp._core.types import Arrays, Size, is_float, is_symbolic, pick
from jaxlp._loss.logits import Logits, Source
from jaxlp._loss.tokens import Tokens


class Keywords(TypedDict, total=False):
    """Those that both losses take, apart from `return_aux`."""

    reduction: str
    ignore_index: int | None
    weights: Data | None
    class_weights: Data | None
    label_smoothing: Data
    z_loss: Data
    softcap: float | None
    logit_scale: float
    num_classes: int | None
    vocab_axis_name: Hashable | None
    temperature: Data
    mask: Data | None


class LinearKeywords(Keywords, total=False):
    bias: Data | None
    layout: str
    chunk_size: int | None


class Options(NamedTuple):
    reduction: str
    return_aux: bool


def check_loss(
    logits: Logits | Data,
    labels: Data,
    *,
    reduction: str,
    ignore_index: int | None,
    weights: Data | None,
    class_weights: Data | None,
    label_smoothing: Data,
    z_loss: Data,
    softcap: float | None,
    logit_scale: float,
    num_classes: int | None,
    return_aux: bool,
    vocab_axis_name: Hashable | None,
    temperature: Data,
    mask: Data | None,
) -> tuple[Tokens, Options]:
    beside = Logits(0, softcap=softcap, logit_scale=logit_scale, num_classes=num_classes)
    if not isinstance(logits, Logits):
        logits = dataclasses.replace(beside, x=logits)
    elif (beside.softcap, beside.logit_scale, beside.num_classes) != (None, 1, None):
        raise ValueError(
            "softcap, logit_scale and num_classes must be given to the Logits, not beside it; "
            f"got {softcap}, {logit_scale} and {num_classes}"
        )
    source = Source.of(logits, vocab_axis_name)

    given = _per_token(source, temperature, mask, weights)
    ignore_index = arguments.optional_integer("ignore_index", ignore_index)
    if _are_soft(labels, source):
        given["targets"] = _targets(labels, source)
        ignore_index = None
    else:
        labels, ignore_index = arguments.indices("labels", labels, ignore_index)
        if labels.shape != source.tokens:
            raise ValueError(
                f"labels must have shape {source.tokens}, one for each token; got {labels.shape}"
            )
        given["labels"] = labels
    if class_weights is not None:
        given["class_weights"] = _class_weights(class_weights, source)
    if not arguments.is_literally(z_loss, 0):
        given["z_loss"], _ = _scalar("z_loss", z_loss)
    if not arguments.is_literally(label_smoothing, 0):
        given["label_smoothing"], known = _scalar("label_smoothing", label_smoothing)
        if known is not None and not 0 <= known <= 1:
            raise ValueError(f"label_smoothing must be in [0, 1]; got {label_smoothing}")

    options = Options(check_reduction(reduction), arguments.flag("return_aux", return_aux))
    return _tokens(source, given, ignore_index), options


def check_head(
    hidden: Data, head: Data, bias: Data | None, layout: str, chunk_size: int | None
) -> Logits:
    head = arguments.matrix("head", head)
    return Logits(hidden, head, bias=bias, layout=layout, chunk_size=chunk_size)


def check_log_probs(
    logits: Logits | Data,
    ids: Data | None,
    temperature: Data,
    mask: Data | None,
    ignore_index: int | None,
    vocab_axis_name: Hashable | None,
) -> Tokens:
    source = Source.of(logits, vocab_axis_name)
    given = _per_token(source, temperature, mask)
    ignore_index = arguments.optional_integer("ignore_index", ignore_index)
    if ids is not None:
        ids, ignore_index = arguments.indices("ids", ids, ignore_index)
        if source.tokens not in (ids.shape, ids.shape[:-1]):
            raise ValueError(
                f"ids must have the tokens' shape {source.tokens}, or one more axis; "
                f"got {ids.shape}"
            )
        return _tokens(source, given | {"ids": ids}, ignore_index)
    return _tokens(source, given)


def check_divergence(
    student: Logits | Data,
    teacher: Logits | Data,
    beta: float,
    temperature: Data,
    weights: Data | None,
    mask: Data | None,
    vocab_axis_name: Hashable | None,
) -> tuple[Tokens, Source, float]:
    """The student's tokens, the teacher and `beta`."""
    source = Source.of(student, vocab_axis_name, "student")
    other = Source.of(teacher, vocab_axis_name, "teacher")
    if other.tokens != source.tokens:
        raise ValueError(
            f"teacher must have the student's tokens, {source.tokens}; got {other.tokens}"
        )
    if other.classes.total != source.classes.total:
        raise ValueError(
            f"teacher must have the student's {source.classes.total} classes; got "
            f"{other.classes.total}. A Logits takes num_classes, if the rest is padding."
        )
    if source.classes.axes and other.classes != source.classes:
        raise ValueError(
            f"teacher must have the student's {source.classes.length} columns on each device, "
            f"so that both hold the same classes; got {other.classes.length}"
        )
    beta = arguments.number("beta", beta)
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be in [0, 1]; got {beta}")
    return _tokens(source, _per_token(source, temperature, mask, weights)), other, beta


def check_top_k(
    logits: Logits | Data, k: int, temperature: Data, vocab_axis_name: Hashable | None
) -> tuple[Tokens, Size]:
    source = Source.of(logits, vocab_axis_name)
    count = k if is_symbolic(k) else arguments.optional_integer("k", k)
    classes = source.classes.total
    if count is None or not _is_between(1, count, classes):
        raise ValueError(f"k must be in [1, {classes}], the number of classes; got {k}")
    return _tokens(source, _per_token(source, temperature)), count


def _is_between(low: int, count: Size, high: Size) -> bool:
    """As in `lax.top_k`, the constraints on a symbolic count have to show it."""
    if is_symbolic(high) and not is_symbolic(count):
        return low <= count
    try:
        return low <= count <= high
    except jax.errors.InconclusiveDimensionOperation:
        return False


def check_reduction(reduction: str) -> str:
    return arguments.choice("reduction", reduction, "none", "sum", "mean")


def _per_token(
    source: Source, temperature: Data, mask: Data | None = None, weights: Data | None = None
) -> Arrays:
    given: Arrays = {}
    if not arguments.is_literally(temperature, 1):
        array, known = arguments.traceable("temperature", temperature)
        if known is not None and known <= 0:
            raise ValueError(f"temperature must be positive; got {temperature}")
        given["temperature"] = _broadcasting("temperature", array, source)
    for name, value in (("mask", mask), ("weights", weights)):
        if value is not None:
            given[name] = _broadcasting(name, arguments.real_array(name, value), source)
    return given


def _broadcasting(name: str, array: Array, source: Source) -> Array:
    tokens = source.tokens
    pairs = zip(reversed(array.shape), reversed(tokens), strict=False)
    if array.ndim > len(tokens) or any(size not in (1, needed) for size, needed in pairs):
        raise ValueError(f"{name} must broadcast to the tokens' shape {tokens}; got {array.shape}")
    return jnp.broadcast_to(array, tokens) if any(spec_of(array)) else array


def _tokens(source: Source, given: Arrays, ignore_index: int | None = None) -> Tokens:
    """On Explicit mesh axes, all take the tokens' sharding from the first array that has any."""
    arrays = pick(given, ["labels", "ids", "weights", "mask", "temperature"])
    sharded = [x for x in (source.rows, *arrays.values()) if any(spec_of(x))]
    if not sharded:
        return Tokens(source, given, ignore_index)
    rank = len(source.tokens)
    spec = spec_of(sharded[0])[:rank]
    for name, array in arrays.items():
        if array.shape[:rank] == source.tokens:
            given = given | {name: resharded(array, (*spec, *[None] * (array.ndim - rank)))}
    return Tokens(source, given, ignore_index, out_sharding(spec, sharded[0]))


def _scalar(name: str, value: Data) -> tuple[Array, float | None]:
    array, known = arguments.traceable(name, value)
    if array.ndim:
        raise TypeError(f"{name} must be a scalar; got shape {array.shape}")
    return array, known


def _are_soft(labels: Data, source: Source) -> bool:
    """Floats of any other rank are a mistake in the dtype of integer labels."""
    leaves = jax.tree.leaves(labels)
    floats = any(isinstance(x, float) or is_float(getattr(x, "dtype", int)) for x in leaves)
    return floats and arguments.real_array("labels", labels).ndim > len(source.tokens)


def _targets(value: Data, source: Source) -> Array:
    targets = arguments.float_array("labels", value)
    shape = (*source.tokens, source.classes.length)
    if targets.shape != shape:
        raise ValueError(
            f"labels must have the logits' shape {shape}, as soft targets; got {targets.shape}"
        )
    if source.projection is None and any(spec_of(source.rows)):
        return resharded(targets, spec_of(source.rows))
    return targets


def _class_weights(value: Data, source: Source) -> Array:
    weights = arguments.real_array("class_weights", value)
    shape = (source.classes.total,)
    if weights.shape != shape:
        raise ValueError(f"class_weights must have shape {shape}; got {weights.shape}")
    return weights

"""Checks the arguments beside the logits, for the kernels and the reference alike."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core import arguments
from jaxlp._core.arguments import Data
from jaxlp._core.jax_internals.tracing import is_in_a_loop, may_get_a_known_cotangent
from jaxlp._core.records import floats_of, overlaid
from jaxlp._core.sharding.specs import out_sharding, resharded, spec_of
from jaxlp._core.types import F64, Size, is_float, is_key, is_symbolic
from jaxlp._loss.dense import Dense
from jaxlp._loss.head.head import AnyLogits, Head
from jaxlp._loss.head.sampled import is_sampled
from jaxlp._loss.head_arguments import check_head_matrix
from jaxlp._loss.logits import Logits, checked, only_floats, unsampled
from jaxlp._loss.tokens import Passed, Tokens
from jaxlp._rows.quantized import Quantized

_CONSTANTS = ("key", "allowed", "excluded")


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
    gradient_samples: int | None
    key: Array | None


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
) -> tuple[Tokens, bool]:
    """The tokens, and `return_aux`."""
    beside = Logits(0, softcap=softcap, logit_scale=logit_scale, num_classes=num_classes)
    if not isinstance(logits, Logits):
        logits = dataclasses.replace(beside, x=logits)
    elif (beside.softcap, beside.logit_scale, beside.num_classes) != (None, 1, None):
        raise ValueError(
            "softcap, logit_scale and num_classes must be given to the Logits, not beside it; "
            f"got {softcap}, {logit_scale} and {num_classes}"
        )
    side = checked(logits, vocab_axis_name)
    sides: tuple[AnyLogits, ...] = (side,)

    passed = per_token(side, temperature, mask, weights)
    ignore_index = arguments.optional_integer("ignore_index", ignore_index)
    if _are_soft(labels, side):
        sides += (_targets(labels, side),)
        ignore_index = None
    else:
        labels, ignore_index = arguments.indices("labels", labels, ignore_index)
        if labels.shape != side.tokens:
            raise ValueError(
                f"labels must have shape {side.tokens}, one for each token; got {labels.shape}"
            )
        passed = dataclasses.replace(passed, labels=labels)
    if class_weights is not None:
        passed = dataclasses.replace(passed, class_weights=_class_weights(class_weights, side))
    if not arguments.is_literally(z_loss, 0):
        passed = dataclasses.replace(passed, z_loss=_scalar("z_loss", z_loss)[0])
    if not arguments.is_literally(label_smoothing, 0):
        smoothing, known = _scalar("label_smoothing", label_smoothing)
        if known is not None and not 0 <= known <= 1:
            raise ValueError(f"label_smoothing must be in [0, 1]; got {label_smoothing}")
        passed = dataclasses.replace(passed, label_smoothing=smoothing)
    return tokens_of(sides, passed, ignore_index, reduction), arguments.flag(
        "return_aux", return_aux
    )


def check_head(hidden: Data, head: Data | Quantized, **options: Any) -> Logits:
    """A `Logits` by itself would take a head of None to mean that `hidden` holds the logits."""
    return Logits(hidden, check_head_matrix(head), **options)


def check_log_probs(
    logits: Logits | Data,
    ids: Data | None,
    temperature: Data,
    mask: Data | None,
    ignore_index: int | None,
    vocab_axis_name: Hashable | None,
) -> Tokens:
    side = checked(logits, vocab_axis_name)
    passed = per_token(side, temperature, mask)
    ignore_index = arguments.optional_integer("ignore_index", ignore_index)
    if ids is None:
        return tokens_of((side,), passed)
    ids, ignore_index = arguments.indices("ids", ids, ignore_index)
    if side.tokens not in (ids.shape, ids.shape[:-1]):
        raise ValueError(
            f"ids must have the tokens' shape {side.tokens}, or one more axis; got {ids.shape}"
        )
    return tokens_of((side,), dataclasses.replace(passed, ids=ids), ignore_index)


def check_divergence(
    student: Logits | Data,
    teacher: Logits | Data,
    beta: float,
    temperature: Data,
    reduction: str,
    weights: Data | None,
    mask: Data | None,
    vocab_axis_name: Hashable | None,
) -> tuple[Tokens, float]:
    """The tokens of the student and the teacher, and `beta`."""
    side = checked(student, vocab_axis_name, "student")
    other = checked(teacher, vocab_axis_name, "teacher")
    if other.tokens != side.tokens:
        raise ValueError(
            f"teacher must have the student's tokens, {side.tokens}; got {other.tokens}"
        )
    if other.classes.total != side.classes.total:
        raise ValueError(
            f"teacher must have the student's {side.classes.total} classes; got "
            f"{other.classes.total}. A Logits takes num_classes, if the rest is padding."
        )
    if side.classes.axes and other.classes != side.classes:
        raise ValueError(
            f"teacher must have the student's {side.classes.length} columns on each device, "
            f"so that both hold the same classes; got {other.classes.length}"
        )
    beta = arguments.number("beta", beta)
    if not 0 <= beta <= 1:
        raise ValueError(f"beta must be in [0, 1]; got {beta}")
    passed = per_token(side, temperature, mask, weights)
    return tokens_of((side, other), passed, reduction=reduction), beta


def check_top_k(
    logits: Logits | Data,
    k: int,
    temperature: Data,
    mask: Data | None,
    vocab_axis_name: Hashable | None,
) -> tuple[Tokens, Size]:
    side = checked(logits, vocab_axis_name)
    count = k if is_symbolic(k) else arguments.optional_integer("k", k)
    classes = side.classes.total
    if count is None or not _is_between(1, count, classes):
        raise ValueError(f"k must be in [1, {classes}], the number of classes; got {k}")
    return tokens_of((side,), per_token(side, temperature, mask)), count


def check_fisher_product(
    logits: Logits | Data,
    tangent: Logits | Data,
    temperature: Data,
    reduction: str,
    weights: Data | None,
    mask: Data | None,
    vocab_axis_name: Hashable | None,
) -> Tokens:
    head = getattr(logits, "head", None)
    if isinstance(head, Quantized) and isinstance(tangent, Logits):
        tangent = dataclasses.replace(tangent, head=head)  # It is a constant, and has no tangent.
    sides = (
        checked(unsampled(logits), vocab_axis_name),
        checked(only_floats(tangent), vocab_axis_name, "tangent"),
    )

    def described(side: AnyLogits) -> str:
        floats = jax.tree.leaves(floats_of(side))
        arrays = ", ".join(f"{array.dtype}{list(array.shape)}" for array in floats)
        return (
            f"{arrays} in layout {side.projection.layout!r}" if isinstance(side, Head) else arrays
        )

    expected, found = map(described, sides)
    if found != expected:
        raise ValueError(f"tangent must be like logits, {expected}; got {found}")
    reduction = arguments.choice("reduction", reduction, "sum", "mean")
    passed = per_token(sides[0], temperature, mask, weights)
    return tokens_of(sides, passed, reduction=reduction)


def as_gradient_of(value: Any, gradient: AnyLogits) -> Any:
    """The gradient of checked logits, in the form of `value` again."""
    if not isinstance(value, Logits):
        return gradient.rows

    def zeros(constant: Array) -> Array | np.ndarray:
        if is_float(getattr(constant, "dtype", int)):
            return jnp.zeros_like(constant)
        return np.zeros(np.shape(constant), jax.dtypes.float0)

    found = {name: jax.tree.map(zeros, getattr(value, name)) for name in _CONSTANTS}
    if isinstance(gradient, Head):
        is_frozen = isinstance(value.head, Quantized)
        found["head"] = jax.tree.map(zeros, value.head) if is_frozen else gradient.matrix
        found["bias"] = gradient.bias
        if value.low_rank is not None:
            found["low_rank"] = jax.tree.unflatten(
                jax.tree.structure(value.low_rank), jax.tree.leaves(gradient.low_rank)
            )
    return dataclasses.replace(value, x=gradient.rows, **found)


def check_map_logits(
    args: Sequence[Logits | Data],
    reduction: str,
    weights: Data | None,
    mask: Data | None,
    vocab_axis_name: Hashable | None,
) -> tuple[Tokens, tuple[Array | None, ...]]:
    """The tokens, and the arguments with None in the place of each `Logits`."""
    sides = tuple(checked(x, vocab_axis_name) for x in args if isinstance(x, Logits))
    if not sides:
        raise TypeError("at least one argument must be a Logits; for an array, pass Logits(array)")
    shape = sides[0].tokens
    arrays = tuple(None if isinstance(x, Logits) else _any_array(x) for x in args)
    leading = [side.tokens for side in sides] + [
        x.shape[: len(shape)] for x in jax.tree.leaves(arrays)
    ]
    if wrong := [found for found in leading if found != shape]:
        raise ValueError(
            f"each argument must start with the tokens' axes, {shape}; got {wrong[0]}. Let the "
            "function close over what all tokens share."
        )
    return tokens_of(sides, per_token(sides[0], 1, mask, weights), reduction=reduction), arrays


def _any_array(value: Any) -> Array:
    if isinstance(value, Array) and is_key(value.dtype):
        return value
    array = arguments.numeric_array("each argument that is not a Logits", value)
    for part in jax.tree.leaves(value):
        is_wide = isinstance(part, np.ndarray | np.generic) and part.dtype.kind in "iu"
        if is_wide and (part != part.astype(array.dtype)).any():  # JAX would wrap it silently.
            raise ValueError(f"the integers of each argument must fit {array.dtype}; got {part!r}")
    return array


def _is_between(low: int, count: Size, high: Size) -> bool:
    """As in `lax.top_k`, the constraints on a symbolic count have to show it."""
    if is_symbolic(high) and not is_symbolic(count):
        return low <= count
    try:
        return low <= count <= high
    except jax.errors.InconclusiveDimensionOperation:
        return False


def per_token(
    side: AnyLogits, temperature: Data, mask: Data | None = None, weights: Data | None = None
) -> Passed:
    def optional(name: str, value: Data | None) -> Array | None:
        return (
            None if value is None else broadcasting(name, arguments.real_array(name, value), side)
        )

    divisors = None
    if not arguments.is_literally(temperature, 1):
        array, known = arguments.traceable("temperature", temperature)
        if known is not None and known <= 0:
            raise ValueError(f"temperature must be positive; got {temperature}")
        divisors = broadcasting("temperature", array, side)
    return Passed(
        temperature=divisors, mask=optional("mask", mask), weights=optional("weights", weights)
    )


def broadcasting(name: str, array: Array, side: AnyLogits) -> Array:
    tokens = side.tokens
    if not arguments.broadcasts(array.shape, tokens):
        raise ValueError(f"{name} must broadcast to the tokens' shape {tokens}; got {array.shape}")
    return jnp.broadcast_to(array, tokens) if any(spec_of(array)) else array


def tokens_of(
    sides: tuple[AnyLogits, ...],
    passed: Passed,
    ignore_index: int | None = None,
    reduction: str = "none",
) -> Tokens:
    """On Explicit mesh axes, all take the tokens' sharding from the first array that has any."""
    reduction = arguments.choice("reduction", reduction, "none", "sum", "mean")
    early = reduction != "none" and _early_gradient_pays(sides)
    shape = sides[0].tokens
    of_tokens = dataclasses.replace(passed, class_weights=None)
    sharded = [x for x in (sides[0].rows, *jax.tree.leaves(of_tokens)) if any(spec_of(x))]
    if not sharded:
        return Tokens(sides, passed, ignore_index, None, reduction, early)
    spec = spec_of(sharded[0])[: len(shape)]

    def like_the_tokens(array: Array) -> Array:
        if array.shape[: len(shape)] != shape:
            return array
        return resharded(array, (*spec, *[None] * (array.ndim - len(shape))))

    passed = overlaid(passed, jax.tree.map(like_the_tokens, of_tokens))
    return Tokens(sides, passed, ignore_index, out_sharding(spec, sharded[0]), reduction, early)


def _early_gradient_pays(sides: tuple[AnyLogits, ...]) -> bool:
    if any(isinstance(side, Head) for side in sides):
        # A differentiated loop would keep one for each turn, and only samples are small.
        return not is_in_a_loop() or all(map(is_sampled, sides))
    if sides[0].classes.axes or any(side.masks for side in sides):
        return False
    return any(may_get_a_known_cotangent(side.rows) for side in sides)


def _scalar(name: str, value: Data) -> tuple[Array, float | None]:
    array, known = arguments.traceable(name, value)
    if array.ndim:
        raise TypeError(f"{name} must be a scalar; got shape {array.shape}")
    return array, known


def _are_soft(labels: Data, side: AnyLogits) -> bool:
    """Floats of any other rank are a mistake in the dtype of integer labels."""
    leaves = jax.tree.leaves(labels)
    floats = any(isinstance(x, float) or is_float(getattr(x, "dtype", int)) for x in leaves)
    return floats and arguments.real_array("labels", labels).ndim > len(side.tokens)


def _targets(value: Data, side: AnyLogits) -> Dense:
    targets = arguments.float_array("labels", value)
    shape = (*side.tokens, side.classes.length)
    if targets.shape != shape:
        raise ValueError(
            f"labels must have the logits' shape {shape}, as soft targets; got {targets.shape}"
        )
    if isinstance(side, Dense) and any(spec_of(side.rows)):
        targets = resharded(targets, spec_of(side.rows))
    return Dense(targets.astype(side.wide) if targets.dtype == F64 else targets, side.classes)


def _class_weights(value: Data, side: AnyLogits) -> Array:
    weights = arguments.real_array("class_weights", value)
    shape = (side.classes.total,)
    if weights.shape != shape:
        raise ValueError(f"class_weights must have shape {shape}; got {weights.shape}")
    return weights

"""A head's products by XLA."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import positions
from jaxlp._core.loop.chunks import sliced_in_a_loop
from jaxlp._core.operation.kernel import Buffer
from jaxlp._core.records import added
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import BF16, F16, F32, F64, Shape, Size, is_symbolic, sum_dtype
from jaxlp._loss.head import slabs
from jaxlp._loss.head.operands import Multiplied, Projection
from jaxlp._rows.quantized import Quantized, in_floats, repeated

# XLA writes a widened head to memory, so it gets slabs of about this many elements.
_WIDENED_ON_A_CPU = 2**21
_WIDENED_ON_A_GPU = 2**24
_FEWEST_WIDENED_CLASSES = 128


def product(
    shard: Shard, x: Multiplied, projection: Projection, classes: Split, result: Buffer
) -> Array:
    """XLA reads all of a head of floats, so its padding has to be finite."""
    left, right = x.factors.values()
    kept = x.kept[:, None]
    if x.result == "head":
        right = jnp.where(kept, right, 0)
    if isinstance(right, Quantized) and x.result == "logits":
        return _logits_of_quantized(shard, x, right, projection, result.shape)
    if isinstance(right, Quantized):
        found = _hidden_of_quantized(shard, x, right, projection, classes, result.shape)
    else:
        if x.start is not None:
            right = sliced_in_a_loop(shard, right, x.start, result.shape[-1], projection.class_axis)
        found = _einsum(x, left, right, projection)
    if x.scale is not None:
        found *= x.scale
    if x.result == "hidden":
        found = jnp.where(kept, found, 0)
    return found if x.addend is None else found + x.addend


def _einsum(x: Multiplied, left: Array, right: Array, projection: Projection) -> Array:
    wide = sum_dtype(projection.dtype)
    exact = projection.dtype == BF16 or left.dtype == right.dtype == projection.dtype
    subscripts = {"logits": "tv", "hidden": "td", "head": projection.layout}
    return jnp.einsum(
        f"{','.join(subscripts[name] for name in x.factors)}->{subscripts[x.result]}",
        *(factor.astype(projection.dtype if exact else wide) for factor in (left, right)),
        precision=projection.precision,
        preferred_element_type=wide,
    )


def _logits_of_quantized(
    shard: Shard, x: Multiplied, head: Quantized, projection: Projection, shape: Shape
) -> Array:
    """With the scale and the addend, over which each slab is written in place."""
    hidden, axis = x.factors["hidden"], projection.class_axis % 2
    scales_after = _multiplies_bare_codes(shard, head, projection)
    if projection.dtype in (BF16, F16) and hidden.dtype == projection.dtype:
        projection = dataclasses.replace(projection, precision="default")  # It is exact anyway.
    # A GPU widens bare codes inside its product, but nothing that needs arithmetic.
    is_fused = scales_after and shard.platform == "cuda" and projection.precision == "default"
    size = shape[1] if is_fused else _classes_at_once(shard, shape[1], hidden.shape[1])

    def of_classes(start: Array | None) -> Array:
        part = head if start is None else slabs.sliced(shard, head, axis, start, size)
        assert isinstance(part, Quantized)
        weights = part.values if scales_after else in_floats(part)
        found = _einsum(x, hidden, weights.astype(projection.dtype), projection)
        if scales_after:
            found *= repeated(part.scales, axis, size).reshape(1, -1).astype(F32)
        return found if x.scale is None else found * x.scale

    def add_slab(start: Array, is_new: Array, logits: Array) -> Array:
        found = of_classes(start if x.start is None else x.start + start)
        before = jax.lax.dynamic_slice_in_dim(logits, start, size, 1)
        after = jnp.where(is_new[None], before + found, before)
        return jax.lax.dynamic_update_slice_in_dim(logits, after, start, 1)

    if size == shape[1]:
        return added(of_classes(x.start), x.addend)
    zeros = jnp.zeros_like(hidden, sum_dtype(projection.dtype), shape)
    return slabs.over_slabs(shape[1], size, add_slab, zeros if x.addend is None else x.addend)


def _hidden_of_quantized(
    shard: Shard,
    x: Multiplied,
    head: Quantized,
    projection: Projection,
    classes: Split,
    shape: Shape,
) -> Array:
    logits, axis = x.factors["logits"], projection.class_axis % 2
    size = _classes_at_once(shard, head.shape[axis], shape[1])

    def of_classes(logits: Array, weights: Array, start: Array | int) -> Array:
        if classes.is_padded:
            is_real = start + positions(weights.shape, axis) < classes.real_length
            weights = jnp.where(is_real, weights, 0)
        return _einsum(x, logits, weights.astype(projection.dtype), projection)

    def add_slab(start: Array, is_new: Array, hidden: Array) -> Array:
        part = jnp.where(is_new[None], sliced_in_a_loop(shard, logits, start, size, 1), 0)
        return hidden + of_classes(
            part, in_floats(slabs.sliced(shard, head, axis, start, size)), start
        )

    if size == head.shape[axis]:
        return of_classes(logits, in_floats(head), 0)
    zeros = jnp.zeros_like(logits, sum_dtype(projection.dtype), shape)
    return slabs.over_slabs(head.shape[axis], size, add_slab, zeros)


def _multiplies_bare_codes(shard: Shard, head: Quantized, projection: Projection) -> bool:
    """Whether to apply each class's scale to its logits, and not to its weights."""
    if head.zero_points is not None or head.scales.shape[projection.layout.index("d")] != 1:
        return False
    if shard.platform == "cuda" and projection.layout == "dv" and head.values.dtype == jnp.int4:
        return False  # Before a loop, XLA would transpose all of them.
    return projection.dtype != F64  # Its digits would show that the weights are f32 values.


def _classes_at_once(shard: Shard, classes: Size, depth: Size) -> Size:
    """Without kernels XLA may be splitting the classes, and would gather them for a loop."""
    if shard.kernels is None or is_symbolic(classes, depth):
        return classes
    elements = _WIDENED_ON_A_GPU if shard.platform == "cuda" else _WIDENED_ON_A_CPU
    return min(max(elements // max(depth, 1), _FEWEST_WIDENED_CLASSES), classes)

"""The output projection and the loss as one operation."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxlp import _arguments, _cross_entropy, _loss, _loss_arguments, _route, _types
from jaxlp._dense.cross_entropy import SKIP_ROW, Statistics, Sums
from jaxlp._loss import LossOptions, Targets
from jaxlp._primitives import cross_entropy, linear, rows
from jaxlp._primitives.linear_chunk import HEAD, HIDDEN, Parts, Projection


def linear_cross_entropy(
    hidden: ArrayLike | Sequence[Any],
    head: ArrayLike | Sequence[Any],
    labels: ArrayLike | Sequence[Any],
    *,
    bias: ArrayLike | Sequence[Any] | None = None,
    layout: str = "vd",
    chunk_size: int | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    weights: ArrayLike | Sequence[Any] | None = None,
    class_weights: ArrayLike | Sequence[Any] | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    num_classes: int | None = None,
    return_aux: bool = False,
    vocab_axis_name: Hashable | None = None,
) -> Any:
    """`cross_entropy(hidden @ head.T + bias, labels)`, without the logits ever whole in memory.

    Products take `hidden`'s dtype and accumulate in f32, and the logits stay f32. A scalar loss and
    its gradients take three products, or two with a frozen head; `reduction="none"` takes one more.

    Args:
      hidden: `[..., D]` floats.
      head: `[V, D]` or `[D, V]` floats. It may be an f32 master, which then gets an f32 gradient.
      labels: `[...]` integers.
      bias: `[V]` floats.
      layout: `"vd"`, as an embedding table is, or `"dv"`, as a Flax `Dense` kernel is.
      chunk_size: how many tokens' logits to hold at once. By default they take up to 1.5 GiB on a
        GPU and 208 MiB on a CPU.

    The other arguments and the result are those of `cross_entropy`.

    Example:
      >>> hidden, head = jnp.ones((3, 2), jnp.bfloat16), jnp.zeros((4, 2))
      >>> print(f"{jaxlp.linear_cross_entropy(hidden, head, [0, 1, 3]):.4f}")
      1.3863
    """
    hidden, head = _arguments.float_array("hidden", hidden), _arguments.table(head, "head")
    layout = _arguments.choice("layout", layout, "vd", "dv")
    width, depth = head.shape if layout == "vd" else head.shape[::-1]
    if width == 0:
        raise ValueError(f"head must have at least one class; got shape {head.shape}")
    if hidden.shape[-1:] != (depth,):
        raise ValueError(
            f"hidden must have shape [..., {depth}] for a head of shape {head.shape} and "
            f"layout {layout!r}; got {hidden.shape}"
        )
    offsets = jnp.zeros(0, jnp.float32) if bias is None else _arguments.float_array("bias", bias)
    if bias is not None and offsets.shape != (width,):
        raise ValueError(f"bias must have shape ({width},); got {offsets.shape}")
    chunk_size = _arguments.integer("chunk_size", chunk_size)
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be positive or None; got {chunk_size}")
    labels, weights, class_weights, options = _loss_arguments.check(
        hidden,
        width,
        labels,
        reduction=reduction,
        ignore_index=ignore_index,
        weights=weights,
        class_weights=class_weights,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        logit_scale=logit_scale,
        num_classes=num_classes,
        return_aux=return_aux,
        vocab_axis_name=vocab_axis_name,
    )
    # The products are traced later, when this setting may have ended.
    precision = jax.config.values["jax_default_matmul_precision"]
    projection = Projection(options.rows, layout, hidden.dtype, precision, chunk_size)
    point = hidden, head, offsets
    run = _chunked if _route.use_kernels(*(x.dtype for x in point)) else _whole
    return run(projection, options, point, labels, weights, class_weights)


def _share(projection: Projection, head: Array) -> Any:
    return cross_entropy.share_of(head.shape[projection.class_axis(HEAD)], projection.rows)


def _targets(
    projection: Projection, options: LossOptions, head: Array, *arguments: Any, dtype: Any
) -> Targets:
    return Targets.of(
        *arguments,
        classes=_share(projection, head).total,
        ignore_index=options.ignore_index,
        dtype=dtype,
    )


def _used(projection: Projection, part: int, array: Array, labels: Array) -> Array:
    """Zeros in the place of ignored tokens and padding classes, which may hold anything."""
    if part == HIDDEN:
        return jnp.where((labels == SKIP_ROW)[..., None], 0, array)
    return projection.without_padding(part, array)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _whole(projection: Projection, options: LossOptions, point: Any, *arguments: Any) -> Any:
    """The reference, which holds all the logits."""
    dtype = _types.sum_dtype(*(x.dtype for x in point))
    labels = _targets(projection, options, point[HEAD], *arguments, dtype=dtype).labels
    hidden, head, bias = (
        _used(projection, part, x, labels).astype(dtype) for part, x in enumerate(point)
    )
    if dtype == jnp.float32:  # Rounds the value of the head, but not its gradient.
        head = _rounded(head, projection.dtype)
    logits = jnp.einsum(
        f"...d,{projection.layout}->...v",
        hidden,
        head,
        precision=projection.precision,
        out_sharding=_types.out_sharding(_types.spec_of(labels), labels, hidden, head),
    )
    if bias.shape != (0,):
        logits += jax.lax.broadcast_to_rank(bias, logits.ndim)
    return _cross_entropy.loss_of_logits(logits, *arguments, options, False)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _rounded(x: Array, dtype: Any) -> Array:
    # Without the barrier, XLA may drop a pair of conversions.
    return jax.lax.optimization_barrier(x.astype(dtype)).astype(x.dtype)


_rounded.defjvp(lambda dtype, primals, tangents: (_rounded(primals[0], dtype), tangents[0]))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _chunked(projection: Projection, options: LossOptions, point: Any, *arguments: Any) -> Any:
    hidden, head, bias = point
    targets, share = (
        _targets(projection, options, head, *arguments, dtype=jnp.float32),
        _share(projection, head),
    )
    if share.axes:
        hidden = hidden.astype(jnp.float32)  # Its gradient crosses devices in this dtype.
    axes = _types.varying_axes(*point, *targets, share.start)
    point = tuple(_types.varying_over(axes, x) for x in (hidden, head, bias))
    loss, aux = (_two_pass_loss if options.reduction == "none" else _scalar_loss)(
        projection, options, point, targets
    )
    return (loss, aux) if options.return_aux else loss


def _finish(own: Statistics, targets: Targets, share: Any, options: LossOptions) -> Any:
    merged = share.merge(own, targets.class_weights, share.axes, options.rows.smoothing)
    losses, aux = _loss.token_losses(merged, targets, share.total, options)
    # The one-pass rule finds `aux` together with the weights, so under `vmap` it is mapped whenever
    # they are. JAX takes it for granted that a function and its rule agree on that.
    aux = jax.tree.map(lambda x: jnp.where((targets.weights == 0) | True, x, 0), aux)
    return _loss.reduce(losses, targets, options.reduction), aux if options.return_aux else None


def _two_pass_loss(
    projection: Projection, options: LossOptions, point: Any, targets: Targets
) -> Any:
    """Its gradient makes the logits again, since only then are the tokens' cotangents known."""
    own = linear.statistics([*point, targets.labels, targets.class_weights], projection, options)
    return _finish(own, targets, _share(projection, point[HEAD]), options)


_scalar_loss = jax.custom_jvp(_two_pass_loss, nondiff_argnums=(0, 1))


@functools.partial(_scalar_loss.defjvp, symbolic_zeros=True)
def _scalar_loss_jvp(
    projection: Projection, options: LossOptions, primals: Any, tangents: Any
) -> Any:
    """A scalar's cotangent is a factor on all its gradients, so one pass can find those with it."""
    (point, targets), (d_point, d_targets) = primals, tangents
    moving: Parts = {
        part: x
        for part, x in enumerate(d_point)
        if not isinstance(x, SymbolicZero) and x.shape != (0,)
    }
    problem, share = (
        [*point, targets.labels, targets.class_weights],
        _share(projection, point[HEAD]),
    )
    if moving:
        own, gradients = linear.statistics_and_gradients(
            problem, targets.weights, projection, options, list(moving)
        )
    else:
        own, gradients = linear.statistics(problem, projection, options), {}

    def finish(sums: Sums, weights: Array) -> Any:
        return _finish(own._replace(sums=sums), targets._replace(weights=weights), share, options)

    loss, aux = finish(own.sums, targets.weights)
    terms = []
    for part, gradient in gradients.items():
        tangent = _used(projection, part, moving[part], targets.labels)
        gradient = _types.resharded(gradient, _types.spec_of(tangent))
        along = (
            rows.inner_product(gradient, tangent)
            if part == HEAD
            else (gradient * tangent.astype(jnp.float32)).sum()
        )
        terms.append(
            (jax.lax.psum(along, share.axes) if share.axes else along)
            / targets.divisor(options.reduction)
        )
    if not isinstance(d_targets.weights, SymbolicZero):
        terms.append(
            jax.jvp(lambda w: finish(own.sums, w)[0], (targets.weights,), (d_targets.weights,))[1]
        )
    d_aux = jax.tree.map(lambda x: SymbolicZero(jax.typeof(x).to_tangent_aval()), aux)
    if aux is not None and moving:  # This pass runs only if something uses the tangent of `aux`.
        d_sums = Sums(*linear.derivative([*problem, own.max], projection, [moving]))
        _, d_aux = jax.jvp(lambda sums: finish(sums, targets.weights)[1], (own.sums,), (d_sums,))
    return (loss, aux), (sum(terms[1:], terms[0]) if terms else jnp.zeros_like(loss), d_aux)

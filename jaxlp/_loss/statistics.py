"""The statistics of rows of logits, their tangent, and its transpose.

Each operation takes `logits`, with the `labels` and `class_weights` of the whole vocabulary. Where
the caller splits the classes, the results are those of this device's classes.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.batch import Batch, Mapped
from jaxlp._core.partitioning import ShardedOperation
from jaxlp._core.signature import Result, Shard, Signature, token_axes
from jaxlp._core.types import INT32, Arrays, MeshAxes, Types, omit, pick, sum_dtype
from jaxlp._loss import kernels
from jaxlp._loss.types import NO_LABEL, SKIP_ROW, Labels, RowOptions, Statistics, Sums


def row_statistics(
    logits: Array, labels: Labels, options: RowOptions, find_argmax: bool
) -> Statistics:
    """Of whole rows, also where the caller splits the classes."""
    own = RowStatistics(options, find_argmax)(**row_operands(logits, labels, options))
    return merged(Statistics.among(own), labels, options, options.classes.axes)


def row_operands(logits: Array, labels: Labels, options: RowOptions) -> Arrays:
    operands = {"logits": logits, "labels": labels.labels}
    if options.smoothing and labels.class_weights is not None:
        operands["class_weights"] = labels.class_weights
    return operands


def own_labels(labels: Labels, options: RowOptions) -> Labels:
    """In terms of this device's classes alone."""
    classes = options.classes
    if not classes.axes:
        return labels
    weights = labels.class_weights
    if weights is not None:
        padding = [(0, 0)] * (weights.ndim - 1) + [(0, classes.padded_total - classes.total)]
        weights = jnp.pad(weights, padding)
        weights = jax.lax.dynamic_slice_in_dim(weights, classes.start, classes.length, -1)
    elsewhere = jnp.where(labels.labels == SKIP_ROW, SKIP_ROW, NO_LABEL)
    return Labels(classes.local(labels.labels, elsewhere), weights)


def merged(own: Statistics, labels: Labels, options: RowOptions, over: MeshAxes) -> Statistics:
    """The statistics of the devices along `over`, from each one's own. Differentiable."""
    if not over:
        return own
    row_max = jax.lax.pmax(own.max, over)
    rise = row_max - own.max
    rest, label_logit, gap = own.sums
    if options.smoothing:
        weights = own_labels(labels, options).class_weights
        weight = options.classes.real_length if weights is None else weights.sum(-1)
        weight = jnp.expand_dims(weight.astype(gap.dtype), range(weight.ndim, gap.ndim))
        gap += weight * jnp.where(weight == 0, 0, rise)
    sums = jax.lax.psum(jnp.stack([rest * jnp.exp(-rise), label_logit, gap]), over)
    first = jax.lax.pmin(jnp.where(rise == 0, own.argmax, jnp.iinfo(INT32).max), over)
    return Statistics(row_max, Sums(*sums), first)


@dataclasses.dataclass(frozen=True)
class _OnRows(ShardedOperation):
    options: RowOptions

    def result_dtypes(self, logits: np.dtype) -> dict[str, np.dtype]:
        raise NotImplementedError

    def signature(self, x: Types) -> Signature:
        tokens = token_axes(x["labels"].ndim)
        axes = dict.fromkeys(("logits", "d_logits"), (*tokens, "classes"))
        axes |= dict.fromkeys(("labels", "max", *Sums._fields, "argmax"), tokens)
        if "class_weights" in x:  # Under `vmap` they start with some of the tokens' axes.
            axes["class_weights"] = (*tokens[: x["class_weights"].ndim - 1], "all_classes")
        dtypes = self.result_dtypes(x["logits"].dtype)
        results = {name: Result(axes[name], dtype) for name, dtype in dtypes.items()}
        return Signature(axes, results, whole=("all_classes",))

    def _on(self, shard: Shard, x: Arrays) -> tuple[Labels, RowOptions]:
        """The labels and the options for a shard's part of the classes."""
        classes = self.options.classes.further(shard.split("classes"))
        options = dataclasses.replace(self.options, classes=classes)
        return own_labels(Labels(x["labels"], x.get("class_weights")), options), options

    def batch(self, batch: Batch) -> Mapped:
        if not batch.can_copy("logits"):
            return batch.in_a_loop(self, "logits")
        # The mapped axis is one more axis of tokens.
        weights = batch.operands.get("class_weights")
        shared = ["class_weights"] if weights is not None and weights.ndim == 1 else []
        return Mapped(self(**batch.along(0, shared)))


@dataclasses.dataclass(frozen=True)
class RowStatistics(_OnRows):
    find_argmax: bool

    def result_dtypes(self, logits: np.dtype) -> dict[str, np.dtype]:
        return dict.fromkeys(("max", *Sums._fields), sum_dtype(logits)) | {"argmax": INT32}

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        labels, options = self._on(shard, x)
        own = kernels.statistics(shard, x["logits"], labels, options, self.find_argmax)
        own = own._replace(argmax=own.argmax + options.classes.start)
        all_labels = Labels(x["labels"], x.get("class_weights"))
        return merged(own, all_labels, options, shard.mesh_axes(["classes"])).named()

    def jvp(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        y = self(**x)
        if "logits" not in dx:
            return y, {}
        return y, RowTangent(self.options)(**x, max=y["max"], d_logits=dx["logits"])


class _RowDerivative(_OnRows):
    """Also takes the rows' `max`, and operands that it is linear in."""

    def jvp(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        linear = pick(x, ["d_logits", *Sums._fields])
        d_linear = {name: dx.get(name, jnp.zeros_like(array)) for name, array in linear.items()}
        if "logits" not in dx:
            return self(**x), self(**x | d_linear)
        # The second derivative in the logits has no kernel. Its two terms largely cancel, so both
        # go to XLA, which adds them before it rounds.
        plain = Shard(None, None, exported=False, sizes={"classes": x["logits"].shape[-1]})
        moving = linear | pick(x, ["logits"])
        tangents = d_linear | pick(dx, ["logits"])
        _, dy = jax.jvp(lambda moved: self.run(plain, x | moved), (moving,), (tangents,))
        return self(**x), dy


@dataclasses.dataclass(frozen=True)
class RowTangent(_RowDerivative):
    """From `d_logits` to the tangents of the sums."""

    def result_dtypes(self, logits: np.dtype) -> dict[str, np.dtype]:
        return dict.fromkeys(Sums._fields, sum_dtype(logits))

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        labels, options = self._on(shard, x)
        own = kernels.tangent(shard, x["logits"], labels, x["max"], x["d_logits"], options)
        return {name: shard.sum(array, ["classes"]) for name, array in own._asdict().items()}

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        zeros = dict.fromkeys(Sums._fields, jnp.zeros_like(known["max"]))
        return RowGradient(self.options, known["logits"].dtype)(**known, **zeros | cotangents)


@dataclasses.dataclass(frozen=True)
class RowGradient(_RowDerivative):
    """From the cotangents of the sums to `d_logits`, which may be narrower than f32 logits."""

    dtype: np.dtype

    def result_dtypes(self, logits: np.dtype) -> dict[str, np.dtype]:
        return {"d_logits": self.dtype}

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        labels, options = self._on(shard, x)
        cotangents = Sums.among(x)
        found = kernels.gradient(
            shard, x["logits"], labels, x["max"], cotangents, options, self.dtype
        )
        return {"d_logits": found}

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        d_logits = cotangents["d_logits"].astype(known["logits"].dtype)
        return RowTangent(self.options)(**omit(known, Sums._fields), d_logits=d_logits)

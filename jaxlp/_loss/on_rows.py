"""What the operations on rows of logits have in common."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxlp._core.batch import Batch, Mapped
from jaxlp._core.operation import pull_back
from jaxlp._core.partitioning import ShardedOperation
from jaxlp._core.signature import Axes, Result, Shard, Signature, token_axes
from jaxlp._core.types import Arrays, Types, is_symbolic, jvp_of, pick
from jaxlp._loss.types import OTHER, TANGENT, RowOptions

# On a GPU, XLA takes rows up to this long. Their statistics are as large as their logits, and it
# can fuse them away.
FEW_CLASSES = 16

_LAST_AXES = {
    "logits": "classes",
    "targets": "classes",
    "curvature": "classes",
    "picks": "picks",
    "picked": "picks",
    "top": "picks",
    "classes": "picks",
}


@dataclasses.dataclass(frozen=True)
class OnRows(ShardedOperation):
    """Takes `logits`, and labels, picks and class weights that refer to the whole vocabulary.

    Where the caller splits the classes, the results are those of this device's classes. Unless a
    subclass knows better, its derivatives are those of its stand-in.
    """

    @property
    def rows(self) -> RowOptions:
        raise NotImplementedError

    def result_dtypes(self, x: Types) -> Mapping[str, np.dtype]:
        raise NotImplementedError

    def signature(self, x: Types) -> Signature:
        tokens = token_axes(x["logits"].ndim - 1)
        other = x.get(OTHER.prefix + "logits", x["logits"])
        same_width = other.shape[-1] == x["logits"].shape[-1]

        def axes(name: str) -> Axes:
            primal = name.removeprefix(TANGENT.prefix)
            if primal == "class_weights":  # Under `vmap` they start with some of the tokens' axes.
                return (*tokens[: x[name].ndim - 1], "all_classes")
            if primal == OTHER.prefix + "logits":
                return (*tokens, "classes" if same_width else "other_classes")
            return (*tokens, _LAST_AXES[primal]) if primal in _LAST_AXES else tokens

        results = {name: Result(axes(name), dtype) for name, dtype in self.result_dtypes(x).items()}
        whole = ("all_classes", "picks", *(() if same_width else ("classes", "other_classes")))
        return Signature({name: axes(name) for name in x}, results, whole)

    def on(self, shard: Shard) -> tuple[Shard, RowOptions]:
        """Where to run a shard's part of the classes, and the options for that part."""
        classes = self.rows.classes.further(shard.split("classes"))
        few = not is_symbolic(classes.length) and classes.length <= FEW_CLASSES
        if few and shard.platform == "cuda":
            shard = dataclasses.replace(shard, kernels=None)
        return shard, dataclasses.replace(self.rows, classes=classes)

    def stand_in(self, x: Arrays) -> Arrays:
        """The operation in `jax.numpy`, for XLA to partition."""
        sizes = {"classes": x["logits"].shape[-1]}
        return self.run(Shard(None, None, exported=False, sizes=sizes), x)

    def jvp(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        _, dy = jvp_of(self.stand_in, x, dx)
        return self(**x), dy

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        def push(moved: Arrays) -> Arrays:
            return pick(self.stand_in(known | moved), cotangents)

        return pull_back(push, linear, cotangents)

    def batch(self, batch: Batch) -> Mapped:
        large = pick(batch.operands, ["logits", "targets", OTHER.prefix + "logits"])
        for name in large:
            if not batch.can_copy(name):
                return batch.in_a_loop(self, name)
        # The mapped axis is one more axis of tokens.
        weights = batch.operands.get("class_weights")
        shared = ["class_weights"] if weights is not None and weights.ndim == 1 else []
        return Mapped(self(**batch.along(0, shared)))


class LinearOnRows(OnRows):
    """A first derivative: linear in the operands that `is_linear`, taken together."""

    def is_linear(self, name: str) -> bool:
        raise NotImplementedError

    def jvp(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        if not all(map(self.is_linear, dx)):
            return super().jvp(x, dx)
        constants = {name: array for name, array in x.items() if not self.is_linear(name)}
        return self(**x), self(**constants, **dx)

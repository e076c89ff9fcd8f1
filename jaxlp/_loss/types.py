"""What the parts of the loss pass to each other. cc/loss/args.h defines the statistics."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxlp._core.body import TOKENS, VOCABULARY
from jaxlp._core.signature import Axes
from jaxlp._core.split import Split
from jaxlp._core.types import F16, F32, Arrays

# Labels with a special meaning.
SKIP_ROW = -1
NO_LABEL = -2


@dataclasses.dataclass(frozen=True)
class RowOptions:
    """The options that the statistics of a row of logits depend on."""

    classes: Split
    scale: float = 1.0
    softcap: float | None = None
    smoothing: bool = False


class Labels(NamedTuple):
    """The labels of some rows, and the class weights if there are any."""

    labels: Array
    class_weights: Array | None = None


class Sums(NamedTuple):
    """The differentiable statistics of each row of shaped logits `z`, given its maximum."""

    rest: Array  # sum(exp(z - max)) without the label's term
    label_logit: Array
    gap: Array  # sum(class_weights * (max - z)) under smoothing, otherwise 0

    @classmethod
    def among(cls, arrays: Arrays) -> "Sums":
        return cls(*(arrays[name] for name in cls._fields))


class Statistics(NamedTuple):
    max: Array  # A constant to differentiation.
    sums: Sums
    argmax: Array

    @classmethod
    def among(cls, arrays: Arrays) -> "Statistics":
        return cls(arrays["max"], Sums.among(arrays), arrays["argmax"])

    def named(self) -> Arrays:
        return {"max": self.max, **self.sums._asdict(), "argmax": self.argmax}


@dataclasses.dataclass(frozen=True)
class Projection:
    """How hidden states and a head make logits.

    Attributes:
      dtype: what the products take.
      head_dtype: what the head is stored in.
      precision: the value of `jax.default_matmul_precision` at the call.
    """

    layout: str
    dtype: np.dtype
    head_dtype: np.dtype
    precision: str

    @property
    def axes(self) -> dict[str, Axes]:
        return {
            "hidden": (TOKENS, "depth"),
            "head": (VOCABULARY, "depth") if self.layout == "vd" else ("depth", VOCABULARY),
            "bias": (VOCABULARY,),
            "logits": (TOKENS, VOCABULARY),
        }

    @property
    def gradient_dtype(self) -> np.dtype:
        """Holds the logits' gradient at any scale, which fp16 would not."""
        return F32 if self.dtype == F16 else self.dtype

    def class_axis(self, name: str) -> int:
        """Counted from the end."""
        return self.axes[name].index(VOCABULARY) - len(self.axes[name])

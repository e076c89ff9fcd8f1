"""What the parts of the loss pass to each other. cc/loss/args.h defines the statistics."""

import dataclasses

import numpy as np

from jaxlp._core.body import TOKENS, VOCABULARY
from jaxlp._core.signature import Axes
from jaxlp._core.split import Split
from jaxlp._core.types import F16, F32, Marker
from jaxlp._loss.temperature import SCALES

# Never a class.
NO_LABEL = 2**31 - 1

# The operands of a softmax. The first two are always there.
ROWS = ("logits", "labels", "class_weights", *SCALES, "picks", "targets")
# Its differentiable results. Beside them are the constants `max` and `argmax`.
LABEL_SUMS = ("rest", "pivot_logit", "gap")
TARGET_SUMS = ("target_mass", "target_gap", "pivot_target")
SUMS = (*LABEL_SUMS, "moment", "picked", *TARGET_SUMS)
# What a token's cross-entropy multiplies its three terms by.
FACTORS = ("per_nll", "per_spread", "per_lse_squared")
# The inputs that make logits.
PARAMETERS = ("hidden", "head", "bias")

TANGENT = Marker("d_")
OTHER = Marker("other_")  # The second set of logits in a divergence.


@dataclasses.dataclass(frozen=True)
class Shaping:
    """From a stored logit `x` to `u = softcap * tanh(scale * x / softcap)`, or `scale * x`."""

    scale: float = 1.0
    softcap: float | None = None


@dataclasses.dataclass(frozen=True)
class RowOptions:
    """The options that the statistics of a row of logits depend on.

    Attributes:
      smoothing: whether to find `gap`.
      around_top: the sums leave out the largest logit instead of the label's. Only then are there
        `argmax`, `moment`, `picks` and `targets`.
      skip_label: a negative label whose rows are ignored.
      may_skip: whether the caller can have given that label to a row.
      gradient_dtype: what the gradient of f32 logits is rounded to, if not to f32.
    """

    classes: Split
    shaping: Shaping = Shaping()
    smoothing: bool = False
    around_top: bool = False
    skip_label: int = -1
    may_skip: bool = True
    gradient_dtype: np.dtype | None = None

    @property
    def unrounded(self) -> "RowOptions":
        """For all that is not the first gradient or its tangent."""
        return dataclasses.replace(self, gradient_dtype=None)


@dataclasses.dataclass(frozen=True)
class PairOptions:
    """Those of a divergence. `beta` is the other side's weight in the mixture."""

    rows: RowOptions
    other_rows: RowOptions
    beta: float

    @property
    def unrounded(self) -> "PairOptions":
        return PairOptions(self.rows.unrounded, self.other_rows.unrounded, self.beta)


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

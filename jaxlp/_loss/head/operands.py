"""What a head's product takes."""

import dataclasses
from typing import Any, Literal

import numpy as np
from jax import Array

from jaxlp._core.loop.body import TOKENS, VOCABULARY
from jaxlp._core.records import record
from jaxlp._core.sharding.signature import Axes
from jaxlp._rows.quantized import Matrices

Matrix = Literal["logits", "hidden", "head"]
MATRICES: tuple[Matrix, ...] = ("logits", "hidden", "head")


@dataclasses.dataclass(frozen=True)
class Projection:
    """How hidden states and a head make logits.

    Attributes:
      dtype: what the products take.
      head_dtype: what the head is stored in. A quantized one counts as f32.
      precision: the value of `jax.default_matmul_precision` at the call.
    """

    layout: str
    dtype: np.dtype
    head_dtype: np.dtype
    precision: str

    def axes(self, matrix: Matrix, classes: str = VOCABULARY, depth: str = "depth") -> Axes:
        if matrix == "head":
            return (classes, depth) if self.layout == "vd" else (depth, classes)
        return (TOKENS, classes if matrix == "logits" else depth)

    @property
    def class_axis(self) -> int:
        """The head's, counted from the end."""
        return -2 if self.layout == "vd" else -1


@record
class Multiplied:
    """The operands of `addend + scale * product`, with two of the three matrices.

    The logits of ignored tokens and of padding are unspecified as a result. As an operand, the
    former have to be finite and the latter zeros.

    Attributes:
      start: the first class, if the result is the logits of a range of them.
    """

    kept: Array
    logits: Array | None = None
    hidden: Array | None = None
    head: Matrices | None = None
    addend: Array | None = None
    scale: Array | None = None
    start: Array | None = None

    @property
    def factors(self) -> dict[Matrix, Any]:
        return {name: getattr(self, name) for name in MATRICES if getattr(self, name) is not None}

    @property
    def result(self) -> Matrix:
        (lacking,) = (name for name in MATRICES if name not in self.factors)
        return lacking

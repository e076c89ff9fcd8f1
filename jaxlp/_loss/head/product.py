"""The matrix products of a head, on one chunk of tokens and one device.

They are the three ways to differentiate one trilinear form,

    sum over t, v, d of  logits[t, v] * hidden[t, d] * head[v, d]

so their derivatives of every order are again these three.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.loop.body import TOKENS
from jaxlp._core.operation.kernel import Buffer
from jaxlp._core.operation.modes import TwoModes
from jaxlp._core.records import named, overlaid
from jaxlp._core.sharding.partitioning import ShardedOperation
from jaxlp._core.sharding.signature import Axes, Operand, Result, Shard, Signature
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import Size, is_symbolic, sum_dtype
from jaxlp._loss.head.kernel import product
from jaxlp._loss.head.operands import MATRICES, Multiplied, Projection
from jaxlp._rows.quantized import operand_like


@dataclasses.dataclass(frozen=True)
class Product(ShardedOperation[Multiplied, Array], TwoModes[Multiplied, Array]):
    """One of the three matrices, from the other two.

    In a bf16 projection both factors are rounded to bf16. Others take them as they come, because
    fp16 might not hold a derivative.

    Attributes:
      length: of the range of classes, if there is a `start`. Such logits have no transpose.
    """

    projection: Projection
    classes: Split
    dtype: np.dtype
    length: Size = 0

    def _result_axes(self, x: Multiplied) -> Axes:
        return self.projection.axes(x.result) if x.start is None else (TOKENS, "range")

    def signature(self, types: Multiplied) -> Signature:
        axes = self._result_axes(types)
        matrices = {
            name: operand_like(getattr(types, name), name, *self.projection.axes(name))
            for name in MATRICES
        }
        operands = Multiplied(
            Operand(TOKENS), **matrices, addend=Operand(*axes), scale=Operand(), start=Operand()
        )
        return Signature.of(operands, Result(axes, self.dtype), new_sizes={"range": self.length})

    def run(self, shard: Shard, x: Multiplied) -> Array:
        result = Buffer(shard.shape(self._result_axes(x)), self.dtype)
        return product(shard, x, self.projection, self.classes, result)

    def jvp(self, x: Multiplied, dx: Multiplied) -> tuple[Array, Array]:
        return super().jvp(x, dx) if _joins_tokens(x, dx) else self.separately(x, dx)

    def separately(self, x: Multiplied, dx: Multiplied) -> tuple[Array, Array]:
        wide = dataclasses.replace(self, dtype=sum_dtype(self.dtype))
        total = dx.addend
        for name, tangent in named(dataclasses.replace(dx, addend=None)).items():
            total = wide(dataclasses.replace(x, addend=total, **{name: tangent}))
        assert total is not None
        return self(x), total.astype(self.dtype)

    def forward(self, x: Multiplied, dx: Multiplied) -> tuple[Array, Array]:
        """The two terms of a head's tangent, as one product over twice the tokens."""
        both = Multiplied(
            kept=jnp.concatenate([x.kept, x.kept]),
            logits=_stacked(dx.factors["logits"], x.factors["logits"]),
            hidden=_stacked(x.factors["hidden"], dx.factors["hidden"]),
            addend=dx.addend,
            scale=x.scale,
        )
        return self(x), self(both)

    def transpose(self, known: Multiplied, linear: Multiplied, cotangents: Array) -> Multiplied:
        found = dataclasses.replace(linear, addend=cotangents)
        if linear.scale is not None:
            wide = dataclasses.replace(self, dtype=linear.scale.dtype)
            unscaled = wide(dataclasses.replace(known, addend=None))
            return dataclasses.replace(
                found, scale=(unscaled * cotangents.astype(wide.dtype)).sum()
            )
        for name, primal in linear.factors.items():
            given: dict[str, Any] = {overlaid(known, linear).result: cotangents, "addend": None}
            gradient = dataclasses.replace(self, dtype=primal.dtype)(
                dataclasses.replace(known, **given)
            )
            found = dataclasses.replace(found, **{name: gradient})
        return found


def _joins_tokens(x: Multiplied, dx: Multiplied) -> bool:
    """With few tokens, copying both terms' factors takes less room than a second f32 head."""
    if dx.logits is None or dx.hidden is None or dx.scale is not None:
        return False
    tokens, depth = dx.hidden.shape
    return not is_symbolic(tokens, depth) and 4 * tokens <= depth


def _stacked(first: Array, second: Array) -> Array:
    dtype = first.dtype if first.dtype == second.dtype else sum_dtype(first.dtype, second.dtype)
    return jnp.concatenate([first.astype(dtype), second.astype(dtype)])

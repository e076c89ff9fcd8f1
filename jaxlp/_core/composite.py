"""An operation that stands for other operations, so that one of its rules can do better."""

import jax
from jax.interpreters import mlir

from jaxlp._core.batch import Batch, Mapped
from jaxlp._core.operation import Function, Operation, pull_back
from jaxlp._core.types import Arrays, Types, jvp_of, pick


class Composite(Operation):
    """Each rule that a subclass leaves alone transforms `parts`."""

    def parts(self, x: Arrays) -> Arrays:
        raise NotImplementedError

    def lowering(self, ctx: mlir.LoweringRuleContext, platform: str | None, x: Types) -> Function:
        return self.parts

    def jvp(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        return jvp_of(self.parts, x, dx)

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        return pull_back(lambda x: pick(self.parts(known | x), cotangents), linear, cotangents)

    def batch(self, batch: Batch) -> Mapped:
        in_axes = {name: batch.axes.get(name) for name in batch.operands}
        return Mapped(jax.vmap(self.parts, (in_axes,))(batch.operands))

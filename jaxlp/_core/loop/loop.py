"""The loop over chunks of tokens, as one operation.

    loop(body) = sum over chunks, examples and devices . body . copy to all of those

An input is copied along each axis that it lacks, and a result is summed along each that it lacks.
Copying and summing are each other's transposes, so a derivative of the loop is the loop of that
derivative of its body. Differentiation never sees a chunk's intermediates, so it cannot keep them,
and sums cross devices once, after the loop.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxlp._core.jax_internals.tracing import gradient_spec, zeros_of
from jaxlp._core.loop import chunks
from jaxlp._core.loop.body import KEPT, TOKENS, VOCABULARY, Body
from jaxlp._core.loop.passes import Derivative, Jvp, Pass, Values, Vjp, named_results, origin
from jaxlp._core.operation.base import X, Y
from jaxlp._core.operation.batch import Batch, Mapped
from jaxlp._core.operation.modes import TwoModes
from jaxlp._core.records import named, omit, rebuilt
from jaxlp._core.sharding.partitioning import ShardedOperation
from jaxlp._core.sharding.signature import Axes, Result, Shard, Signature, Sum, token_axes
from jaxlp._core.types import BF16, Arrays, Size, is_float, sum_dtype


def in_chunks(body: Body[X, Y], x: X, chunk_size: Size | None) -> Y:
    """The body's results. Its inputs may have any number of axes in the place of TOKENS.

    If the caller's `shard_map` splits the vocabulary, the caller sums the results over that.
    """
    values = Values.of(body, x)
    return values.results_record(Loop(values, chunk_size)(named(x)))


def gradients_in_chunks(
    body: Body[X, Y], x: X, cotangents: Y, wanted: X, chunk_size: Size | None
) -> tuple[Y, X]:
    """The results, and gradients in the dtypes that `wanted` has, from one pass."""
    values = Values.of(body, x)
    derivative = Vjp(values, with_results=True, gradients=_dtypes(named(wanted)))
    loop = Loop(values, chunk_size)
    y, gradients = loop.differentiated(derivative, named(x), named_results(cotangents))
    return values.results_record(y), rebuilt(x, gradients)


@dataclasses.dataclass(frozen=True)
class Loop(ShardedOperation[Arrays, Arrays], TwoModes[Arrays, Arrays]):
    """Runs one pass.

    Attributes:
      chunk_size: in tokens, or None to choose one.
      mapped: for each `vmap`, outermost first, the arrays that start with its axis.
    """

    work: Pass
    chunk_size: Size | None = None
    mapped: tuple[tuple[str, ...], ...] = ()

    @property
    def runs_users_code(self) -> bool:
        return self.work.underived.body.runs_users_code

    def axes(self, ndim: int) -> dict[str, Axes]:
        """`ndim` is that of KEPT, which has every mapped axis and then the tokens' own."""
        leading = token_axes(ndim)
        tokens = leading[len(self.mapped) :]
        found = {}
        for name, own in self.work.axes.items():
            mapped = [a for a, names in zip(leading, self.mapped, strict=False) if name in names]
            found[name] = (*mapped, *tokens, *own[1:]) if TOKENS in own else (*mapped, *own)
        return found

    def signature(self, types: Arrays) -> Signature:
        axes = self.axes(types[KEPT].ndim)
        operands = {name: axes[name] for name in axes if name in types}
        results = {name: self._result(name, axes, types) for name in self.work.results}
        # Splitting any other axis would send intermediates between devices.
        others = {axis for own in self.work.axes.values() for axis in own} - {TOKENS, VOCABULARY}
        beside = {axis for own in operands.values() if VOCABULARY in own for axis in own}
        moves = dict.fromkeys(sorted(others & beside), VOCABULARY)
        whole = tuple(sorted(others - beside))
        if not self.work.underived.body.splits_vocabulary:
            whole += (VOCABULARY,)
        return Signature(operands, results, whole, moves, dict(self.work.underived.new_sizes))

    def _result(self, name: str, axes: Mapping[str, Axes], types: Arrays) -> Result:
        own = axes[name]
        dtype = self.work.results[name]
        lacking = tuple(axis for axis in (*axes[KEPT], VOCABULARY) if axis not in own)
        crossing = sum_dtype(dtype) if is_float(dtype) else dtype
        if VOCABULARY in own:
            # A head's gradient crosses in the head's dtype. But one that is kept wide has yet to
            # meet its loss scale, which fp16 would need.
            is_bf16 = origin(name) in types and types[origin(name)].dtype == BF16
            crossing = BF16 if is_bf16 else dtype
        terms = Sum(lacking, crossing)
        if name in self.work.gradients_of:
            return Result(own, dtype, terms, gradient_spec(types[self.work.gradients_of[name]]))
        return Result(
            own, dtype, terms, internal=VOCABULARY in own and self.work.is_per_token(name)
        )

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        estimate = self.work.estimate
        work = estimate or self.work
        size = work.underived.body.chunk_size(shard, self.chunk_size)
        # An estimate's products run in a loop of their own, which has had a GPU's one wait.
        may_pack = estimate is None or shard.platform != "cuda"
        return chunks.run(work, shard, size, self.axes(x[KEPT].ndim), x, may_pack)

    def differentiated(self, work: Derivative, x: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
        """Runs a derivative of the pass on the `given` tangents or cotangents."""
        mapped = tuple((*names, *(work.prefix + name for name in names)) for names in self.mapped)
        return work.parted(Loop(work, self.chunk_size, mapped)(work.joined(x, given)))

    def jvp(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        moving = omit(dx, self.work.underived.constants)
        return super().jvp(x, moving) if moving else (self(x), {})

    def separately(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        _, dy = self.differentiated(Jvp(self.work, with_results=False), x, dx)
        return self(x), dy

    def forward(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        if self.work.estimate:  # One pass would give the exact results instead.
            return self.separately(x, dx)
        return self.differentiated(Jvp(self.work, with_results=True), x, dx)

    def transpose(self, known: Arrays, linear: Arrays, cotangents: Arrays) -> Arrays:
        work = self.work
        if isinstance(work, Jvp):
            others, tangents = work.parted(linear)
            if not others:  # The usual case, which needs no second derivative.
                x, _ = work.parted(known)
                gradients = Vjp(work.inner, with_results=False, gradients=_dtypes(tangents))
                return dataclasses.replace(self, work=gradients)(x | cotangents)
        # A linear function's gradient is the same everywhere.
        anywhere = known | jax.tree.map(zeros_of, linear)
        gradients = Vjp(work, with_results=False, gradients=_dtypes(linear))
        _, found = self.differentiated(gradients, anywhere, cotangents)
        return found

    def batch(self, batch: Batch[Arrays]) -> Mapped[Arrays]:
        """Only inputs with one value a token are copied for each example."""
        small = [name for name, axes in self.work.axes.items() if axes == (TOKENS,)]
        x = batch.along(0, shared=omit(batch.operands, small))
        names = tuple(sorted({*batch.axes, *small, *self.work.results}))
        return Mapped(dataclasses.replace(self, mapped=(names, *self.mapped))(x))


def _dtypes(types: Mapping[str, Any]) -> tuple[tuple[str, np.dtype], ...]:
    return tuple((name, type_.dtype) for name, type_ in types.items())

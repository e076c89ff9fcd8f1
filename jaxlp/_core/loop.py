"""The loop over chunks of tokens, as one operation.

    loop(body) = sum over chunks, examples and devices . body . copy to all of those

An input is copied along each axis that it lacks, and a result is summed along each that it lacks.
Copying and summing are each other's transposes, so a derivative of the loop is the loop of that
derivative of its body. Differentiation never sees a chunk's intermediates, so it cannot keep them,
and sums cross devices once, after the loop.
"""

import dataclasses
from collections.abc import Iterable

import numpy as np
from jax.interpreters import ad

from jaxlp._core import chunks
from jaxlp._core.batch import Batch, Mapped
from jaxlp._core.body import KEPT, TOKENS, VOCABULARY, Body, Derivative, Jvp, Vjp, origin
from jaxlp._core.modes import TwoModes
from jaxlp._core.partitioning import ShardedOperation
from jaxlp._core.signature import Axes, Result, Shard, Signature, Sum, token_axes
from jaxlp._core.specs import gradient_spec
from jaxlp._core.split import Split
from jaxlp._core.types import BF16, Arrays, Types, is_float, omit, sum_dtype


@dataclasses.dataclass(frozen=True)
class Loop(ShardedOperation, TwoModes):
    """Takes the body's inputs and KEPT, with any number of axes in the place of TOKENS.

    Attributes:
      vocabulary: as the caller's `shard_map` splits it. The caller sums the results over that.
      chunk_size: in tokens, or None to choose one.
      mapped: for each `vmap`, outermost first, the arrays that start with its axis.
    """

    body: Body
    vocabulary: Split
    chunk_size: int | None = None
    mapped: tuple[tuple[str, ...], ...] = ()

    def axes(self, name: str, ndim: int) -> Axes:
        """`ndim` is that of KEPT, which has every mapped axis and then the tokens' own."""
        leading = token_axes(ndim)
        mapped = [axis for axis, names in zip(leading, self.mapped, strict=False) if name in names]
        own = (TOKENS,) if name == KEPT else self.body.axes[name]
        if own[:1] == (TOKENS,):
            return (*mapped, *leading[len(self.mapped) :], *own[1:])
        return (*mapped, *own)

    def signature(self, x: Types) -> Signature:
        if unknown := omit(x, [*self.body.axes, KEPT]):
            raise ValueError(f"the body's `axes` must name each input; it lacks {list(unknown)}")
        ndim = x[KEPT].ndim
        operands = {name: self.axes(name, ndim) for name in (*self.body.axes, KEPT) if name in x}
        results = {name: self._result(name, x) for name in self.body.results}
        # Splitting any other axis would send intermediates between devices.
        declared = [self.body.axes[name] for name in omit(x, [KEPT])]
        others = sorted({axis for axes in declared for axis in axes} - {TOKENS, VOCABULARY})
        moves = {
            axis: VOCABULARY
            for axis in others
            if any(axis in axes and VOCABULARY in axes for axes in declared)
        }
        whole = tuple(axis for axis in others if axis not in moves)
        if not self.body.underived.splits_vocabulary:
            whole += (VOCABULARY,)
        new_sizes = self.body.underived.new_sizes
        return Signature(operands, results, (*whole, *new_sizes), moves, new_sizes)

    def _result(self, name: str, x: Types) -> Result:
        ndim = x[KEPT].ndim
        axes = self.axes(name, ndim)
        dtype = self.body.results[name]
        lacking = tuple(axis for axis in (*token_axes(ndim), VOCABULARY) if axis not in axes)
        crossing = sum_dtype(dtype) if is_float(dtype) else dtype
        if VOCABULARY in axes:
            # A head's gradient crosses in the head's dtype. But one that is kept wide has yet to
            # meet its loss scale, which fp16 would need.
            is_bf16 = origin(name) in x and x[origin(name)].dtype == BF16
            crossing = BF16 if is_bf16 else dtype
        result = Result(axes, dtype, Sum(lacking, crossing))
        if name in self.body.gradients_of:
            return result._replace(spec=gradient_spec(x[self.body.gradients_of[name]]))
        return result._replace(internal=VOCABULARY in axes and self.body.is_per_token(name))

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        axes = {name: self.axes(name, x[KEPT].ndim) for name in (*x, *self.body.results)}
        vocabulary = self.vocabulary.further(shard.split(VOCABULARY))
        return chunks.run(self.body, shard, vocabulary, self.chunk_size, axes, x)

    def of(self, body: Body, mapped_like: Iterable[tuple[str, str]] = ()) -> "Loop":
        """This loop with another body. Each pair names a new array, and an old one mapped alike."""
        pairs = list(mapped_like)
        mapped = [{*names, *(new for new, old in pairs if old in names)} for names in self.mapped]
        return dataclasses.replace(self, body=body, mapped=tuple(tuple(sorted(m)) for m in mapped))

    def differentiated(self, body: Derivative, x: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
        """Runs a derivative of the body on the `given` tangents or cotangents."""
        loop = self.of(body, ((body.marker.prefix + name, name) for name in self.body.axes))
        return body.marker.parted(loop(**body.marker.joined(x, given)))

    def separately(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        _, dy = self.differentiated(Jvp(self.body, with_results=False), x, dx)
        return self(**x), dy

    def forward(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        return self.differentiated(Jvp(self.body, with_results=True), x, dx)

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        body = self.body
        if isinstance(body, Jvp):
            others, tangents = body.marker.parted(linear)
            if not others:  # The usual case, which needs no second derivative.
                x, _ = body.marker.parted(known)
                return self.of(Vjp(body.inner, False, _dtypes(tangents)))(**x, **cotangents)
        # A linear function's gradient is the same everywhere.
        zeros = {name: ad.zeros_like_aval(type_) for name, type_ in linear.items()}
        _, gradients = self.differentiated(
            Vjp(body, False, _dtypes(linear)), known | zeros, cotangents
        )
        return gradients

    def batch(self, batch: Batch) -> Mapped:
        loop, x = self.with_mapped_axis(batch)
        return Mapped(loop(**x))

    def with_mapped_axis(self, batch: Batch) -> tuple["Loop", Arrays]:
        """Only inputs with one value a token are copied for each example."""
        small = [KEPT, *(name for name, axes in self.body.axes.items() if axes == (TOKENS,))]
        x = batch.along(0, shared=omit(batch.operands, small))
        names = sorted({*batch.axes, *small, *self.body.results})
        return dataclasses.replace(self, mapped=(tuple(names), *self.mapped)), x


def _dtypes(types: Types) -> tuple[tuple[str, np.dtype], ...]:
    return tuple((name, type_.dtype) for name, type_ in types.items())

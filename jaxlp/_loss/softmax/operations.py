"""The softmax's statistics and their first and second derivatives, as operations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxlp._core.arithmetic import scaled
from jaxlp._core.operation.batch import Batch, Mapped
from jaxlp._core.operation.kernel import Buffer
from jaxlp._core.operation.modes import TwoModes
from jaxlp._core.records import Paired, added, emptied, is_empty, jvp_of, named, only, overlaid
from jaxlp._core.sharding.signature import Shard
from jaxlp._loss.on_rows import CLASSES, Linear, LinearOnRows, OnRows, on_shard
from jaxlp._loss.shaping import Scales
from jaxlp._loss.softmax import kernels, plain
from jaxlp._loss.softmax.rows import LikeLogits, Point, Rows, Statistics, Sums, Top
from jaxlp._loss.softmax.shards import in_all_classes, merged, own_operands
from jaxlp._loss.softmax.shared_rows import for_all_examples, shares_rows

_Pushed = Linear[Point, LikeLogits]  # With the tangents of the matrices.
_Pulled = Linear[Point, Sums]  # With the cotangents of some sums.


def softmax(x: Rows) -> Statistics:
    """The statistics of whole rows, also where the caller splits the classes."""
    return merged(Softmax()(x), x, x.classes.axes)


def rows_on(shard: Shard, x: Rows) -> tuple[Shard, Rows]:
    shard, classes = on_shard(shard, x.classes)
    return shard, dataclasses.replace(x, classes=classes)


def _point_on(shard: Shard, point: Point) -> tuple[Shard, Point]:
    """As the kernel of a derivative takes it."""
    shard, rows = rows_on(shard, point.around_pivots().rows)
    return shard, Point(own_operands(rows), point.top)


def _run_softmax(shard: Shard, x: Rows, tangents: LikeLogits) -> tuple[Statistics, Sums]:
    """The statistics, and the tangents of their sums if any matrix has one."""
    shard, x = rows_on(shard, x)
    if is_empty(tangents):
        own, d_sums = kernels.softmax(shard, own_operands(x)), Sums()
    else:
        own, d_sums = kernels.with_tangent(shard, own_operands(x), tangents)
    top = own.top
    if x.query.around_top:
        top = Top(top.max, in_all_classes(top.argmax, x.classes))
    over = shard.mesh_axes([CLASSES])
    y, dy = jvp_of(lambda sums: merged(Statistics(top, sums), x, over), own.sums, d_sums)
    return y, dy.sums


@dataclasses.dataclass(frozen=True)
class Softmax(TwoModes[Rows, Statistics], OnRows[Rows, Statistics]):
    def buffers(self, x: Rows) -> Statistics:
        return kernels.statistics_buffers(x)

    def run(self, shard: Shard, x: Rows) -> Statistics:
        statistics, _ = _run_softmax(shard, x, LikeLogits())
        return statistics

    def batch(self, batch: Batch[Rows]) -> Mapped[Statistics]:
        return Mapped(for_all_examples(self, batch)) if shares_rows(batch) else super().batch(batch)

    def separately(self, x: Rows, dx: Rows) -> tuple[Statistics, Statistics]:
        y = self(x.unrounded)
        d_sums = Sums()
        if not is_empty(dx.matrices):
            d_sums = SoftmaxTangent()(Linear(Point(x, y.top), dx.matrices))
        return y, _with_temperature(x, dx, y, d_sums)

    def forward(self, x: Rows, dx: Rows) -> tuple[Statistics, Statistics]:
        if is_empty(dx.matrices):
            return self.separately(x, dx)
        y, d_sums = SoftmaxWithTangent()((x, dx.matrices))
        return y, _with_temperature(x, dx, y, d_sums)


def _with_temperature(x: Rows, dx: Rows, y: Statistics, d_sums: Sums) -> Statistics:
    """The statistics' tangent, once that of `stretch` has been added to the matrices' part."""
    d_stretch = dx.query.scales.stretch
    if d_stretch is not None:
        slopes = _slopes_in_stretch(x, y.held())
        terms = jax.tree.map(lambda slope: slope * d_stretch, slopes)
        d_sums = overlaid(d_sums, added(terms, d_sums))
    return Statistics(emptied(y.top), d_sums)


def _slopes_in_stretch(x: Rows, y: Statistics) -> Sums:
    own = own_operands(Point(x, y.top).around_pivots().rows)

    def sums(scales: Scales) -> Sums:
        return plain.sums(Point(own.asking(scales=scales), y.top))

    _, slopes = jvp_of(sums, x.query.scales, Scales(stretch=jnp.ones_like(y.top.max)))
    if not x.query.around_top:
        return Sums(rest=slopes.rest)
    # Mostly only `rest` is used, and this form of its slope needs no pass over the logits.
    return Sums(rest=-scaled(x.query.scales.row_scale, y.sums.moment), moment=slopes.moment)


@dataclasses.dataclass(frozen=True)
class SoftmaxWithTangent(OnRows[tuple[Rows, LikeLogits], tuple[Statistics, Sums]]):
    """`Softmax` and `SoftmaxTangent` in one pass."""

    def buffers(self, x: tuple[Rows, LikeLogits]) -> tuple[Statistics, Sums]:
        statistics = kernels.statistics_buffers(x[0])
        return statistics, statistics.sums

    def run(self, shard: Shard, x: tuple[Rows, LikeLogits]) -> tuple[Statistics, Sums]:
        return _run_softmax(shard, *x)

    def in_two_passes(self, x: tuple[Rows, LikeLogits]) -> tuple[Statistics, Sums]:
        rows, tangents = x
        y = Softmax()(rows.unrounded)
        return y, SoftmaxTangent()(Linear(Point(rows, y.top), tangents))

    def jvp(self, x: tuple[Rows, LikeLogits], dx: tuple[Rows, LikeLogits]) -> tuple[Any, Any]:
        return jvp_of(self.in_two_passes, x, dx)


@dataclasses.dataclass(frozen=True)
class SoftmaxTangent(LinearOnRows[Point, LikeLogits, Sums]):
    """From the tangents of the matrices to those of the sums."""

    def buffers(self, x: _Pushed) -> Sums:
        return kernels.statistics_buffers(x.point.rows).sums

    def run(self, shard: Shard, x: _Pushed) -> Sums:
        if shard.kernels is not None:
            _, d_sums = _run_softmax(shard, x.point.rows, x.direction)
            return d_sums
        # This form can be differentiated and transposed again.
        shard, point = _point_on(shard, Point(x.point.rows, jax.lax.stop_gradient(x.point.top)))
        return jax.tree.map(shard.split(CLASSES).sum, plain.tangent(point, x.direction))

    def transpose(self, known: _Pushed, linear: _Pushed, cotangents: Sums) -> _Pushed:
        found = LikeLogits()
        for of in named(linear.direction):
            found = overlaid(found, SoftmaxGradient(of)(Linear(known.point, cotangents)))
        return Linear(linear.point, found)


@dataclasses.dataclass(frozen=True)
class SoftmaxGradient(LinearOnRows[Point, Sums, LikeLogits]):
    """From the cotangents of some sums to the gradient `of` the logits or the targets."""

    of: str = "logits"

    def buffers(self, x: _Pulled) -> LikeLogits:
        rows = x.point.rows
        if self.of == "logits":
            return LikeLogits(kernels.gradient_buffer(rows))
        return LikeLogits(targets=Buffer(rows.logits.shape, rows.matrices.targets.dtype))

    def run(self, shard: Shard, x: _Pulled) -> LikeLogits:
        shard, point = _point_on(shard, x.point)
        return kernels.gradient(shard, Linear(point, x.direction), self.buffers(x))

    def jvp(self, x: _Pulled, dx: _Pulled) -> tuple[LikeLogits, LikeLogits]:
        moved = dx.point.rows
        dx = Linear(Point(moved, emptied(dx.point.top)), dx.direction)
        if is_empty(dx):
            return self(x), LikeLogits()
        only_logits = moved.logits is not None and moved.query.scales.stretch is None
        if x.point.rows.query.around_top or not only_logits:
            return super().jvp(x, dx)
        return self(x), SoftmaxCurvature()(Paired(x, _moving(x, moved.matrices, dx.direction)))

    def transpose(self, known: _Pulled, linear: _Pulled, cotangents: LikeLogits) -> _Pulled:
        rows = known.point.rows
        primals = only(rows.matrices, cotangents)
        tangents = jax.tree.map(lambda c, primal: c.astype(primal.dtype), cotangents, primals)
        point = Point(rows.unrounded, known.point.top)
        return Linear(linear.point, SoftmaxTangent()(Linear(point, tangents)))


@dataclasses.dataclass(frozen=True)
class SoftmaxCurvature(OnRows[Paired[_Pulled], LikeLogits]):
    """The tangent of `SoftmaxGradient`, from those of the logits and of the sums' cotangents."""

    def buffers(self, x: Paired[_Pulled]) -> LikeLogits:
        return SoftmaxGradient().buffers(x.primal)

    def run(self, shard: Shard, x: Paired[_Pulled]) -> LikeLogits:
        shard, point = _point_on(shard, x.primal.point)
        return kernels.curvature(
            shard, Linear(point, x.primal.direction), x.tangent, self.buffers(x)
        )

    def transpose(
        self, known: Paired[_Pulled], linear: Paired[_Pulled], cotangents: LikeLogits
    ) -> Paired[_Pulled]:
        if not is_empty(linear.primal):
            return super().transpose(known, linear, cotangents)
        point = Point(known.primal.point.rows.unrounded, known.primal.point.top)
        direction = LikeLogits(cotangents.logits.astype(point.rows.logits.dtype))
        d_sums = SoftmaxTangent()(Linear(point, direction))
        # A Hessian is symmetric, so the logits' part is this operation again.
        x = Linear(point, known.primal.direction)
        d_logits = self(Paired(x, _moving(x, direction, Sums())))
        return Paired(linear.primal, _moving(x, d_logits, d_sums))


def _moving(like: _Pulled, matrices: LikeLogits, sums: Sums) -> _Pulled:
    """A derivative of `like` in which only these move."""
    still = emptied(like.point)
    return Linear(Point(dataclasses.replace(still.rows, matrices=matrices), still.top), sums)

"""The operation that steps the rows of a group of tables, and their moments, in one call."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._core.batch import Batch, Mapped
from jaxlp._core.partitioning import ShardedOperation
from jaxlp._core.signature import Result, Shard, Signature
from jaxlp._core.specs import resharded, spec_of
from jaxlp._core.types import INT32, Arrays, Types, jvp_of, omit, pick, sum_dtype
from jaxlp._rows import kernels, plain, step_kernel
from jaxlp._rows.features import (
    Bags,
    BatchAxes,
    Reading,
    as_operands,
    features_of,
    listed,
    numbered,
)
from jaxlp._rows.optimizers import Moment, Rule
from jaxlp._rows.step_kernel import PARTS, Step
from jaxlp._rows.writes import SetRows


def step_rows(
    state: Arrays,
    rule: Rule,
    readings: tuple[Reading, ...],
    batch: Sequence[Bags],
    gradients: Sequence[Array],
    factors: Array,
    seeds: Array | None,
) -> Arrays:
    """`state` holds a group's matrix and its moments, and so does the result."""
    operands = as_operands(batch, sum_dtype(state["tables"].dtype, gradients[0].dtype))
    operands |= numbered("gradient", gradients)
    found = StepRows(readings, rule)(**state, **operands, factors=factors, seeds=seeds)
    return {part: resharded(found[part], spec_of(array)) for part, array in state.items()}


@dataclasses.dataclass(frozen=True)
class StepRows(ShardedOperation):
    """Steps `tables` and any moments by each feature's `gradient`. `seeds` round stochastically."""

    readings: tuple[Reading, ...]
    rule: Rule

    def signature(self, x: Types) -> Signature:
        state = {part: ("rows", "width")[: t.ndim] for part, t in pick(x, PARTS).items()}
        batch = BatchAxes(features_of(x, self.readings))
        gradients = numbered("gradient", [(*bags, "width") for bags in batch.bags])
        shared = batch.operands | {"factors": ("factor",), "seeds": ("seed",)}
        # Every shard of the table sees the whole batch, so that each row takes one step.
        whole = (*batch.inner, *(axis for axes in shared.values() for axis in axes))
        results = {part: Result(axes, x[part].dtype) for part, axes in state.items()}
        return Signature(state | gradients | shared, results, whole, pinned=("rows", "width"))

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        rows = shard.split("rows")
        step = self._step(x, rows.total)
        if rows.axes:
            step = step._replace(first_row=jnp.array([rows.start], INT32))
        if step.seeds is not None:
            corner = jnp.array([rows.start, shard.split("width").start], INT32)
            step = step._replace(seeds=step.seeds + corner)
        if self.rule.row_wise and shard.split("width").axes:
            return _step_some_columns(shard, pick(x, PARTS), step)
        return step_kernel.step_rows(shard, pick(x, PARTS), step)

    def jvp(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        def in_steps(x: Arrays) -> Arrays:
            whole = jax.tree.map(resharded, x)
            step = self._step(whole, x["tables"].shape[0])
            rows, moved = step_kernel.stepped_rows(pick(whole, PARTS), step)
            return {
                part: SetRows()(table=whole[part], ids=rows, values=values)["table"]
                for part, values in moved.items()
            }

        y = self(**x)
        _, dy = jvp_of(in_steps, x, dx)
        return y, {part: resharded(dy[part], spec_of(y[part])) for part in y}

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        raise TypeError("a TableSet's update is not a linear function; use jax.vjp")

    def batch(self, batch: Batch) -> Mapped:
        mapped = pick(batch.along(0, shared=batch.operands), batch.axes)
        # A loop cannot run along a sharded axis.
        mapped = {name: resharded(x, (None, *spec_of(x)[1:])) for name, x in mapped.items()}
        step = functools.partial(self, **omit(batch.operands, mapped))
        found = jax.lax.map(lambda example: step(**example), mapped)
        return Mapped(
            {n: resharded(x, (batch.mesh_axis, *spec_of(x)[1:])) for n, x in found.items()}
        )

    def _step(self, x: Arrays, all_rows: int) -> Step:
        gradients = listed("gradient", x, len(self.readings))
        features = features_of(x, self.readings)
        return Step(self.rule, features, gradients, x["factors"], x.get("seeds"), all_rows)


def _step_some_columns(shard: Shard, state: Arrays, step: Step) -> Arrays:
    """A row-wise moment needs whole rows, so there are two passes and the moments cross between.

    The first steps only the moments, by this device's columns. Their mean over the devices is the
    step by all columns. The second steps all else, and holds them still.
    """
    rule, width = step.rule, shard.split("width")
    assert rule.second is not None
    parts = jax.lax.axis_size(width.axes)
    gradients = [shard.unpad(gradient, ("width",), 0) for gradient in step.gradients]
    step = step._replace(gradients=gradients)

    own_columns = rule.second._replace(gain=rule.second.gain * width.padded_total / width.total)
    measure = step._replace(
        rule=Rule(weight_decay=0, second=own_columns, eps=1, row_wise=True),
        factors=jnp.zeros_like(step.factors),
        seeds=None,
    )
    state = state | step_kernel.step_rows(shard, omit(state, ["first_moments"]), measure)

    moments = state["second_moments"]
    rows, _ = kernels.distinct(shard, step_kernel.named_rows(step), len(moments))
    means = width.sum(moments.at[rows].get(mode="clip")) / parts
    state["second_moments"] = plain.set_rows(moments, rows, means)
    still = dataclasses.replace(rule, second=Moment(decay=1, gain=0))
    return step_kernel.step_rows(shard, state, step._replace(rule=still))

"""Gives forward mode and reverse mode each a fused pass.

JAX makes reverse mode by splitting up the jvp rule, so one rule has to serve both. Here that rule
binds `Dual`, which puts off the choice. If `Dual` reaches the compiler, this is forward mode. If
JAX splits it into what is known now and what is linear in the tangents, this is reverse mode.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Literal, Var, set_current_trace
from jax.interpreters import mlir
from jax.interpreters import partial_eval as pe

from jaxlp._core.batch import Batch, Mapped
from jaxlp._core.operation import Function, Operation, by_name, pull_back
from jaxlp._core.types import Arrays, Marker, Types, is_float, jvp_of, omit, pick

Pair = tuple[Arrays, Arrays]  # Results, and the tangents of the floats among them.


class TwoModes(Operation):
    """An operation with three ways to get the same results and tangents."""

    def separately(self, x: Arrays, dx: Arrays) -> Pair:
        """With results that no tangent reaches. Any transformation can take this apart."""
        raise NotImplementedError

    def forward(self, x: Arrays, dx: Arrays) -> Pair:
        """In one pass."""
        return self.separately(x, dx)

    def reverse(self, x: Arrays, dx: Arrays) -> Pair:
        """Like `separately`, but the results' pass leaves the transpose little to do."""
        return self.separately(x, dx)

    def jvp(self, x: Arrays, dx: Arrays) -> Pair:
        dual = Dual(self)
        return dual.marker.parted(dual(**dual.marker.joined(x, dx)))


@dataclasses.dataclass(frozen=True)
class Dual(TwoModes):
    """An operation's results and their tangents. Without tangents, it is that operation."""

    operation: TwoModes

    @property
    def order(self) -> int:
        return 1 + (self.operation.order if isinstance(self.operation, Dual) else 0)

    @property
    def marker(self) -> Marker:
        return Marker(f"t{self.order}:")

    def result_types(self, types: Types) -> Types:
        x, dx = self.marker.parted(types)
        y = self.operation.result_types(x)
        return self.marker.joined(y, {n: t for n, t in y.items() if dx and is_float(t.dtype)})

    def by(self, way: Callable[[Arrays, Arrays], Pair], operands: Arrays) -> Arrays:
        """This operation's results, in one of the three ways of its `operation`."""
        x, dx = self.marker.parted(operands)
        found = self.marker.joined(*way(x, dx)) if dx else self.operation(**x)
        return pick(found, self.result_types(jax.tree.map(jax.typeof, operands)))

    def lowering(self, ctx: mlir.LoweringRuleContext, platform: str | None, x: Types) -> Function:
        return functools.partial(self.by, self.operation.forward)

    def separately(self, x: Arrays, dx: Arrays) -> Pair:
        return jvp_of(functools.partial(self.by, self.operation.separately), x, dx)

    def forward(self, x: Arrays, dx: Arrays) -> Pair:
        return jvp_of(functools.partial(self.by, self.operation.forward), x, dx)

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        def push(tangents: Arrays) -> Arrays:
            return pick(self.by(self.operation.separately, known | tangents), cotangents)

        return pull_back(push, linear, cotangents)

    def batch(self, batch: Batch) -> Mapped:
        x_axes, dx_axes = self.marker.parted(batch.axes)
        if self.order > 1 or not dx_axes.keys() <= x_axes.keys():
            return self._batch_separately(batch)
        # Each tangent can be mapped just as its primal is, so `jvp` and `vmap` may change places.
        x, _ = self.marker.parted(batch.operands)
        shared = omit(x, x_axes)
        x, dx = self.marker.parted(batch.along(0, self.marker.joined(shared, shared)))
        in_axes = {name: None if name in shared else 0 for name in x}
        mapped = jax.vmap(lambda x: self.operation(**x), (in_axes,))
        return Mapped(self.marker.joined(*jvp_of(mapped, x, dx)))

    def _batch_separately(self, batch: Batch) -> Mapped:
        """`jacfwd` needs the results that no mapped tangent reaches to stay unmapped."""

        def markers(name: str) -> set[str]:
            return set(name.split(":")[:-1])

        def is_mapped(result: str) -> bool:
            return any(markers(operand) <= markers(result) for operand in batch.axes)

        def run(operands: Arrays) -> Pair:
            found = self.by(self.operation.separately, operands)
            mapped = pick(found, filter(is_mapped, found))
            return mapped, omit(found, mapped)

        in_axes = {name: batch.axes.get(name) for name in batch.operands}
        mapped, unmapped = jax.vmap(run, (in_axes,), out_axes=(0, None))(batch.operands)
        return Mapped(mapped | unmapped, unmapped=unmapped)


def may_meet_a_known_one(x: Array) -> bool:
    """Whether a sum computed from `x` could get a cotangent that `is_one`, in a compiled program.

    Inside an inner `jit` or a loop, cotangents are arguments. And eager code would have nothing to
    remove a gradient that was found early and then not used.
    """
    if not isinstance(x, jax.core.Tracer) or isinstance(x, pe.DynamicJaxprTracer):
        return False
    return x.to_concrete_value() is None


def is_one(cotangent: Array) -> bool:
    """Whether it is known to be 1 when tracing, as the cotangent that `grad` starts from is."""
    if not isinstance(cotangent, jax.core.Tracer):
        return bool(jax.device_get(cotangent) == 1)
    made_by = getattr(cotangent, "parent", None)
    if made_by is not None and made_by.primitive.name == "reshard":  # On Explicit mesh axes.
        return is_one(*made_by.in_tracers)
    value = getattr(cotangent, "val", None)
    return isinstance(value, Literal) and bool(value.val == 1)


def _split(trace: Any, *tracers: Any, **params: Any) -> Sequence[Any]:
    dual: Dual = params["operation"]
    operands = by_name(params["operands"], tracers)
    known = {name: tracer.is_known() for name, tracer in operands.items()}
    x_known, _ = dual.marker.parted(known)
    if all(known.values()) or (dual.order == 1 and not all(x_known.values())):
        return trace.default_process_primitive(Dual.primitive, tracers, params)
    way = dual.operation.reverse if all(x_known.values()) else dual.operation.separately
    with set_current_trace(trace):
        found = dual.by(way, operands)
    return [found[name] for name in params["results"]]


def _split_under_checkpoint(
    _saveable: object, unknown: Sequence[bool], staged: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn, list[bool], list[bool], list[Var]]:
    """The results are computed now, and everything again later, when `_split` sees it."""
    marker = eqn.params["operation"].marker
    operands = eqn.params["operands"]
    results = eqn.params["results"]
    pairs = zip(eqn.invars, staged, strict=True)
    residuals = [v for v, is_staged in pairs if not is_staged and isinstance(v, Var)]
    everything = [True] * len(results)
    x_unknown, _ = marker.parted(by_name(operands, unknown))
    if any(x_unknown.values()):
        return None, eqn, everything, everything, residuals
    if not any(unknown):
        return eqn, eqn, [False] * len(results), everything, residuals
    x, _ = marker.parted(by_name(operands, eqn.invars))
    y, _ = marker.parted(by_name(results, eqn.outvars))
    params = eqn.params | {"operands": tuple(x), "results": tuple(y)}
    known = eqn.replace(invars=list(x.values()), outvars=list(y.values()), params=params)
    return known, eqn, [name not in y for name in results], everything, residuals


pe.custom_partial_eval_rules[Dual.primitive] = _split
pe.partial_eval_jaxpr_custom_rules[Dual.primitive] = _split_under_checkpoint

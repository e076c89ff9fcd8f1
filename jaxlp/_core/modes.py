"""Gives forward mode and reverse mode each a fused pass.

JAX makes reverse mode by splitting up the jvp rule, so one rule has to serve both. Here that rule
binds `Dual`, which puts off the choice. If `Dual` reaches the compiler, this is forward mode. If
JAX splits it into what is known now and what is linear in the tangents, this is reverse mode.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, set_current_trace
from jax.interpreters import ad, mlir
from jax.interpreters import partial_eval as pe

from jaxlp._core.batch import Batch, Mapped
from jaxlp._core.operation import Function, Operation, by_name
from jaxlp._core.types import Arrays, Marker, Types, is_float, omit, pick

_TANGENTS = Marker("d:")


class TwoModes(Operation):
    """An operation with three ways to get its results and the tangents of the floats among them."""

    def separately(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        """With results that no tangent reaches. Any transformation can take this apart."""
        raise NotImplementedError

    def forward(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        """In one pass. This is only ever compiled, so it needs no rules."""
        return self.separately(x, dx)

    def reverse(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        """Like `separately`, but the results' pass leaves the transpose little to do."""
        return self.separately(x, dx)

    def jvp(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        return _TANGENTS.parted(Dual(self)(**_TANGENTS.joined(x, dx)))


@dataclasses.dataclass(frozen=True)
class Dual(Operation):
    """An operation's results and their tangents. Without tangents, it is that operation."""

    operation: TwoModes

    def result_types(self, types: Types) -> Types:
        x, dx = _TANGENTS.parted(types)
        y = self.operation.result_types(x)
        return _TANGENTS.joined(y, {name: t for name, t in y.items() if dx and is_float(t.dtype)})

    def lowering(self, ctx: mlir.LoweringRuleContext, platform: str | None, x: Types) -> Function:
        def forward(operands: Arrays) -> Arrays:
            x, dx = _TANGENTS.parted(operands)
            return _TANGENTS.joined(*self.operation.forward(x, dx)) if dx else self.operation(**x)

        return forward

    def _separately(self, operands: Arrays) -> Arrays:
        x, dx = _TANGENTS.parted(operands)
        return _TANGENTS.joined(*self.operation.separately(x, dx)) if dx else self.operation(**x)

    def jvp(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        y, dy = jax.jvp(lambda moved: self._separately(x | moved), (pick(x, dx),), (dx,))
        return y, {name: dy[name] for name in y if is_float(y[name].dtype)}

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        zeros = {name: ad.zeros_like_aval(type_) for name, type_ in linear.items()}
        pull = jax.linear_transpose(
            lambda dx: pick(self._separately(known | dx), cotangents), zeros
        )
        return pull(cotangents)[0]

    def batch(self, batch: Batch) -> Mapped:
        x_axes, dx_axes = _TANGENTS.parted(batch.axes)
        if not dx_axes.keys() <= x_axes.keys():  # As in `jacfwd`.
            return self._batch_separately(batch, only_tangents=not x_axes)
        x, dx = _TANGENTS.parted(batch.operands)
        unmapped = omit(x, x_axes)
        x, dx = _TANGENTS.parted(batch.along(0, shared=_TANGENTS.joined(unmapped, unmapped)))
        mapped = jax.vmap(
            lambda x: self.operation(**x), ({n: 0 if n in x_axes else None for n in x},)
        )
        y, dy = jax.jvp(lambda moved: mapped(x | moved), (pick(x, dx),), (dx,))
        return Mapped(_TANGENTS.joined(y, dy))

    def _batch_separately(self, batch: Batch, only_tangents: bool) -> Mapped:
        in_axes = {name: batch.axes.get(name) for name in batch.operands}
        out_axes = (None if only_tangents else 0, 0)
        mapped = jax.vmap(lambda x: _TANGENTS.parted(self._separately(x)), (in_axes,), out_axes)
        y, dy = mapped(batch.operands)
        return Mapped(_TANGENTS.joined(y, dy), unmapped=y if only_tangents else ())


def _split(trace: Any, *tracers: Any, **params: Any) -> Sequence[Any]:
    x, dx = _TANGENTS.parted(by_name(params["operands"], tracers))
    if not all(t.is_known() for t in x.values()) or all(t.is_known() for t in dx.values()):
        return trace.default_process_primitive(Dual.primitive, tracers, params)
    with set_current_trace(trace):
        found = _TANGENTS.joined(*params["operation"].operation.reverse(x, dx))
    return [found[name] for name in params["results"]]


def _split_under_checkpoint(
    _saveable: object, unknown: Sequence[bool], staged: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn, list[bool], list[bool], list[Var]]:
    """The results are computed now, and everything again later, when `_split` sees it."""
    pairs = zip(eqn.invars, staged, strict=True)
    residuals = [v for v, is_staged in pairs if not is_staged and isinstance(v, Var)]
    results = eqn.params["results"]
    everything = [True] * len(results)
    x_unknown, _ = _TANGENTS.parted(by_name(eqn.params["operands"], unknown))
    if any(x_unknown.values()):
        return None, eqn, everything, everything, residuals
    if not any(unknown):
        return eqn, eqn, [False] * len(results), everything, residuals
    x, _ = _TANGENTS.parted(by_name(eqn.params["operands"], eqn.invars))
    y, _ = _TANGENTS.parted(by_name(results, eqn.outvars))
    params = eqn.params | {"operands": tuple(x), "results": tuple(y)}
    known = eqn.replace(invars=list(x.values()), outvars=list(y.values()), params=params)
    return known, eqn, [name not in y for name in results], everything, residuals


pe.custom_partial_eval_rules[Dual.primitive] = _split
pe.partial_eval_jaxpr_custom_rules[Dual.primitive] = _split_under_checkpoint

"""Primitives whose calls carry their own rules."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax import Array
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import (
    ClosedJaxpr,
    JaxprEqn,
    Primitive,
    Var,
    set_current_trace,
)
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxlp._core.jax_internals.tracing import NO_MESH, Values

__all__ = ["Primitive"]


class Target(NamedTuple):
    """What a program is being compiled for.

    Attributes:
      platform: "cpu", "cuda", or None for any other.
      exported: the program may run on another machine.
      cards: the compute capability of each GPU, as far as they are known.
      manual_axes: those of an enclosing `shard_map`, or None outside one.
      is_partitioned: outside `shard_map`, whether XLA splits the program over a mesh.
    """

    platform: str | None
    exported: bool
    cards: Sequence[str]
    manual_axes: frozenset[Hashable] | None
    is_partitioned: bool


class Part(NamedTuple):
    """A call that takes another's place, with some of its operands and results."""

    rules: "Rules"
    operands: Values
    results: Values


class Rules(Protocol):
    """The one parameter of a call that matters. It is hashable."""

    @property
    def primitive(self) -> Primitive: ...
    def result_types(self, types: Values) -> Values: ...
    def lowering(self, target: Target, types: Values) -> Callable[[Values], Values]: ...
    def jvp(self, primals: Values, tangents: Values) -> tuple[Values, Values]: ...
    def transpose(self, known: Values, linear: Values, cotangents: Values) -> Values: ...
    def batch(
        self, values: Values, axes: Values, size: int, mesh_axis: Hashable
    ) -> tuple[Values, Values]: ...
    def split(self, values: Values, known: Values) -> Values | None: ...
    def known_part(self, operands: Values, known: Values, results: Values) -> Part | None: ...
    def pruned(self, operands: Values, results: Values, used: Values) -> Part | None: ...


def define(name: str, splits_under_checkpoint: bool) -> Primitive:
    """A primitive whose calls follow their `Rules`."""
    primitive = _runnable(name, _result_types)
    vars(primitive).update(is_high=lambda *_, high, **params: high, to_lojax=_in_low_types)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    pe.custom_partial_eval_rules[primitive] = _split
    pe.dce_rules[primitive] = _prune
    if splits_under_checkpoint:
        pe.partial_eval_jaxpr_custom_rules[primitive] = _split_under_checkpoint
    return primitive


def bind(rules: Rules, values: Values, result_types: Values, needs_devices: bool) -> Values:
    """`needs_devices` makes JAX hand the lowering its devices, and rules out an `AbstractMesh`."""
    high = any(type_.is_high for type_ in result_types)
    devices = _empty_partitioned_call() if needs_devices else None
    return rules.primitive.bind(*values, rules=rules, high=high, devices=devices)


def on_cuda_only(name: str, function: Callable[..., Values]) -> Callable[..., Values]:
    """Applies a function that keeps its arrays' types, but only in a program for CUDA."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(lambda *values: values)
    primitive.def_abstract_eval(lambda *types: types)
    mlir.register_lowering(primitive, lambda _, *values: values)
    mlir.register_lowering(primitive, mlir.lower_fun(function), platform="cuda")
    return primitive.bind


@functools.cache
def _empty_partitioned_call() -> ClosedJaxpr:
    """JAX looks for a `custom_partitioning` call anywhere in a program, even in a parameter."""
    nothing = custom_partitioning(lambda: ())
    nothing.def_partition(None)
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return jax.make_jaxpr(nothing)()


def _runnable(name: str, result_types: Callable[..., Values]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_evaluate, primitive))
    primitive.def_abstract_eval(result_types)
    for platform in (None, "cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
    return primitive


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, **params: Any) -> Callable[..., Values]:
    return jax.jit(functools.partial(primitive.bind, **params))


def _evaluate(primitive: Primitive, *values: Array, **params: Any) -> Values:
    with jax.disable_jit(False):
        return _jitted(primitive, **params)(*values)


def _result_types(*types: ShapedArray, rules: Rules, **_: Any) -> Values:
    return rules.result_types(types)


def _in_low_types(*values: Array, **params: Any) -> Values:
    """From jax 0.12 on, an `unreduced` type is "high": JAX compiles it as a stack of its terms."""
    types = _result_types(*map(jax.typeof, values), **params)
    stacks = _low_primitive().bind(*values, **params)
    return [type_.raise_val(stack) for type_, stack in zip(types, stacks, strict=True)]


@functools.cache
def _low_primitive() -> Primitive:
    def low_types(*types: ShapedArray, **params: Any) -> Values:
        return [low for high in _result_types(*types, **params) for low in high.lo_ty()]

    return _runnable("jaxlp_in_low_types", low_types)


def _target(platform: str | None, module: Any) -> Target:
    on_gpu = module.backend and module.backend.platform == "gpu"
    cards = [device.compute_capability for device in module.backend.devices()] if on_gpu else []
    context = module.axis_context
    manual = getattr(context, "manual_axes", None)
    partitioned = manual is None and context.num_devices > 1 and context.abstract_mesh is not None
    return Target(platform, module.lowering_parameters.for_export, cards, manual, partitioned)


def _lower(
    platform: str | None, ctx: Any, *values: Any, rules: Rules, high: bool, **_: Any
) -> Values:
    function = rules.lowering(_target(platform, ctx.module_context), ctx.avals_in)

    def run(*arrays: Any) -> Values:
        results = function(arrays)
        return [low for y in results for low in jax.typeof(y).lower_val(y)] if high else results

    kept_alive = ctx.module_context.keepalives
    earlier = len(kept_alive)
    lowered = mlir.lower_fun(run)(ctx, *values)
    kept_alive[earlier:] = map(_ForTheCompiler, kept_alive[earlier:])
    return lowered


@dataclasses.dataclass
class _ForTheCompiler:
    """Holds a partitioning callback, which JAX would fail to pickle with the executable."""

    callback: object

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()  # A compiled program does not need it.


def _nonzero(tangents: Values) -> Values:
    def is_zero(tangent: Any) -> bool:
        return isinstance(tangent, ad.Zero) or jax.typeof(tangent).dtype == jax.dtypes.float0

    return [None if is_zero(tangent) else jax.numpy.asarray(tangent) for tangent in tangents]


def _jvp(primals: Values, tangents: Values, *, rules: Rules, **_: Any) -> tuple[Values, Values]:
    results, found = rules.jvp(primals, _nonzero(tangents))
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results]
    return results, [zero if dy is None else dy for dy, zero in zip(found, zeros, strict=True)]


def _transpose(cotangents: Values, *values: Any, rules: Rules, **_: Any) -> Values:
    known = [None if ad.is_undefined_primal(x) else x for x in values]
    # JAX gives the types of their cotangents, and the same conversion leads back from those.
    linear = [x.aval.to_ct_aval() if ad.is_undefined_primal(x) else None for x in values]
    return rules.transpose(known, linear, _nonzero(cotangents))


def _batch(axis: Any, values: Values, axes: Values, *, rules: Rules, **_: Any) -> Any:
    return rules.batch(values, axes, axis.size, axis.explicit_mesh_axis)


def _split(trace: Any, *tracers: Any, **params: Any) -> Values:
    rules: Rules = params["rules"]
    found = None
    if not all(tracer.is_known() for tracer in tracers):
        with set_current_trace(trace):
            found = rules.split(tracers, [x if x.is_known() else None for x in tracers])
    return found or trace.default_process_primitive(rules.primitive, tracers, params)


def _split_under_checkpoint(
    _saveable: object, unknown: Sequence[bool], staged: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn, list[bool], list[bool], list[Var]]:
    """The known part is computed now, and everything again later, when `_split` sees it."""
    pairs = zip(eqn.invars, staged, strict=True)
    residuals = [v for v, is_staged in pairs if not is_staged and isinstance(v, Var)]
    now: JaxprEqn | None = eqn
    if any(unknown):
        known = [None if later else v for v, later in zip(eqn.invars, unknown, strict=True)]
        part = eqn.params["rules"].known_part(eqn.invars, known, eqn.outvars)
        now = part and _replaced(eqn, part)
    left_for_later = [now is None or v not in now.outvars for v in eqn.outvars]
    return now, eqn, left_for_later, [True] * len(eqn.outvars), residuals


def _prune(used: Sequence[bool], *more: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn: JaxprEqn = more[-1]  # From jax 0.12 on, another argument comes before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    wanted = [v if is_used else None for v, is_used in zip(eqn.outvars, used, strict=True)]
    places = range(len(eqn.invars))  # One variable may be two operands.
    part = eqn.params["rules"].pruned(places, eqn.outvars, wanted)
    if part is None:
        return [True] * len(places), eqn
    kept = part._replace(operands=[eqn.invars[place] for place in part.operands])
    return [place in part.operands for place in places], _replaced(eqn, kept)


def _replaced(eqn: JaxprEqn, part: Part) -> JaxprEqn:
    high = any(v.aval.is_high for v in part.results)
    return eqn.replace(
        primitive=part.rules.primitive,
        invars=list(part.operands),
        outvars=list(part.results),
        params=eqn.params | {"rules": part.rules, "high": high},
    )

"""A user's function.

It is traced where it is called, but runs on one device's part of one chunk. So it must not know of
any mesh.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax._src.interpreters.partial_eval import convert_constvars_jaxpr
from jax.core import ShapedArray, eval_jaxpr
from jax.extend.core import (
    ClosedJaxpr,
    Jaxpr,
    JaxprEqn,
    Literal,
    Primitive,
    Var,
    subjaxprs,
)
from jax.interpreters import ad, mlir
from jax.sharding import AbstractMesh

from jaxlp._core.jax_internals.tracing import NO_MESH, Values, is_eager, is_traced, unchecked


@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function, apart from the arrays that it closes over. Equal ones do the same."""

    key: Hashable = dataclasses.field(repr=False)
    jaxpr: Jaxpr = dataclasses.field(repr=False, compare=False)

    @classmethod
    def of(cls, function: Callable[..., Any], *types: Any) -> tuple["Program", Values, Any]:
        """Also returns what it closes over, and the types of its results."""

        def trace() -> tuple[ClosedJaxpr, Any]:
            # A new function each time, since JAX would not notice that a closure has changed.
            with _without_mesh():
                return jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*types)

        traced, results = trace()
        if on_a_mesh := [x for x in traced.consts if is_traced(x) and _has_mesh(x.aval)]:
            with _seen_without_mesh(on_a_mesh):
                traced, results = trace()
        # Rules for derivatives are new objects in each trace. An eager call does not use them.
        eager = is_eager()
        jaxpr = convert_constvars_jaxpr(traced.jaxpr)  # It might otherwise hold on to tracers.
        return cls((eager, _key(jaxpr, with_rules=not eager)), jaxpr), traced.consts, results

    def for_each(self, inputs: Values, is_mapped: Sequence[bool]) -> Values:
        """Maps it over the first axis of some inputs: what it closes over, and then its arguments.

        Floats may be wider than they were, and keys are their bits.
        """

        def run(*own: Array) -> Values:
            return eval_jaxpr(self.jaxpr, (), *map(_as_traced, own, self.jaxpr.invars))

        mesh = jax.typeof(inputs[-1]).sharding.mesh
        inputs = list(map(_moved_to, inputs))
        with _without_mesh():
            results = jax.vmap(run, [0 if mapped else None for mapped in is_mapped])(*inputs)
        return [_moved_to(y, mesh) for y in results]

    def steps(self) -> Iterator[tuple[str, list[ShapedArray]]]:
        """The name of each primitive that it runs, with the types of its results."""
        pending = [self.jaxpr]
        while pending:
            jaxpr = pending.pop()
            pending += subjaxprs(jaxpr)
            for eqn in jaxpr.eqns:
                types = [v.aval for v in eqn.outvars if isinstance(v.aval, ShapedArray)]
                yield eqn.primitive.name, types

    def unsupported_effects(self) -> list[str]:
        """Printing is fine, as long as it needs no order."""
        names = (type(effect).__name__ for effect in self.jaxpr.effects)
        return [name for name in names if name != "DebugEffect"]


@contextlib.contextmanager
def _without_mesh() -> Iterator[None]:
    with jax.sharding.use_abstract_mesh(NO_MESH), unchecked():
        yield


@contextlib.contextmanager
def _seen_without_mesh(tracers: Values) -> Iterator[None]:
    """A function reads the types of what it closes over from the tracers themselves."""
    types = [tracer.aval for tracer in tracers]
    try:
        for tracer in tracers:
            tracer.aval = _plain(tracer.aval)
        yield
    finally:
        for tracer, type_ in zip(tracers, types, strict=True):
            tracer.aval = type_


def _has_mesh(type_: Any) -> bool:
    return isinstance(type_, ShapedArray) and not type_.sharding.mesh.empty


def _plain(type_: ShapedArray, mesh: AbstractMesh = NO_MESH) -> ShapedArray:
    whole = jax.NamedSharding(mesh, jax.P(*[None] * type_.ndim))
    return ShapedArray(type_.shape, type_.dtype, type_.weak_type, sharding=whole)


def _key(jaxpr: Jaxpr, with_rules: bool) -> Hashable:
    variables = [*jaxpr.constvars, *jaxpr.invars, *(v for eqn in jaxpr.eqns for v in eqn.outvars)]
    places = {variable: place for place, variable in enumerate(variables)}

    def atom(v: Var | Literal) -> Hashable:
        return (v.aval, np.asarray(v.val).tobytes()) if isinstance(v, Literal) else places[v]

    def parameter(value: Any) -> Hashable:
        if type(value) is tuple:
            return tuple(map(parameter, value))
        if isinstance(value, Jaxpr | ClosedJaxpr) and not getattr(value, "consts", ()):
            opened: Any = getattr(value, "jaxpr", value)
            return _key(opened, with_rules)
        return value

    def step(eqn: JaxprEqn) -> Hashable:
        params = eqn.params
        if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call") and not with_rules:
            params = {"call_jaxpr": params["call_jaxpr"]}
        return eqn.primitive, eqn.ctx, *map(parameter, params.items()), *map(atom, eqn.invars)

    types = tuple(v.aval for v in variables)
    return len(jaxpr.constvars), types, *map(step, jaxpr.eqns), *map(atom, jaxpr.outvars)


def _as_traced(x: Array, variable: Any) -> Array:
    """Only a constant that was closed over can still have a mesh in its type."""
    dtype = variable.aval.dtype
    is_key = jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    x = jax.random.wrap_key_data(x, dtype=dtype) if is_key else x.astype(dtype)
    return _retyped(x, variable.aval) if _has_mesh(variable.aval) else x


def _moved_to(x: Array, mesh: AbstractMesh = NO_MESH) -> Array:
    return _retyped(x, _plain(jax.typeof(x), mesh))


def _retyped(x: Array, type_: Any) -> Array:
    """Changes only what its type says about a mesh."""
    return x if type_ == jax.typeof(x) else _retype.bind(x, type_=type_)


_retype = Primitive("jaxlp_retype")
vars(_retype).update(skip_canonicalization=True)
_retype.def_abstract_eval(lambda _, type_: type_)
mlir.register_lowering(_retype, lambda _, x, type_: [x])
ad.deflinear2(_retype, lambda cotangent, x, type_: [_retyped(cotangent, x.aval)])

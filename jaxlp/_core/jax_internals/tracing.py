"""Types, settings, and the transformations around a call."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax._src import config
from jax.core import ShapedArray, Tracer, max_dim, min_dim
from jax.extend.core import (
    Literal,
    take_current_trace,
)
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe
from jax.sharding import AbstractMesh

__all__ = ["ShapedArray", "max_dim", "min_dim"]

NO_MESH = AbstractMesh((), ())
Values = Sequence[Any]  # One for each operand or result. None stands for a zero, or an unknown.


# Types and settings.


def is_traced(value: object) -> bool:
    return isinstance(value, Tracer)


def zeros_of(type_: Any) -> Array:
    return ad.zeros_like_aval(type_)


def zero_tangent(primal: Array) -> object:
    """For a `custom_jvp` rule to return."""
    return jax.custom_derivatives.SymbolicZero(jax.typeof(primal).to_tangent_aval())


def gradient_spec(primal: Any) -> jax.P:
    """That of a type's cotangent, in which `reduced` and `unreduced` change places."""
    return primal.to_ct_aval().sharding.spec


def setting(name: str) -> Any:
    """The value of one of JAX's flags, or None if this release has no such flag."""
    return jax.config.values.get(name)


def output_types(function: Callable[[Any], Any], types: Any) -> Any:
    """Like `jax.eval_shape`, but its types keep all that they say about a mesh."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(types)
    return jax.tree.unflatten(jax.tree.structure(shapes), traced.out_avals)


def lowered_text(function: Callable[[Any], Any], types: Any, platform: str) -> str:
    """The whole program, with its constants, which JAX might otherwise pass as arguments."""
    parameters = mlir.LoweringParameters(hoist_constants_as_args=False)
    with jax.sharding.use_abstract_mesh(NO_MESH):
        traced = jax.jit(function).trace(types)
        return traced.lower(
            lowering_platforms=(platform,), _private_parameters=parameters
        ).as_text()


def unchecked() -> contextlib.AbstractContextManager[None]:
    """As inside a `shard_map` with `check_vma=False`."""
    return config._check_vma(False)


def mapped_first(array: Array, axis: int | None, size: int, mesh_axis: Hashable) -> Array:
    """With the axis of a `vmap` in front. An array that lacks it is broadcast."""
    return batching.bdim_at_front(array, axis, size, mesh_axis)


# The transformations around a call.


def _traces() -> Iterator[Any]:
    """From the innermost outwards."""
    with take_current_trace() as trace:
        pass
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def _is_staging(trace: Any) -> bool:
    return type(trace).__name__ == "DynamicJaxprTrace"


def is_eager() -> bool:
    return type(next(_traces())).__name__ == "EvalTrace"


def may_get_a_known_cotangent(x: Array) -> bool:
    """Whether a sum computed from `x` could get a cotangent that `is_one`, in a compiled program.

    Inside an inner `jit` or a loop, cotangents are arguments. And eager code would have nothing to
    remove a gradient that was found early and then not used.
    """
    is_transformed = is_traced(x) and not isinstance(x, pe.DynamicJaxprTracer)
    return is_transformed and any(map(_is_staging, _traces()))


def is_one(cotangent: Array) -> bool:
    """Whether it is known to be 1 when tracing, as the cotangent that `grad` starts from is."""
    if not is_traced(cotangent):
        return bool(jax.device_get(cotangent) == 1)
    made_by = getattr(cotangent, "parent", None)
    if made_by is not None and made_by.primitive.name == "reshard":  # On Explicit mesh axes.
        return is_one(*made_by.in_tracers)
    value = getattr(cotangent, "val", None)
    return isinstance(value, Literal) and bool(value.val == 1)


def is_in_a_loop() -> bool:
    """Whether the body of a `scan` is being traced, with no derivative taken inside it."""
    for trace in _traces():
        if type(trace).__name__ in ("LinearizeTrace", "JVPTrace"):
            return False
        if _is_staging(trace) and trace.frame.debug_info.traced_for in ("scan", "fori_loop"):
            return True
    return False

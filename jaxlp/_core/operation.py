"""JAX primitives with named operands and results."""

import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxlp._core.batch import Batch, Mapped
from jaxlp._core.specs import (
    NO_MESH,
    gradient_spec,
    mesh_of,
    plainly_typed,
    varying_axes,
    varying_over,
    with_spec,
)
from jaxlp._core.types import Arrays, Types, is_float, omit, pick

Function = Callable[[Arrays], Arrays]


class Operation:
    """Each subclass is a frozen dataclass and a primitive. Its fields are the static parameters.

    Calling one binds the primitive. An operand that is None is absent, and rules do not see it. Nor
    do they see or return tangents and cotangents that are zero.
    """

    primitive: ClassVar[Primitive]

    def __init_subclass__(cls) -> None:
        cls.primitive = _define("jaxlp" + re.sub("(?=[A-Z])", "_", cls.__name__).lower())

    def __call__(self, /, **operands: Array | None) -> Arrays:
        present = {name: x for name, x in operands.items() if x is not None}
        varying = varying_axes(*present.values())
        present = {name: varying_over(varying, _summed(x)) for name, x in present.items()}
        types = {name: jax.typeof(x) for name, x in present.items()}
        results = self.result_types(types)
        values = self.primitive.bind(
            *present.values(),
            operation=self,
            operands=tuple(present),
            results=tuple(results),
            high=any(type_.is_high for type_ in results.values()),
            devices=_request_for_devices(types),
        )
        return dict(zip(results, values, strict=True))

    def result_types(self, types: Types) -> Types:
        raise NotImplementedError

    def lowering(self, ctx: mlir.LoweringRuleContext, platform: str | None, x: Types) -> Function:
        """The JAX function that takes the operation's place in a compiled program."""
        raise NotImplementedError

    def jvp(self, x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
        """The results, and their tangents."""
        raise NotImplementedError

    def transpose(self, known: Arrays, linear: Types, cotangents: Arrays) -> Arrays:
        """The cotangents of the `linear` operands."""
        raise NotImplementedError

    def batch(self, batch: Batch) -> Mapped:
        raise NotImplementedError

    def pruned(self, used: Collection[str]) -> tuple["Operation", Collection[str]] | None:
        """A cheaper operation that has all the `used` results, and the operands that it keeps."""
        return None


def pull_back(function: Function, linear: Types, cotangents: Arrays) -> Arrays:
    """Applies the transpose of a linear function."""
    zeros = {name: ad.zeros_like_aval(type_) for name, type_ in linear.items()}
    (gradients,) = jax.linear_transpose(function, zeros)(cotangents)
    return gradients


def _summed(operand: Array) -> Array:
    return plainly_typed(operand) if jax.typeof(operand).sharding.spec.unreduced else operand


def _request_for_devices(types: Types) -> ClosedJaxpr | None:
    """A parameter that makes JAX hand the lowering its devices, which Auto mesh axes need.

    JAX does that for a program with a `custom_partitioning` call anywhere, even in a parameter. It
    rules out lowering for an `AbstractMesh`, so other meshes do not ask.
    """
    mesh = mesh_of(types)
    if mesh.empty or (mesh.auto_axes and not mesh.manual_axes):
        return _empty_partitioned_call()
    return None


@functools.cache
def _empty_partitioned_call() -> ClosedJaxpr:
    nothing = custom_partitioning(lambda: ())
    nothing.def_partition(None)
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return jax.make_jaxpr(nothing)()


# The rest turns JAX's lists into names and back. JAX does not give its rules' arguments types.


def _runnable(name: str, result_types: Callable[..., list[ShapedArray]]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_evaluate, primitive))
    primitive.def_abstract_eval(result_types)
    for platform in (None, "cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lower, platform), platform=platform)
    return primitive


def _define(name: str) -> Primitive:
    primitive = _runnable(name, _result_types)
    vars(primitive).update(is_high=lambda *_, high, **params: high, to_lojax=_in_low_types)
    ad.primitive_jvps[primitive] = _jvp
    ad.primitive_transposes[primitive] = _transpose
    batching.fancy_primitive_batchers[primitive] = _batch
    pe.dce_rules[primitive] = _prune
    return primitive


def by_name(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def _nonzero(names: Sequence[str], tangents: Sequence[Any]) -> Arrays:
    named = {n: t for n, t in by_name(names, tangents).items() if not isinstance(t, ad.Zero)}
    return {name: jnp.asarray(t) for name, t in named.items() if is_float(jax.typeof(t).dtype)}


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, **params: Any) -> Callable[..., list[Array]]:
    return jax.jit(functools.partial(primitive.bind, **params))


def _evaluate(primitive: Primitive, *values: Array, **params: Any) -> list[Array]:
    with jax.disable_jit(False):
        return _jitted(primitive, **params)(*values)


def _result_types(*types: ShapedArray, operation: Operation, **params: Any) -> list[ShapedArray]:
    found = operation.result_types(by_name(params["operands"], types))
    return [found[name] for name in params["results"]]


def _in_low_types(*values: Array, **params: Any) -> list[Array]:
    """From jax 0.12 on, an `unreduced` type is "high": JAX compiles it as a stack of its terms."""
    types = _result_types(*map(jax.typeof, values), **params)
    stacks = _low_primitive().bind(*values, **params)
    return [type_.raise_val(stack) for type_, stack in zip(types, stacks, strict=True)]


@functools.cache
def _low_primitive() -> Primitive:
    def low_types(*types: ShapedArray, **params: Any) -> list[Any]:
        return [low for high in _result_types(*types, **params) for low in high.lo_ty()]

    return _runnable("jaxlp_in_low_types", low_types)


def _lower(
    platform: str | None,
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    operation: Operation,
    **params: Any,
) -> Any:
    types = by_name(params["operands"], ctx.avals_in)
    function = operation.lowering(ctx, platform, types)
    mesh = mesh_of(types)

    def on_the_mesh(*arrays: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            found = function(by_name(params["operands"], arrays))
        results = [found[name] for name in params["results"]]
        if params["high"]:
            return [low for y in results for low in jax.typeof(y).lower_val(y)]
        return results

    kept_alive = ctx.module_context.keepalives
    earlier = len(kept_alive)
    lowered = mlir.lower_fun(on_the_mesh)(ctx, *values)
    kept_alive[earlier:] = map(_ForTheCompiler, kept_alive[earlier:])
    return lowered


@dataclasses.dataclass
class _ForTheCompiler:
    """Holds a partitioning callback, which JAX would fail to pickle with the executable."""

    callback: object

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()  # A compiled program does not need it.


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, operation: Operation, **params: Any
) -> tuple[list[Array], list[Any]]:
    x = by_name(params["operands"], primals)
    dx = _nonzero(params["operands"], tangents)
    y, dy = operation.jvp(x, dx) if dx else (operation(**x), {})
    zeros = {name: ad.Zero(jax.typeof(value).to_tangent_aval()) for name, value in y.items()}
    return [y[n] for n in params["results"]], [dy.get(n, zeros[n]) for n in params["results"]]


def _transpose(
    cotangents: Sequence[Any], *values: Any, operation: Operation, **params: Any
) -> list[Array | None]:
    x = by_name(params["operands"], values)
    # JAX gives the types of their cotangents, in which `reduced` and `unreduced` change places.
    linear = {name: y.aval.to_ct_aval() for name, y in x.items() if ad.is_undefined_primal(y)}
    given = _nonzero(params["results"], cotangents)
    found = operation.transpose(omit(x, linear), linear, given) if given else {}
    return [_typed_like(linear[n], found[n]) if n in linear and n in found else None for n in x]


def _typed_like(primal: ShapedArray, cotangent: Array) -> Array:
    return with_spec(cotangent.astype(primal.dtype), gradient_spec(primal))


def _batch(
    axis_data: Any,
    values: Sequence[Array],
    axes: Sequence[int | None],
    *,
    operation: Operation,
    **params: Any,
) -> tuple[list[Array], list[int | None]]:
    x = by_name(params["operands"], values)
    mapped = {n: axis for n, axis in by_name(params["operands"], axes).items() if axis is not None}
    if mapped:
        found = operation.batch(Batch(x, mapped, axis_data.size, axis_data.explicit_mesh_axis))
    else:
        found = Mapped(operation(**x), unmapped=params["results"])
    result_axes = [None if name in found.unmapped else found.axis for name in params["results"]]
    return [found.results[name] for name in params["results"]], result_axes


def _prune(used: Sequence[bool], *more: Any) -> tuple[list[bool], JaxprEqn | None]:
    eqn: JaxprEqn = more[-1]  # From jax 0.12 on, another argument comes before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    x = by_name(eqn.params["operands"], eqn.invars)
    y = by_name(eqn.params["results"], eqn.outvars)
    cheaper = eqn.params["operation"].pruned([n for n, use in zip(y, used, strict=True) if use])
    if cheaper is None:
        return [True] * len(x), eqn
    operation, operands = cheaper
    kept = {name: variable for name, variable in x.items() if name in operands}
    results = pick(y, operation.result_types({name: v.aval for name, v in kept.items()}))
    params = {"operation": operation, "operands": tuple(kept), "results": tuple(results)}
    return [name in kept for name in x], eqn.replace(
        primitive=operation.primitive,
        invars=list(kept.values()),
        outvars=list(results.values()),
        params=eqn.params | params,
    )

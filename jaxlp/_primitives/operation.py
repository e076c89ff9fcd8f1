"""A JAX primitive, made from a signature and a function that runs one shard."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlp import _types
from jaxlp._primitives import backends, partitioning
from jaxlp._primitives.signature import Shard, Signature, spec_for

Rule = Callable[..., Any]


class Operation:
    """Calling one binds its primitive. It always returns a list.

    Args:
      signature: from the operands' types and the parameters.
      run: computes the results from a `Shard`, its part of the operands, and the parameters.
    """

    def __init__(self, name: str, signature: Callable[..., Signature], run: partitioning.Run):
        self._signature, self._run = signature, run
        self._primitive = primitive = Primitive(f"jaxlp_{name}")
        primitive.multiple_results = True
        primitive.def_impl(self._evaluate)
        primitive.def_abstract_eval(_ignoring_devices(self._result_types))
        for platform in (None, "cpu", "cuda"):
            lower = _ignoring_devices(functools.partial(self._lower, platform))
            mlir.register_lowering(primitive, lower, platform=platform)

    def __call__(self, *operands: Array, **params: Any) -> list[Array]:
        axes = _types.varying_axes(*operands)
        devices = partitioning.devices_request([jax.typeof(x) for x in operands])
        varying = [_types.varying_over(axes, operand) for operand in operands]
        return self._primitive.bind(*varying, devices=devices, **params)

    def def_jvp(self, rule: Rule) -> None:
        ad.primitive_jvps[self._primitive] = _ignoring_devices(rule)

    def def_transpose(self, rule: Rule) -> None:
        """The rule returns a dict from operands' positions to their cotangents."""

        def transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
            found = rule(cotangents, *operands, **params)
            return [
                _typed_like(operand.aval, found[i])
                if i in found and ad.is_undefined_primal(operand)
                else None
                for i, operand in enumerate(operands)
            ]

        ad.primitive_transposes[self._primitive] = _ignoring_devices(transpose)

    def def_batching(self, rule: Rule) -> None:
        """The rule takes a `Batch`, and returns the results and the mapped axis that they share."""

        def batch(axis_data: Any, operands: Any, dims: Any, **params: Any) -> Any:
            if all(dim is None for dim in dims):
                results, dim = self(*operands, **params), None
            else:
                results, dim = rule(Batch(axis_data, operands, dims), **params)
            return results, [dim] * len(results)

        batching.fancy_primitive_batchers[self._primitive] = _ignoring_devices(batch)

    def _evaluate(self, *operands: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return _jitted(self._primitive, **params)(*operands)

    def _result_types(self, *types: ShapedArray, **params: Any) -> list[ShapedArray]:
        signature, mesh = self._signature(*types, **params), partitioning.mesh_of(types)
        split = partitioning.explicit_split(signature, types)
        return [
            types[0].update(
                shape=shape,
                dtype=np.dtype(dtype),
                sharding=jax.NamedSharding(mesh, spec_for(names, split)),
                weak_type=False,
            )
            for shape, dtype, names in signature.results
        ]

    def _lower(self, platform: str | None, ctx: Any, *values: Any, **params: Any) -> Any:
        kernels = {"cpu": backends.cpu, "cuda": backends.cuda, None: None}[platform]
        if platform == "cuda" and kernels is None:
            partitioning.warn_once(
                "jaxlp was built without its CUDA kernels, so it runs the slower jaxlp.reference "
                "on this GPU. To build them, run this in its source folder: "
                + backends.REBUILD_WITH_CUDA
            )
        signature = self._signature(*ctx.avals_in, **params)
        portable = ctx.module_context.lowering_parameters.for_export
        whole = Shard(kernels, platform, portable, signature.sizes(ctx.avals_in))
        return partitioning.lower(
            ctx, values, functools.partial(self._run, **params), signature, whole
        )


class Batch:
    """The operands of one call under `vmap`."""

    def __init__(self, axis_data: Any, operands: Sequence[Array], dims: Sequence[int | None]):
        self._axis_data, self.operands, self._dims = axis_data, operands, dims

    def is_mapped(self, index: int) -> bool:
        return self._dims[index] is not None

    def ndim(self, index: int) -> int:
        """Without the mapped axis."""
        return self.operands[index].ndim - self.is_mapped(index)

    def along(self, axis: int, shared: Sequence[int] = ()) -> list[Array]:
        """The operands, with the mapped axis moved to `axis` or added there, unless `shared`."""
        size, mesh_axis = self._axis_data.size, self._axis_data.explicit_mesh_axis
        return [
            x
            if i in shared
            else jax.numpy.moveaxis(
                batching.bdim_at_front(x, dim, size, mesh_axis=mesh_axis), 0, axis
            )
            for i, (x, dim) in enumerate(zip(self.operands, self._dims, strict=True))
        ]


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def zero_like(primal: Array) -> Any:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, **params: Any) -> Rule:
    return jax.jit(functools.partial(primitive.bind, **params))


def _ignoring_devices(rule: Rule) -> Rule:
    return lambda *args, devices, **params: rule(*args, **params)


def _typed_like(primal: ShapedArray, cotangent: Array) -> Array:
    cotangent = cotangent.astype(primal.dtype)
    if jax.typeof(cotangent).sharding.spec == primal.sharding.spec:
        return cotangent
    return _types.resharded(cotangent, primal.sharding.spec)

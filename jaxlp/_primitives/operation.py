"""A JAX primitive, made from a signature and a function that runs one shard."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlp import _types
from jaxlp._primitives import backends, partitioning
from jaxlp._primitives.signature import Shard, Signature, spec_for

Rule = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class _Empties:
    """The position, shape and dtype of each empty operand, which the primitive does not take.

    Otherwise they would become residuals, and one that enters a `shard_map` can crash XLA.
    """

    types: tuple[tuple[int, tuple[Any, ...], Any], ...]

    @classmethod
    def among(cls, operands: Sequence[Array]) -> "_Empties":
        types = tuple((i, x.shape, x.dtype) for i, x in enumerate(operands) if 0 in x.shape)
        return cls(types[len(types) == len(operands) :])  # A primitive needs one operand.

    def drop(self, values: Sequence[Any]) -> list[Any]:
        positions = {i for i, _, _ in self.types}
        return [x for i, x in enumerate(values) if i not in positions]

    def fill(self, present: Sequence[Any], make: Rule = jnp.zeros) -> list[Any]:
        values = list(present)
        for i, shape, dtype in self.types:
            values.insert(i, make(shape, dtype))
        return values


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
        primitive.def_abstract_eval(self._result_types)
        for platform in (None, "cpu", "cuda"):
            mlir.register_lowering(
                primitive, functools.partial(self._lower, platform), platform=platform
            )

    def __call__(self, *operands: Array, **params: Any) -> list[Array]:
        axes, empties = _types.varying_axes(*operands), _Empties.among(operands)
        present = [_types.varying_over(axes, x) for x in empties.drop(operands)]
        devices = partitioning.devices_request([jax.typeof(x) for x in operands])
        return self._primitive.bind(*present, empties=empties, devices=devices, **params)

    def def_jvp(self, rule: Rule) -> None:
        def jvp(
            primals: Any, tangents: Any, *, empties: _Empties, devices: Any, **params: Any
        ) -> Any:
            zeros = empties.fill(tangents, lambda *type_: zero_like(jnp.zeros(*type_)))
            return rule(empties.fill(primals), zeros, **params)

        ad.primitive_jvps[self._primitive] = jvp

    def def_transpose(self, rule: Rule) -> None:
        """The rule returns a dict from operands' positions to their cotangents."""

        def transpose(
            cotangents: Any, *present: Any, empties: _Empties, devices: Any, **params: Any
        ) -> list[Any]:
            operands = empties.fill(present)
            found = rule(cotangents, *operands, **params)
            return empties.drop(
                [
                    _typed_like(x.aval, found[i])
                    if i in found and ad.is_undefined_primal(x)
                    else None
                    for i, x in enumerate(operands)
                ]
            )

        ad.primitive_transposes[self._primitive] = transpose

    def def_batching(self, rule: Rule) -> None:
        """The rule takes a `Batch`, and returns the results and the mapped axis that they share."""

        def batch(
            axis_data: Any,
            present: Any,
            dims: Any,
            *,
            empties: _Empties,
            devices: Any,
            **params: Any,
        ) -> Any:
            operands, dims = empties.fill(present), empties.fill(dims, lambda *_: None)
            if all(dim is None for dim in dims):
                results, dim = self(*operands, **params), None
            else:
                results, dim = rule(Batch(axis_data, operands, dims), **params)
            return results, [dim] * len(results)

        batching.fancy_primitive_batchers[self._primitive] = batch

    def _evaluate(self, *operands: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return _jitted(self._primitive, **params)(*operands)

    def _result_types(
        self, *present: ShapedArray, empties: _Empties, devices: Any, **params: Any
    ) -> list[ShapedArray]:
        types = empties.fill(present, ShapedArray)
        signature, mesh = self._signature(*types, **params), partitioning.mesh_of(types)
        split = partitioning.explicit_split(signature, types)
        return [
            present[0].update(
                shape=shape,
                dtype=np.dtype(dtype),
                sharding=jax.NamedSharding(mesh, spec_for(names, split)),
                weak_type=False,
            )
            for shape, dtype, names in signature.results
        ]

    def _lower(
        self,
        platform: str | None,
        ctx: Any,
        *values: Any,
        empties: _Empties,
        devices: Any,
        **params: Any,
    ) -> Any:
        kernels = {"cpu": backends.cpu, "cuda": backends.cuda, None: None}[platform]
        if platform == "cuda" and kernels is None:
            partitioning.warn_once(
                "jaxlp was built without its CUDA kernels, so it runs the slower jaxlp.reference "
                "on this GPU. To build them, run this in its source folder: "
                + backends.REBUILD_WITH_CUDA
            )
        types = empties.fill(ctx.avals_in, ShapedArray)
        signature = self._signature(*types, **params)
        portable = ctx.module_context.lowering_parameters.for_export

        def run(shard: Shard, *present: Array) -> Sequence[Array]:
            parts = [
                (i, tuple(shard.shape(shape, signature.operands[i])), dtype)
                for i, shape, dtype in empties.types
            ]
            return self._run(shard, *_Empties(tuple(parts)).fill(present), **params)

        bound = dataclasses.replace(signature, operands=empties.drop(signature.operands))
        return partitioning.lower(
            ctx, values, run, bound, Shard(kernels, platform, portable, signature.sizes(types))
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
            else jnp.moveaxis(batching.bdim_at_front(x, dim, size, mesh_axis=mesh_axis), 0, axis)
            for i, (x, dim) in enumerate(zip(self.operands, self._dims, strict=True))
        ]


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def zero_like(primal: Array) -> Any:
    return ad.Zero(jax.typeof(primal).to_tangent_aval())


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, **params: Any) -> Rule:
    return jax.jit(functools.partial(primitive.bind, **params))


def _typed_like(primal: ShapedArray, cotangent: Array) -> Array:
    cotangent = cotangent.astype(primal.dtype)
    if jax.typeof(cotangent).sharding.spec == primal.sharding.spec:
        return cotangent
    return _types.resharded(cotangent, primal.sharding.spec)

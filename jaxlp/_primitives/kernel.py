"""What the primitives have in common: evaluation, lowering, and the types of their operands."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import PartitionSpec

from jaxlp._primitives import backends


class Call(NamedTuple):
    """What a custom call needs beside its operands and results. See cc/ffi/decode.h."""

    attributes: dict[str, Any]
    scratch: Sequence[ShapedArray] = ()


def define(
    target: str,
    *,
    result_types: Callable[..., Sequence[ShapedArray]],
    call: Callable[..., Call],
    dense: Callable[..., Sequence[jax.Array]],
) -> Primitive:
    """Makes a primitive that runs the custom call `target`.

    Each function takes the primitive's operands, or their types, and its parameters. `dense` is
    the same operation in `jax.numpy`, for platforms without kernels.
    """
    primitive = Primitive(target)
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_types)

    @functools.lru_cache(maxsize=256)
    def compiled(**params: Any) -> Callable[..., Any]:
        return jax.jit(functools.partial(primitive.bind, **params))

    @primitive.def_impl
    def evaluate(*operands: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return compiled(**params)(*operands)

    def lower_kernel(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        attributes, scratch = call(*ctx.avals_in, **params)
        with_scratch = ctx.replace(avals_out=[*ctx.avals_out, *scratch])
        results = jax.ffi.ffi_lowering(target)(with_scratch, *operands, **attributes)
        return list(results)[: len(ctx.avals_out)]

    lower_dense = mlir.lower_fun(dense)

    def lower_cuda(*args: Any, **params: Any) -> Any:
        if backends.cuda is None:
            _warn_no_cuda_kernels()
            return lower_dense(*args, **params)
        return lower_kernel(*args, **params)

    mlir.register_lowering(primitive, lower_dense)
    mlir.register_lowering(primitive, lower_kernel, platform="cpu")
    mlir.register_lowering(primitive, lower_cuda, platform="cuda")
    return primitive


@functools.cache
def _warn_no_cuda_kernels() -> None:
    warnings.warn(
        "jaxlp was built without its CUDA kernels, so it runs the slower jaxlp.reference on this "
        f"GPU. To build them, run this in jaxlp's source folder: {backends.REBUILD_WITH_CUDA}",
        RuntimeWarning,
        stacklevel=2,
    )


def vary_together(*operands: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, marks each operand as varying over the mesh axes that any of them does.

    The transpose of this is the `psum` that a replicated operand's gradient needs.
    """
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    union = frozenset().union(*varying)
    return [
        jax.lax.pcast(operand, tuple(sorted(union - own, key=str)), to="varying")
        if own != union
        else operand
        for operand, own in zip(operands, varying, strict=True)
    ]


def array_type(like: ShapedArray, shape: Sequence[Any], dtype: Any, spec: Sequence[Any]) -> Any:
    """The type of an array on the same mesh as `like`, whose axes are sharded as `spec` says."""
    sharding = like.sharding.update(spec=PartitionSpec(*spec))
    return like.update(shape=tuple(shape), dtype=dtype, sharding=sharding, weak_type=False)


def sharded_like(primal: ShapedArray, cotangent: jax.Array) -> jax.Array:
    if jax.typeof(cotangent).sharding.spec == primal.sharding.spec:
        return cotangent
    return jax.sharding.reshard(cotangent, primal.sharding)


def batch_first(axis_data: Any, operand: jax.Array, dim: int | None) -> jax.Array:
    """Moves the mapped axis to the front, or adds it there."""
    return batching.bdim_at_front(
        operand, dim, axis_data.size, mesh_axis=axis_data.explicit_mesh_axis
    )

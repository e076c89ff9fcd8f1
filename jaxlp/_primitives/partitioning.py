"""Runs an operation shard by shard. XLA would all-gather the operands of a bare custom call.

| Mesh                          | Route                                            |
|-------------------------------|--------------------------------------------------|
| one device, or inside Manual  | the operation as it is                           |
| Explicit axes                 | `shard_map`, with specs from the operands' types |
| Auto axes                     | `custom_partitioning`, with the specs XLA chose  |
| Auto under Manual, or export  | `jax.numpy`, which XLA partitions; warns         |
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir

from jaxlp._primitives.signature import Names, Shard, Signature, spec_for

Run = Callable[..., Sequence[Array]]  # Takes a `Shard`, then the operands.

_NO_MESH = jax.sharding.AbstractMesh((), ())


def mesh_of(types: Sequence[Any]) -> Any:
    meshes = (jax.sharding.get_abstract_mesh(), *(t.sharding.mesh for t in types))
    return next((mesh for mesh in meshes if not mesh.empty), _NO_MESH)


def explicit_split(signature: Signature, types: Sequence[Any]) -> dict[str, Any]:
    specs = [tuple(t.sharding.spec) for t in types]
    return signature.split(specs, mesh_of(types), signature.sizes(types))


def devices_request(types: Sequence[Any]) -> Any:
    """A parameter that makes JAX hand the lowering its devices, if the Auto route may be taken.

    JAX does that for a program with a `custom_partitioning` call anywhere, even in a parameter. It
    rules out lowering for an `AbstractMesh`, so the other routes do not ask.
    """
    mesh = mesh_of(types)
    return (
        _empty_partitioned_call()
        if mesh.empty or (mesh.auto_axes and not mesh.manual_axes)
        else None
    )


@functools.cache
def _empty_partitioned_call() -> Any:
    nothing = custom_partitioning(lambda: ())
    nothing.def_partition(None)
    with jax.sharding.use_abstract_mesh(_NO_MESH):
        return jax.make_jaxpr(nothing)()


def lower(
    ctx: mlir.LoweringRuleContext, values: Any, run: Run, signature: Signature, whole: Shard
) -> Any:
    context: Any = ctx.module_context.axis_context
    types: Sequence[Any] = ctx.avals_in
    mesh = mesh_of(types)
    in_manual = hasattr(context, "manual_axes")
    manual = context.manual_axes if in_manual else ()
    open_axes = {name for name, size in mesh.shape.items() if size > 1 and name not in manual}

    route: Run
    if open_axes and all(t.size == 0 for t in types):  # XLA cannot split a call with no data.
        route = functools.partial(run, dataclasses.replace(whole, kernels=None))
    elif open_axes and open_axes <= set(mesh.explicit_axes):
        route = _explicit(run, signature, whole, types)
    elif in_manual and open_axes:
        route = _without_kernels(run, whole, "inside a shard_map that leaves Auto axes")
    elif in_manual or context.num_devices == 1 or context.abstract_mesh is None:
        route = functools.partial(run, whole)
    elif whole.portable:
        route = _without_kernels(run, whole, "when exported for a mesh with Auto axes")
    else:
        route = _auto(run, signature, whole)

    def on_the_mesh(*operands: Array) -> Sequence[Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            return route(*operands)

    return mlir.lower_fun(on_the_mesh)(ctx, *values)


def _explicit(run: Run, signature: Signature, whole: Shard, types: Sequence[Any]) -> Run:
    split, mesh = explicit_split(signature, types), mesh_of(types)
    in_specs = tuple(spec_for(names, split) for names in signature.operands)
    per_shard = jax.shard_map(
        lambda *operands: list(run(dataclasses.replace(whole, split=split), *operands)),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=[spec_for(result.names, split) for result in signature.results],
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    return lambda *operands: per_shard(*jax.sharding.reshard(operands, in_specs))


def _auto(run: Run, signature: Signature, whole: Shard) -> Run:
    def partition(mesh: Any, operands: Any, results: Any) -> Any:
        specs = [tuple(x.sharding.spec) for x in (*operands, *results)]
        split = signature.split(specs, mesh, whole.sizes)
        moves = [
            _move(names, spec, split, signature, mesh, whole)
            for names, spec in zip(signature.arrays, specs, strict=True)
        ]
        shardings = [
            jax.NamedSharding(mesh, jax.P(*spec) if move else spec_for(names, split))
            for names, spec, move in zip(signature.arrays, specs, moves, strict=True)
        ]
        count = len(operands)

        def exchanged(array: Array, move: Any, back: bool) -> Array:
            if not move:
                return array
            axes, *dimensions = move
            return jax.lax.all_to_all(array, axes, *dimensions[:: -1 if back else 1], tiled=True)

        def per_shard(*operands: Array) -> list[Array]:
            with jax.sharding.use_abstract_mesh(_NO_MESH):
                inputs = map(functools.partial(exchanged, back=False), operands, moves)
                results = run(dataclasses.replace(whole, split=split), *inputs)
                return list(map(functools.partial(exchanged, back=True), results, moves[count:]))

        return mesh, per_shard, shardings[count:], tuple(shardings[:count])

    # Only the types of this function's results are used.
    partitioned = custom_partitioning(
        lambda *_: [jax.numpy.zeros(result.shape, result.dtype) for result in signature.results]
    )
    arrays = [
        " ".join(name or f"whole{i}_{j}" for j, name in enumerate(names))
        for i, names in enumerate(signature.arrays)
    ]
    count = len(signature.operands)
    rule = f"{', '.join(arrays[:count])} -> {', '.join(arrays[count:])}"
    partitioned.def_partition(partition, sharding_rule=rule)
    return partitioned


def _move(
    names: Names, spec: Any, split: Any, signature: Signature, mesh: Any, whole: Shard
) -> Any:
    """Arguments for the `all_to_all` that makes one of the signature's moves on this array, if any.

    Left to itself, XLA may gather the whole array instead.
    """
    for source, target in signature.moves.items():
        axes = split.get(target, ())
        parts = math.prod(mesh.shape[axis] for axis in axes)
        before = spec_for(names, {**split, source: axes, target: ()})
        even = whole.sizes[source] % parts == 0 == whole.sizes[target] % parts
        if axes and even and {source, target} <= set(names) and jax.P(*spec) == before:
            return axes, names.index(target), names.index(source)
    return None


def _without_kernels(run: Run, whole: Shard, where: str) -> Run:
    warn_once(f"jaxlp cannot run its kernels {where}, so it runs the slower jaxlp.reference.")
    return functools.partial(run, dataclasses.replace(whole, kernels=None))


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)

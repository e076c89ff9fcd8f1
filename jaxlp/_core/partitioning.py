"""Runs an operation shard by shard. XLA would all-gather the operands of a bare custom call.

| Mesh                         | Route                                            |
|------------------------------|--------------------------------------------------|
| one device, or inside Manual | the operation as it is                           |
| Explicit axes                | `shard_map`, with specs from the operands' types |
| Auto axes                    | `custom_partitioning`, with the specs XLA chose  |
| Auto, where that cannot run  | `jax.numpy`, which XLA partitions                |
"""

import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import Mesh

from jaxlp._core import backends
from jaxlp._core.layout import Placement
from jaxlp._core.operation import Function, Operation, by_name
from jaxlp._core.per_shard import PerShard
from jaxlp._core.signature import Axes, Layout, Shard, Signature
from jaxlp._core.specs import NO_MESH, mesh_of, plainly_typed, varying_axes, with_spec
from jaxlp._core.types import F64, Arrays, Types


class ShardedOperation(Operation):
    """An operation whose types and sharding follow from a signature."""

    def signature(self, x: Types) -> Signature:
        raise NotImplementedError

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        """One shard's results, from its part of the operands."""
        raise NotImplementedError

    def result_types(self, types: Types) -> Types:
        placement = Placement.of_types(self.signature(types), types)
        any_operand = next(iter(types.values()))  # They all vary over the same mesh axes.
        return {
            name: any_operand.update(
                shape=placement.shape(result.axes),
                dtype=result.dtype,
                sharding=jax.NamedSharding(placement.mesh, placement.results[name]),
                weak_type=False,
            )
            for name, result in placement.signature.results.items()
        }

    def lowering(self, ctx: mlir.LoweringRuleContext, platform: str | None, x: Types) -> Function:
        signature = self.signature(x)
        dtypes = [type_.dtype for type_ in x.values()]
        dtypes += [result.dtype for result in signature.results.values()]
        kernels = None if F64 in dtypes else _kernels_for(platform, ctx)
        exported = ctx.module_context.lowering_parameters.for_export
        call = _Call(self, signature, x, Shard(kernels, platform, exported, signature.sizes(x)))
        route = _choose_route(call, ctx.module_context.axis_context)
        specs = Placement.of_types(signature, x).results

        def run(operands: Arrays) -> Arrays:
            plain = {name: plainly_typed(operands[name]) for name in call.operands}
            found = route(call, plain)
            return {name: with_spec(array, specs[name]) for name, array in found.items()}

        return run


@dataclasses.dataclass(frozen=True)
class _Call:
    operation: ShardedOperation
    signature: Signature
    types: Types
    whole: Shard

    @property
    def operands(self) -> dict[str, Axes]:
        """Not the empty ones: one that enters a `shard_map` can crash XLA."""
        listed = self.signature.operands.items()
        return {n: axes for n, axes in listed if n in self.types and 0 not in self.types[n].shape}

    @property
    def results(self) -> dict[str, Axes]:
        return {name: result.axes for name, result in self.signature.results.items()}

    def run(self, layout: Layout, operands: Arrays) -> Arrays:
        """One device's results, or its terms of them."""
        dtypes = {name: result.dtype_in(layout) for name, result in self.signature.results.items()}
        shard = dataclasses.replace(self.whole, layout=layout, dtypes=dtypes)
        empty = {
            name: jnp.zeros(shard.shape(self.signature.operands[name]), type_.dtype)
            for name, type_ in self.types.items()
            if name not in operands
        }
        found = self.operation.run(shard, operands | empty)
        return {name: found[name].astype(dtype) for name, dtype in dtypes.items()}


def _kernels_for(platform: str | None, ctx: mlir.LoweringRuleContext) -> ModuleType | None:
    if platform != "cuda":
        return backends.cpu if platform == "cpu" else None
    rebuild = "To build them, run this in its source folder: " + backends.REBUILD_WITH_CUDA
    if backends.cuda is None:
        warn_once(f"on this GPU, since it was built without them. {rebuild}")
        return None
    backend = ctx.module_context.backend
    for device in backend.devices() if backend and backend.platform == "gpu" else ():
        if not backends.has_code_for(backends.cuda.variant, device.compute_capability):
            warn_once(
                f"on a card of compute capability {device.compute_capability}, since they were "
                f"built for {backends.cuda.variant}"
            )
            return None
    return backends.cuda


@functools.cache
def warn_once(where: str) -> None:
    message = f"jaxlp runs slower jax.numpy code. It cannot run its kernels {where}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _choose_route(call: _Call, context: Any) -> Callable[[_Call, Arrays], Arrays]:
    mesh = mesh_of(call.types)
    in_manual = hasattr(context, "manual_axes")
    manual = context.manual_axes if in_manual else ()
    open_axes = {name for name, size in mesh.shape.items() if size > 1 and name not in manual}

    if open_axes and not call.operands:  # XLA cannot split a call with no data.
        return _left_to_xla
    if open_axes and open_axes <= set(mesh.explicit_axes):
        return _explicit
    if in_manual and not open_axes:
        return _direct
    if not in_manual and (context.num_devices == 1 or context.abstract_mesh is None):
        return _direct

    if call.whole.platform is None:  # TPUs do not compile `custom_partitioning`.
        return _left_to_xla
    if in_manual:
        # The callback is told how many parts an array has there, but not on which mesh axes.
        auto = ", ".join(repr(name) for name in mesh.auto_axes if name in open_axes)
        obstacle = f"inside a shard_map that leaves Auto axes open ({auto})"
        remedy = "Make those axes Explicit, or add them to its axis_names."
    elif call.whole.exported:
        obstacle = "when exported for a mesh with Auto axes"
        remedy = "Make the axes Explicit."
    elif not jax.config.values.get("jax_use_shardy_partitioner", True):
        obstacle = "on Auto mesh axes with the Shardy partitioner turned off"
        remedy = "Turn it on, or make the axes Explicit."
    else:
        return _auto
    if call.whole.kernels:
        warn_once(f"{obstacle}, so XLA partitions that code by itself. {remedy}")
    return _left_to_xla


def _direct(call: _Call, operands: Arrays) -> Arrays:
    return call.run({}, operands)


def _left_to_xla(call: _Call, operands: Arrays) -> Arrays:
    whole = dataclasses.replace(call.whole, kernels=None)
    return _direct(dataclasses.replace(call, whole=whole), operands)


def _explicit(call: _Call, operands: Arrays) -> Arrays:
    placement = Placement.of_types(call.signature, call.types)
    program = PerShard(placement, call.operands, call.run)
    per_shard = jax.shard_map(
        lambda parts: program(jax.tree.map(_not_varying, parts)),
        mesh=placement.mesh,
        in_specs=(program.operand_specs,),
        out_specs=program.result_specs,
        axis_names=set(placement.mesh.axis_names) - set(placement.mesh.manual_axes),
        check_vma=False,
    )
    return per_shard(jax.sharding.reshard(operands, program.operand_specs))


def _not_varying(array: Array) -> Array:
    """Drops the varying axes that an enclosing `shard_map` put in the array's type.

    Without `check_vma` every operation drops them, so the array's type and its gradient's would
    differ. A slice of the whole array is an operation that does nothing else.
    """
    return jax.lax.slice(array, (0,) * array.ndim, array.shape) if varying_axes(array) else array


def _auto(call: _Call, operands: Arrays) -> Arrays:
    types = call.operation.result_types(call.types).values()
    # Only the types of this function's results are used.
    partitioned = custom_partitioning(lambda *_: [jnp.zeros(t.shape, t.dtype) for t in types])
    partitioned.def_partition(functools.partial(_partition, call), sharding_rule=_rule(call))
    # What runs is known only to a Python callback. The persistent cache needs it in the program,
    # or it would return the executable of another call with the same types.
    description = repr((call.operation, list(call.types), backends.build_digest()))
    with set_xla_metadata(jaxlp=hashlib.sha256(description.encode()).hexdigest()):
        return by_name(list(call.results), partitioned(*operands.values()))


def _rule(call: _Call) -> str:
    """In Shardy's notation, where an axis with a name of its own follows no other."""

    def listed(side: str, arrays: dict[str, Axes]) -> str:
        return ", ".join(
            " ".join(f"{axis}_{side}{i}" if axis in call.signature.whole else axis for axis in axes)
            for i, axes in enumerate(arrays.values())
        )

    return f"{listed('operand', call.operands)} -> {listed('result', call.results)}"


def _partition(
    call: _Call,
    mesh: Mesh,
    operand_types: Sequence[jax.ShapeDtypeStruct],
    result_types: Sequence[jax.ShapeDtypeStruct],
) -> tuple[Mesh, Callable[..., list[Array]], object, object]:
    operands = by_name(list(call.operands), [type_.sharding.spec for type_ in operand_types])
    results = by_name(list(call.results), [type_.sharding.spec for type_ in result_types])
    placement = Placement(call.signature, call.types, mesh, operands, results)
    program = PerShard(placement, call.operands, call.run)

    def per_shard(*arrays: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(NO_MESH):
            found = program(by_name(list(operands), arrays))
        return [found[name] for name in results]

    operand_shardings = tuple(jax.NamedSharding(mesh, program.operand_specs[n]) for n in operands)
    result_shardings = [jax.NamedSharding(mesh, program.result_specs[n]) for n in results]
    return mesh, per_shard, result_shardings, operand_shardings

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
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import Mesh

from jaxlp._core import backends
from jaxlp._core.jax_internals.primitives import Target
from jaxlp._core.jax_internals.tracing import NO_MESH, lowered_text, setting, unchecked
from jaxlp._core.operation.base import Operation, Structure, X, Y
from jaxlp._core.records import named
from jaxlp._core.sharding.blocks import with_own_blocks
from jaxlp._core.sharding.layout import Placement
from jaxlp._core.sharding.per_shard import PerShard
from jaxlp._core.sharding.signature import Axes, Layout, Shard, Signature
from jaxlp._core.sharding.specs import (
    mesh_of,
    open_axes,
    plainly_typed,
    varying_axes,
    varying_over,
    with_spec,
)
from jaxlp._core.types import F64, Arrays, Types


class ShardedOperation(Operation[X, Y]):
    """An operation whose types and sharding follow from a signature."""

    def signature(self, types: X) -> Signature:
        raise NotImplementedError

    def run(self, shard: Shard, x: X) -> Y:
        """One shard's results, from its part of the operands."""
        raise NotImplementedError

    @property
    def runs_users_code(self) -> bool:
        """Whether it runs code that neither its `repr` nor jaxlp's source describes."""
        return False

    def result_types(self, types: X) -> Y:
        signature = self.signature(types)
        placement = Placement.of_types(signature, named(types))
        any_operand, *_ = jax.tree.leaves(types)  # They all vary over the same mesh axes.
        found = {
            name: any_operand.update(
                shape=placement.shape(result.axes),
                dtype=result.dtype,
                sharding=jax.NamedSharding(placement.mesh, placement.results[name]),
                weak_type=False,
            )
            for name, result in signature.results.items()
        }
        return signature.as_returned(found)

    def lowering(self, target: Target, types: X) -> Callable[[X], Y]:
        signature = self.signature(types)
        by_name = named(types)
        dtypes = [array.dtype for array in (*by_name.values(), *signature.results.values())]
        kernels = None if F64 in dtypes else _kernels_for(target)
        whole = Shard(kernels, target.platform, target.exported, signature.sizes(by_name))
        call = _Call(self, signature, Structure.of(types), by_name, whole)
        route = _choose_route(call, target)
        specs = Placement.of_types(signature, by_name).results

        def run(x: X) -> Y:
            operands = named(x)
            found = route(call, {name: plainly_typed(operands[name]) for name in call.operands})
            return signature.as_returned({n: with_spec(y, specs[n]) for n, y in found.items()})

        return run


@dataclasses.dataclass(frozen=True)
class _Call:
    operation: ShardedOperation[Any, Any]
    signature: Signature
    structure: Structure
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
        returned = self.signature.as_returned(dtypes)
        shard = dataclasses.replace(self.whole, layout=layout, dtypes=returned)
        shard, operands = with_own_blocks(shard, self.signature.operands, operands)
        empty = {
            name: jnp.zeros(shard.shape(self.signature.operands[name]), type_.dtype)
            for name, type_ in self.types.items()
            if name not in operands
        }
        found = named(self.operation.run(shard, self.structure.filled(operands | empty)))
        return {name: found[name].astype(dtype) for name, dtype in dtypes.items()}


def _kernels_for(target: Target) -> ModuleType | None:
    if target.platform != "cuda":
        return backends.cpu if target.platform == "cpu" else None
    rebuild = "To build them, run this in its source folder: " + backends.REBUILD_WITH_CUDA
    if backends.cuda is None:
        warn_once(f"on this GPU, since it was built without them. {rebuild}")
        return None
    for capability in target.cards:
        if not backends.has_code_for(backends.cuda.variant, capability):
            warn_once(
                f"on a card of compute capability {capability}, since they were "
                f"built for {backends.cuda.variant}"
            )
            return None
    return backends.cuda


@functools.cache
def warn_once(where: str) -> None:
    message = f"jaxlp runs slower jax.numpy code. It cannot run its kernels {where}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _choose_route(call: _Call, target: Target) -> Callable[[_Call, Arrays], Arrays]:
    mesh = mesh_of(call.types)
    in_manual = target.manual_axes is not None
    still_open = open_axes(mesh, target.manual_axes or ())

    if still_open and not call.operands:  # XLA cannot split a call with no data.
        return _left_to_xla
    if still_open and still_open <= set(mesh.explicit_axes):
        return _explicit
    if in_manual and not still_open:
        return _direct
    if not in_manual and not target.is_partitioned:
        return _direct

    if call.whole.platform is None:  # TPUs do not compile `custom_partitioning`.
        return _left_to_xla
    if in_manual:
        # The callback is told how many parts an array has there, but not on which mesh axes.
        auto = ", ".join(repr(name) for name in mesh.auto_axes if name in still_open)
        obstacle = f"inside a shard_map that leaves Auto axes open ({auto})"
        remedy = "Make those axes Explicit, or add them to its axis_names."
    elif call.whole.exported:
        obstacle = "when exported for a mesh with Auto axes"
        remedy = "Make the axes Explicit."
    elif setting("jax_use_shardy_partitioner") is False:
        obstacle = "on Auto mesh axes with the Shardy partitioner turned off"
        remedy = "Turn it on, or make the axes Explicit."
    else:
        return _auto
    if call.whole.kernels:
        warn_once(f"{obstacle}, so XLA partitions that code by itself. {remedy}")
    return _left_to_xla


def _direct(call: _Call, operands: Arrays) -> Arrays:
    varying = varying_axes(*operands.values())
    if not varying or not call.operation.runs_users_code:
        return call.run({}, operands)
    with unchecked():  # That code has been traced without varying axes.
        found = call.run({}, jax.tree.map(_not_varying, operands))
    return {name: varying_over(varying, array) for name, array in found.items()}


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
    results = call.signature.results.values()
    shapes = [([call.whole.sizes[axis] for axis in y.axes], y.dtype) for y in results]
    # Only the types of this function's results are used.
    partitioned = custom_partitioning(lambda *_: [jnp.zeros(*shape) for shape in shapes])
    partitioned.def_partition(functools.partial(_partition, call), sharding_rule=_rule(call))
    with set_xla_metadata(jaxlp=_digest(call, operands)):
        return _by_name(call.results, partitioned(*operands.values()))


def _digest(call: _Call, operands: Arrays) -> str:
    """What runs is known only to a Python callback. The persistent cache needs it in the program,
    or it would return the executable of another call with the same types."""
    description = repr((call.operation, call.structure, backends.build_digest()))
    if call.operation.runs_users_code:
        types = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in operands.items()}
        whole = functools.partial(call.run, {})
        description += lowered_text(whole, types, str(call.whole.platform))
    return hashlib.sha256(description.encode()).hexdigest()


def _by_name(names: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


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
    operands = _by_name(call.operands, [type_.sharding.spec for type_ in operand_types])
    results = _by_name(call.results, [type_.sharding.spec for type_ in result_types])
    placement = Placement(call.signature, call.types, mesh, operands, results)
    program = PerShard(placement, call.operands, call.run)

    def per_shard(*arrays: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(NO_MESH):
            found = program(_by_name(operands, arrays))
        return [found[name] for name in results]

    operand_shardings = tuple(jax.NamedSharding(mesh, program.operand_specs[n]) for n in operands)
    result_shardings = [jax.NamedSharding(mesh, program.result_specs[n]) for n in results]
    return mesh, per_shard, result_shardings, operand_shardings

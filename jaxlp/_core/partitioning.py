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
import math
import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import Mesh

from jaxlp._core import backends
from jaxlp._core.operation import Function, Operation, by_name
from jaxlp._core.signature import Axes, Layout, Shard, Signature, spec_for
from jaxlp._core.types import F64, NO_MESH, Arrays, MeshAxes, Spec, Types, mesh_of, pick


class ShardedOperation(Operation):
    """An operation whose types and sharding follow from a signature."""

    def signature(self, x: Types) -> Signature:
        raise NotImplementedError

    def run(self, shard: Shard, x: Arrays) -> Arrays:
        """One shard's results, from its part of the operands."""
        raise NotImplementedError

    def result_types(self, types: Types) -> Types:
        signature = self.signature(types)
        sizes = signature.sizes(types)
        layout = _explicit_layout(signature, types)
        any_operand = next(iter(types.values()))  # They all vary over the same mesh axes.
        return {
            name: any_operand.update(
                shape=tuple(sizes[axis] for axis in axes),
                dtype=dtype,
                sharding=jax.NamedSharding(mesh_of(types), spec_for(axes, layout)),
                weak_type=False,
            )
            for name, (axes, dtype) in signature.results.items()
        }

    def lowering(self, ctx: mlir.LoweringRuleContext, platform: str | None, x: Types) -> Function:
        signature = self.signature(x)
        dtypes = [type_.dtype for type_ in x.values()]
        dtypes += [result.dtype for result in signature.results.values()]
        kernels = None if F64 in dtypes else _kernels_for(platform, ctx)
        exported = ctx.module_context.lowering_parameters.for_export
        call = _Call(self, signature, x, Shard(kernels, platform, exported, signature.sizes(x)))
        route = _choose_route(call, ctx.module_context.axis_context)
        return lambda operands: route(call, pick(operands, call.operands))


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

    def run(self, shard: Shard, operands: Arrays) -> Arrays:
        empty = {
            name: jnp.zeros(shard.shape(self.signature.operands[name]), type_.dtype)
            for name, type_ in self.types.items()
            if name not in operands
        }
        return pick(self.operation.run(shard, operands | empty), self.results)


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
        obstacle = "inside a shard_map that leaves Auto axes open"
    elif call.whole.exported:
        obstacle = "when exported for a mesh with Auto axes"
    elif not jax.config.values.get("jax_use_shardy_partitioner", True):
        obstacle = "on Auto mesh axes with the Shardy partitioner turned off"
    else:
        return _auto
    if call.whole.kernels:
        warn_once(obstacle)
    return _left_to_xla


def _direct(call: _Call, operands: Arrays) -> Arrays:
    return call.run(call.whole, operands)


def _left_to_xla(call: _Call, operands: Arrays) -> Arrays:
    return call.run(dataclasses.replace(call.whole, kernels=None), operands)


def _explicit_layout(signature: Signature, types: Types) -> Layout:
    present = pick(types, signature.operands)
    specs = [(signature.operands[name], tuple(t.sharding.spec)) for name, t in present.items()]
    return signature.layout(specs, mesh_of(types), signature.sizes(types))


def _explicit(call: _Call, operands: Arrays) -> Arrays:
    layout = _explicit_layout(call.signature, call.types)
    mesh = mesh_of(call.types)
    in_specs = {name: spec_for(axes, layout) for name, axes in call.operands.items()}
    per_shard = jax.shard_map(
        functools.partial(call.run, dataclasses.replace(call.whole, layout=layout)),
        mesh=mesh,
        in_specs=(in_specs,),
        out_specs={name: spec_for(axes, layout) for name, axes in call.results.items()},
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    return per_shard(jax.sharding.reshard(operands, in_specs))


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


class _Placement(NamedTuple):
    """How XLA is to shard one array, and the `all_to_all` that then gives it the layout, if any."""

    spec: jax.P
    mesh_axes: MeshAxes = ()
    split_outside: int = 0
    split_inside: int = 0

    def enter(self, array: Array) -> Array:
        return self._exchange(array, self.split_inside, self.split_outside)

    def leave(self, array: Array) -> Array:
        return self._exchange(array, self.split_outside, self.split_inside)

    def _exchange(self, array: Array, split: int, joined: int) -> Array:
        if not self.mesh_axes:
            return array
        return jax.lax.all_to_all(array, self.mesh_axes, split, joined, tiled=True)


def _place(call: _Call, mesh: Mesh, layout: Layout, axes: Axes, spec: Spec) -> _Placement:
    """Left to itself, XLA may gather a whole array to make one of the signature's moves."""
    for source, target in call.signature.moves.items():
        names = layout.get(target, ())
        if not names or source not in axes or target not in axes:
            continue
        parts = math.prod(mesh.shape[name] for name in names)
        even = all(call.whole.sizes[axis] % parts == 0 for axis in (source, target))
        before = spec_for(axes, {**layout, source: names, target: ()})
        if even and jax.P(*spec) == before:
            return _Placement(before, names, axes.index(source), axes.index(target))
    return _Placement(spec_for(axes, layout))


def _partition(
    call: _Call,
    mesh: Mesh,
    operand_types: Sequence[jax.ShapeDtypeStruct],
    result_types: Sequence[jax.ShapeDtypeStruct],
) -> tuple[Mesh, Callable[..., list[Array]], object, object]:
    def specs(
        arrays: dict[str, Axes], types: Sequence[jax.ShapeDtypeStruct]
    ) -> dict[str, tuple[Axes, Spec]]:
        named = by_name(list(arrays), types)
        return {name: (axes, tuple(named[name].sharding.spec)) for name, axes in arrays.items()}

    operands = specs(call.operands, operand_types)
    results = specs(call.results, result_types)
    layout = call.signature.layout([*operands.values(), *results.values()], mesh, call.whole.sizes)
    entering = {name: _place(call, mesh, layout, *wish) for name, wish in operands.items()}
    leaving = {name: _place(call, mesh, layout, *wish) for name, wish in results.items()}

    def per_shard(*arrays: Array) -> list[Array]:
        with jax.sharding.use_abstract_mesh(NO_MESH):
            x = {
                n: entering[n].enter(array) for n, array in by_name(list(operands), arrays).items()
            }
            found = call.run(dataclasses.replace(call.whole, layout=layout), x)
            return [placement.leave(found[name]) for name, placement in leaving.items()]

    operand_shardings = tuple(jax.NamedSharding(mesh, p.spec) for p in entering.values())
    result_shardings = [jax.NamedSharding(mesh, p.spec) for p in leaving.values()]
    return mesh, per_shard, result_shardings, operand_shardings

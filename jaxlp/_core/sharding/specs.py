"""What an array's type says about the mesh: its spec on Explicit axes, and where it varies."""

from collections.abc import Collection, Hashable, Iterable

import jax
from jax import Array
from jax.sharding import AbstractMesh

from jaxlp._core.jax_internals.tracing import NO_MESH

MeshAxes = tuple[Hashable, ...]
Spec = tuple[Hashable, ...]  # The entries of a `PartitionSpec`.

NO_SPEC = jax.P()


def mesh_axes(entry: Hashable) -> MeshAxes:
    """The axes that one entry of a `PartitionSpec` names."""
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def mesh_of(types: object) -> AbstractMesh:
    """The mesh that is set, or else that of a record of types."""
    meshes = [jax.sharding.get_abstract_mesh(), *(t.sharding.mesh for t in jax.tree.leaves(types))]
    return next((mesh for mesh in meshes if not mesh.empty), NO_MESH)


def open_axes(mesh: AbstractMesh, manual: Collection[Hashable]) -> set[Hashable]:
    """Those over which an operation may still be split."""
    return {name for name, size in mesh.shape.items() if size > 1 and name not in manual}


def spec_of(array: Array) -> Spec:
    return jax.typeof(array).sharding.spec.partitions


def out_sharding(spec: Spec, *operands: Array) -> jax.NamedSharding | None:
    """For an indexing operation, which on Explicit mesh axes has to be told its result's spec."""
    for operand in operands:
        mesh = jax.typeof(operand).sharding.mesh
        if mesh.explicit_axes:
            return jax.NamedSharding(mesh, jax.P(*spec))
    return None


def resharded(array: Array, spec: Spec = ()) -> Array:
    """Changes the sharding over Explicit mesh axes, if there are any."""
    sharding = out_sharding(spec, array)
    if sharding is None or spec_of(array) == spec:
        return array
    return jax.sharding.reshard(array, sharding)


def with_spec(array: Array, spec: jax.P) -> Array:
    """Like `resharded`, but with the `reduced` and `unreduced` mesh axes of `spec` too."""
    sharding = jax.typeof(array).sharding
    if not sharding.mesh.explicit_axes or sharding.spec == spec:
        return array
    return jax.sharding.reshard(array, sharding.update(spec=spec))


def plainly_typed(array: Array) -> Array:
    """Sums an array over its `unreduced` mesh axes, and its gradient over the `reduced` ones."""
    if terms := jax.typeof(array).manual_axis_type.unreduced:
        array = jax.lax.psum(array, tuple(sorted(terms, key=str)))
    return with_spec(array, jax.P(*spec_of(array)))


def part_of(spec: jax.P, axes: Collection[Hashable]) -> jax.P:
    """Without any other mesh axes."""
    entries = (tuple(name for name in mesh_axes(x) if name in axes) for x in spec.partitions)
    return spec.update(partitions=tuple(names or None for names in entries))


def placed(array: Array, sharding: jax.NamedSharding | None) -> Array:
    """Explicit mesh axes go into the array's type, and Auto ones into a constraint."""
    if sharding is None:
        return array
    mesh, spec = sharding.mesh, sharding.spec
    if mesh.explicit_axes:
        array = jax.sharding.reshard(array, sharding.update(spec=part_of(spec, mesh.explicit_axes)))
    if mesh.auto_axes:
        auto = part_of(spec, mesh.auto_axes)
        array = jax.lax.with_sharding_constraint(array, sharding.update(spec=auto))
    return array


def rows_at(array: Array, *index: Array) -> Array:
    """`array[index]`, sharded like the index, which leaves out at most the last axis.

    Inside a `shard_map` that leaves Auto axes open, XLA aborts the process if those split both the
    indexed axis and the result. So there the result is whole.
    """
    sharding = out_sharding(spec_of(index[-1]), *index, array)
    mesh = jax.sharding.get_abstract_mesh()
    if not (mesh.manual_axes and mesh.auto_axes):
        return array.at[index].get(mode="clip", out_sharding=sharding)
    array = jax.lax.with_sharding_constraint(array, jax.P(*[jax.P.UNCONSTRAINED] * len(index)))
    index = jax.lax.with_sharding_constraint(index, jax.P())
    rows = array.at[index].get(mode="clip", out_sharding=sharding)
    return jax.lax.with_sharding_constraint(rows, jax.P())


def varying_axes(*arrays: Array | int) -> frozenset[Hashable]:
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def varying_over(axes: Iterable[Hashable], array: Array) -> Array:
    """Inside `shard_map`, marks `array` as varying over `axes`.

    The transpose of this is the `psum` that a replicated operand's gradient needs.
    """
    missing = tuple(sorted(set(axes) - varying_axes(array), key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array

"""What JAX tracks in an array's type: its dtype, its sharding and its varying mesh axes."""

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.sharding import AbstractMesh
from jax.typing import DTypeLike

Arrays = dict[str, Array]
Types = Mapping[str, ShapedArray]
Size = int  # Under `jax.export` it may be symbolic.
Shape = tuple[Size, ...]
MeshAxes = tuple[Hashable, ...]
Spec = tuple[Hashable, ...]  # The entries of a `PartitionSpec`.

BF16 = np.dtype(jax.numpy.bfloat16)
F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)
INT32 = np.dtype(np.int32)
NO_MESH = AbstractMesh((), ())
NO_SPEC = jax.P()

_Value = TypeVar("_Value")


def pick(values: Mapping[str, _Value], names: Iterable[str]) -> dict[str, _Value]:
    """The values with these names, as far as there are any."""
    return {name: values[name] for name in names if name in values}


def omit(values: Mapping[str, _Value], names: Iterable[str]) -> dict[str, _Value]:
    unwanted = set(names)
    return {name: value for name, value in values.items() if name not in unwanted}


@dataclasses.dataclass(frozen=True)
class Marker:
    """Keeps arrays and their derivatives in one mapping, by a prefix on the latter's names."""

    prefix: str

    def joined(
        self, values: Mapping[str, _Value], derivatives: Mapping[str, _Value]
    ) -> dict[str, _Value]:
        return {**values, **{self.prefix + name: x for name, x in derivatives.items()}}

    def parted(self, both: Mapping[str, _Value]) -> tuple[dict[str, _Value], dict[str, _Value]]:
        marked = [name for name in both if name.startswith(self.prefix)]
        return omit(both, marked), {name.removeprefix(self.prefix): both[name] for name in marked}


def sum_dtype(*dtypes: DTypeLike) -> np.dtype:
    return F64 if F64 in dtypes else F32


def is_float(dtype: DTypeLike) -> bool:
    return jax.dtypes.issubdtype(dtype, np.floating)


def jvp_of(function: Callable[[Arrays], Arrays], x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
    """`jax.jvp`, with tangents for some of the inputs. Only float results get one."""
    if not dx:
        return function(x), {}
    y, dy = jax.jvp(lambda moved: function(x | moved), (pick(x, dx),), (dx,))
    return y, {name: dy[name] for name in y if is_float(y[name].dtype)}


def is_symbolic(*sizes: Size) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def mesh_axes(entry: Hashable) -> MeshAxes:
    """The axes that one entry of a `PartitionSpec` names."""
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def mesh_of(types: Types) -> AbstractMesh:
    meshes = [jax.sharding.get_abstract_mesh(), *(t.sharding.mesh for t in types.values())]
    return next((mesh for mesh in meshes if not mesh.empty), NO_MESH)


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


def gradient_spec(primal: ShapedArray) -> jax.P:
    return primal.to_ct_aval().sharding.spec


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

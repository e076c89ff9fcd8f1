"""The arrays of a `TableSet`: how they are stored, made and taken apart."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxlp._core.arguments import compiled
from jaxlp._core.jax_internals.tracing import is_eager
from jaxlp._core.records import named
from jaxlp._core.sharding.specs import part_of, plainly_typed
from jaxlp._core.types import INT32, Arrays
from jaxlp._rows.tables.group import Group
from jaxlp._rows.tables.optimizers import Trained
from jaxlp._rows.tables.places import Place, run_into, zeros_beside
from jaxlp._rows.tables.schema import Schema

State: TypeAlias = dict[str, Any]
# As `packed` and `unpacked` in packing.py.
Pack: TypeAlias = Callable[[Group, Arrays, np.dtype, Place | None], Array]
Unpack: TypeAlias = Callable[[Group, Array, Place | None], Arrays]

_STEP_COUNT = jax.ShapeDtypeStruct((), INT32)


def as_state(step_count: object, groups: Mapping[str, Trained]) -> State:
    """The stored form of each group's arrays, which is by part and then by the group's name."""
    state: State = {"step": step_count, "tables": {}}
    for name, trained in groups.items():
        for part, array in named(trained).items():
            state.setdefault(part, {})[name] = array
    return state


def groups_of(state: State) -> dict[str, Trained]:
    parts = [part for part in state if part != "step"]
    return {name: Trained(**{p: state[p].get(name) for p in parts}) for name in state["tables"]}


def types_of(schemas: Sequence[Schema]) -> State:
    return as_state(_STEP_COUNT, {schema.group.name: schema.types() for schema in schemas})


def places_of(schema: Schema, place: Place | None) -> tuple[Any, Trained] | None:
    """Of the step count and of a group's arrays, whose matrix is at `place`."""
    return _leading(place, (_STEP_COUNT, schema.types())) if place else None


def drawn(schemas: tuple[Schema, ...], seeds: Array, sharding: NamedSharding | None) -> State:
    """A state of random tables. Each device makes only its own part."""
    if sharding is None:
        return _drawn(schemas, seeds)
    if is_eager() and sharding.mesh == jax.sharding.get_mesh().abstract_mesh:
        # Otherwise `jit` would take the Auto axes from a vector that an Explicit axis splits too.
        sharding = sharding.update(mesh=jax.sharding.get_mesh())
    wish, mesh = Place(sharding), sharding.mesh
    groups = {s.group.name: _leading(wish.fitted(s.group.shape), s.types()) for s in schemas}
    places = as_state(_leading(wish, _STEP_COUNT), groups)

    def shardings(mesh: Mesh | AbstractMesh, axes: Sequence[Any]) -> State:
        return jax.tree.map(lambda p: NamedSharding(mesh, part_of(p.sharding.spec, axes)), places)

    def on_auto_axes(seeds: Array) -> State:
        auto = jax.sharding.get_abstract_mesh() if mesh.explicit_axes else mesh
        state = _drawn(schemas, seeds)
        return jax.lax.with_sharding_constraint(state, shardings(auto, mesh.axis_names))

    function = on_auto_axes
    if mesh.explicit_axes:
        function = jax.sharding.auto_axes(
            function, out_sharding=shardings(mesh, mesh.explicit_axes)
        )
    if isinstance(mesh, Mesh):  # It need not be set, so this is how `jit` learns its devices.
        return jax.jit(function, out_shardings=shardings(mesh, mesh.axis_names))(seeds)
    return jax.jit(function)(seeds)


def _leading(place: Place, types: Any) -> Any:
    return jax.tree.map(place.leading, types)


@compiled("schemas")
def _drawn(schemas: tuple[Schema, ...], seeds: Array) -> State:
    groups = {s.group.name: s.started(own) for s, own in zip(schemas, seeds, strict=True)}
    return as_state(jnp.zeros((), INT32), groups)


def started_beside(
    leader: Array | None, schema: Schema, seeds: Array | None, place: Place | None
) -> Trained:
    """`schema.started` at `place`. If that is open, it follows the Auto axes of `leader`."""
    if place is None or leader is None:
        return schema.started(seeds)

    def zeros(array: Array) -> Array:
        return zeros_beside(leader, array.shape, array.dtype, place.leading(array))

    started: Callable[..., Trained] = schema.started
    mesh = place.sharding.mesh.abstract_mesh
    if mesh.explicit_axes:  # Otherwise each device would make all of the values.
        places = _leading(place, schema.types())
        specs = jax.tree.map(lambda p: part_of(p.sharding.spec, mesh.explicit_axes), places)
        started = jax.sharding.auto_axes(started, axes=mesh.explicit_axes, out_sharding=specs)
    return jax.tree.map(lambda values: zeros(values) + values, started(seeds))


def from_arrays(
    schemas: tuple[Schema, ...], pack: Pack, arrays: Arrays, wish: NamedSharding | None
) -> State:
    """A state of these tables. Without a `wish`, each group is split like its largest table."""
    if not schemas:
        return _drawn(schemas, jnp.zeros(0, INT32))
    known = [place for place in map(Place.of, arrays.values()) if place]
    groups = {}
    for schema in schemas:
        group = schema.group
        own = {name: arrays[name] for name, _ in group.tables}
        place = Place(wish) if wish else Place.of(own[group.largest])
        if place is None and known:  # The whole state goes on one mesh.
            place = known[0].replicated()
        if place:
            own = {name: place.fitted(x.shape).received(x) for name, x in own.items()}
            place = place.fitted(group.shape)
        static = schema, pack, if_split(place, *own.values())
        step_count, groups[group.name] = run_into(places_of(schema, place), _packed, static, own)
    return as_state(step_count, groups)


def _packed(
    schema: Schema, pack: Pack, place: Place | None, arrays: Arrays
) -> tuple[Array, Trained]:
    """A step count of 0, and one group's matrix with its initial moments."""
    matrix = pack(schema.group, jax.tree.map(plainly_typed, arrays), schema.dtype, place)
    return jnp.zeros((), INT32), replace(started_beside(matrix, schema, None, place), tables=matrix)


def to_arrays(
    schemas: Sequence[Schema], unpack: Unpack, tables: Arrays, wish: NamedSharding | None
) -> Arrays:
    """Each table. Without a `wish`, it is split like its group's matrix."""
    arrays: Arrays = {}
    for group in (schema.group for schema in schemas):
        matrix = tables[group.name]
        place = Place(wish) if wish else Place.of(matrix)
        places = None
        if place:
            matrix = place.fitted(matrix.shape).received(matrix)
            places = {name: place.fitted((count, group.width)) for name, count in group.tables}
        arrays |= run_into(places, _taken_apart, (unpack, group, if_split(place, matrix)), matrix)
    return arrays


def _taken_apart(unpack: Unpack, group: Group, place: Place | None, matrix: Array) -> Arrays:
    return unpack(group, plainly_typed(matrix), place)


def if_split(target: Place | None, *given: Array) -> Place | None:
    """`target`, or None if neither it nor any of the given arrays is split."""
    places = (target, *map(Place.of, given))
    return target if any(place and place.may_split for place in places) else None

"""Makes one set's state from another's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import jax
from jax import Array

from jaxlp._core.sharding.specs import plainly_typed
from jaxlp._rows.tables.group import Carried
from jaxlp._rows.tables.optimizers import Trained
from jaxlp._rows.tables.places import Place, run_into
from jaxlp._rows.tables.schema import Schema
from jaxlp._rows.tables.state import State, as_state, groups_of, if_split, places_of, started_beside

# As `carried_over` in packing.py.
Carry: TypeAlias = Callable[[Carried, Array, Array, Place | None], Array]


@dataclass(frozen=True)
class _Plan:
    """How one new group is made.

    Attributes:
      origins: the rows that it takes from each old group, and whether their moments come too.
      leader: the name of the old group whose sharding it follows.
    """

    schema: Schema
    origins: tuple[tuple[Carried, bool], ...]
    leader: str | None


def check_migration(old: Sequence[Schema], new: Sequence[Schema], has_key: bool) -> None:
    old_shapes = {name: (rows, s.group.width) for s in old for name, rows in s.group.tables}
    for schema in new:
        width = schema.group.width
        for (name, rows), init_std in zip(schema.group.tables, schema.init_stds, strict=True):
            old_rows, old_width = old_shapes.get(name, (0, width))
            if old_width != width or old_rows > rows:
                raise ValueError(
                    f"the table {name!r} must keep its width and all its rows, "
                    f"{old_shapes[name]}; got {(rows, width)}"
                )
            if rows > old_rows and init_std != 0 and not has_key:
                raise ValueError(f"key must be a PRNG key, to draw the new rows of {name!r}")


def migrated(
    old: Sequence[Schema], state: State, new: Sequence[Schema], carry: Carry, seeds: Array | None
) -> State:
    old_groups, step_count = groups_of(state), state["step"]
    groups = {}
    for number, schema in enumerate(new):
        plan = _plan(old, schema)
        names = [carried.origin.name for carried, _ in plan.origins]
        used = {name: old_groups[name] for name in (*names, plan.leader) if name}
        place = Place.of(used[plan.leader].tables) if plan.leader else None
        place = place and place.fitted(schema.group.shape)
        static = plan, carry, if_split(place, *(each.tables for each in used.values()))
        operand = state["step"], used, None if seeds is None else seeds[number]
        found = run_into(places_of(schema, place), _group, static, operand)
        step_count, groups[schema.group.name] = found
    return as_state(step_count, groups)


def _plan(old: Sequence[Schema], schema: Schema) -> _Plan:
    origins = [(Carried(each.group, schema.group), each.moments == schema.moments) for each in old]
    origins = [(carried, with_moments) for carried, with_moments in origins if carried.count]

    def claim(each: Schema) -> tuple[int, bool, int, int]:
        group = each.group
        return (
            Carried(group, schema.group).count,
            group.width == schema.group.width,
            group.width,  # A narrow group may have been left whole where the others are split.
            group.row_count,
        )

    leader = max(old, key=claim).group.name if old else None
    return _Plan(schema, tuple(origins), leader)


def _group(
    plan: _Plan,
    carry: Carry,
    place: Place | None,
    operand: tuple[Array, dict[str, Trained], Array | None],
) -> tuple[Array, Trained]:
    step_count, old, seeds = jax.tree.map(plainly_typed, operand)
    leader = old[plan.leader].tables if plan.leader else None
    new = started_beside(leader, plan.schema, seeds, place)
    for carried, with_moments in plan.origins:

        def moved(origin: Array, target: Array, carried: Carried = carried) -> Array:
            return carry(carried, origin, target, place)

        origin = old[carried.origin.name]
        if with_moments:
            new = jax.tree.map(moved, origin, new)
        else:
            new = replace(new, tables=moved(origin.tables, new.tables))
    return step_count, new

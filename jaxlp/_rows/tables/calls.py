"""A set's lookup, step and norm, as calls on the groups that a batch reads.

These do not take the set as a static argument, or each learning rate would compile them again.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arguments import MAX_COUNT, compiled
from jaxlp._core.arithmetic import added_up
from jaxlp._core.sharding.specs import resharded
from jaxlp._core.types import F32, INT32, Arrays, sum_dtype
from jaxlp._rows.tables.group import Group
from jaxlp._rows.tables.optimizers import Rates, Rule, Trained
from jaxlp._rows.tables.state import State, as_state, groups_of
from jaxlp._rows.types import Feature


class Readers(NamedTuple):
    """Features of one group, in the order of its tables."""

    group: Group
    names: tuple[str, ...]

    def features(self, batch: Mapping[str, Feature]) -> list[Feature]:
        return [batch[name] for name in self.names]

    def gradients(self, of_all: Arrays) -> list[Array]:
        """In one dtype."""
        dtypes = {of_all[name].dtype for name in self.names}
        common = dtypes.pop() if len(dtypes) == 1 else sum_dtype(*dtypes)
        return [of_all[name].astype(common) for name in self.names]


class Step(NamedTuple):
    """Features of one group whose tables share an optimizer."""

    readers: Readers
    rule: Rule
    is_stochastic: bool


@compiled("pool", "calls")
def lookup(
    pool: Callable[..., Sequence[Array]],
    calls: tuple[tuple[Readers, np.dtype], ...],
    tables: Arrays,
    batch: Mapping[str, Feature],
) -> Arrays:
    pooled: Arrays = {}
    for readers, dtype in calls:
        found = pool(tables[readers.group.name], readers.features(batch), dtype)
        pooled.update(zip(readers.names, found, strict=True))
    return pooled


@compiled("step_rows", "steps")
def update(
    step_rows: Callable[..., Trained],
    steps: tuple[Step, ...],
    rates: Sequence[Rates],
    state: State,
    batch: Mapping[str, Feature],
    gradients: Arrays,
    seeds: Array | None,
) -> State:
    groups, step_count = groups_of(state), state["step"]
    for step, own_rates in zip(steps, rates, strict=True):
        name = step.readers.group.name
        groups[name] = step_rows(
            groups[name],
            step.rule,
            step.readers.features(batch),
            step.readers.gradients(gradients),
            own_rates,
            step_count,
            _seeds_for(step, seeds) if step.is_stochastic else None,
        )
    return as_state(jnp.minimum(step_count, MAX_COUNT - 1) + 1, groups)


def _seeds_for(step: Step, of_key: Array | None) -> Array:
    """The group's checksum keeps its bits apart from those of other groups and other sets."""
    checksum = jnp.asarray(np.array([0, step.readers.group.checksum], np.uint32).view(INT32))
    return checksum if of_key is None else of_key ^ checksum


@compiled("squares", "calls")
def gradient_norm(
    squares: Callable[..., Array],
    calls: tuple[Readers, ...],
    batch: Mapping[str, Feature],
    gradients: Arrays,
) -> Array:
    terms = (squares(c.group, c.features(batch), c.gradients(gradients)) for c in calls)
    total = added_up([jnp.zeros((), F32), *map(resharded, terms)])
    # The root of 0 has no derivative.
    return jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))

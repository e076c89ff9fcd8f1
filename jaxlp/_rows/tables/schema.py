"""Which tables share a matrix, and the types and first values of their arrays."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core import arguments
from jaxlp._core.arithmetic import positions
from jaxlp._core.types import F32
from jaxlp._rows.rounding import noise
from jaxlp._rows.tables.group import STRIPES, Group, by_range
from jaxlp._rows.tables.optimizers import Moments, Trained
from jaxlp._rows.tables.table import Table


@dataclass(frozen=True)
class Schema:
    """One group. The last two fields have a value for each of its tables, and shape no array."""

    group: Group
    dtype: np.dtype
    moments: Moments
    init_stds: tuple[float | None, ...]
    initial_accumulators: tuple[float, ...]

    def types(self) -> Trained:
        moment: Any = jax.ShapeDtypeStruct(self.group.shape, F32)
        second = moment.update(shape=self.group.shape[:1]) if self.moments.row_wise else moment
        return Trained(
            tables=moment.update(dtype=self.dtype),
            first_moments=moment if self.moments.first else None,
            second_moments=second if self.moments.second else None,
        )

    def started(self, seeds: Array | None) -> Trained:
        """Its initial moments, beside random tables, or without `seeds` beside zeros."""
        types = self.types()
        tables = jnp.zeros(self.group.shape, self.dtype) if seeds is None else self._drawn(seeds)
        first = second = None
        if types.first_moments is not None:
            first = jnp.zeros(types.first_moments.shape, F32)
        if types.second_moments is not None:
            of_rows = self._for_each_row(self.initial_accumulators)
            of_rows = of_rows[:, 0] if self.moments.row_wise else of_rows
            second = jnp.broadcast_to(of_rows, types.second_moments.shape)
        return Trained(tables, first, second)

    def _drawn(self, seeds: Array) -> Array:
        """On a CPU, `jax.random` would take 16 bytes of scratch a value."""
        ids, width = self._ids(), self.group.width
        # One hash has too few states for a large table.
        bits = noise(seeds[:2], ids, width) ^ noise(seeds[2:], ids, width)
        uniform = ((bits >> 9).astype(F32) + 0.5) * 2**-22 - 1
        variances = (1 / width if std is None else std**2 for std in self.init_stds)
        factors = self._for_each_row([math.sqrt(2 * variance) for variance in variances])
        is_drawn = (ids < self.group.used_count) & (factors != 0)
        return jnp.where(is_drawn, jax.lax.erf_inv(uniform) * factors, 0).astype(self.dtype)

    def _ids(self) -> Array:
        """For each row of the matrix, its number before the rows were dealt out."""
        count = self.group.row_count
        stripe, turn = jnp.divmod(positions((count, 1), 0), count // STRIPES)
        return turn * STRIPES + stripe

    def _for_each_row(self, of_tables: Sequence[float]) -> Array:
        starts = [span.start for span in self.group.spans().values()]
        return by_range(self._ids(), starts, np.array(of_tables, F32))


def schemas_of(tables: Mapping[str, Table]) -> tuple[Schema, ...]:
    """Tables share a matrix if their arrays have the same types.

    So an optimizer's numbers may be traced, or change between runs, and the state still fits.
    """

    def kind(name: str) -> tuple[int, str, Moments]:
        table = tables[name]
        moments = table.optimizer.rule.moments if table.optimizer else Moments()
        return table.width, np.dtype(table.dtype).name, moments

    schemas = []
    for (width, dtype, moments), names in itertools.groupby(sorted(sorted(tables), key=kind), kind):
        own = {name: tables[name] for name in names}
        group = Group(width, tuple((name, table.rows) for name, table in own.items()))
        arguments.check_count("shapes", group.row_count, f"rows of width {width}")
        init_stds = tuple(table.init_std for table in own.values())
        accumulators = tuple(
            t.optimizer.initial_accumulator if t.optimizer else 0 for t in own.values()
        )
        schemas.append(Schema(group, np.dtype(dtype), moments, init_stds, accumulators))
    return tuple(schemas)

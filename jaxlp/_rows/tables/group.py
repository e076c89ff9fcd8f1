"""How a group of tables shares one matrix. Users store it, so this may not change.

The tables lie end to end in the order of their names, followed by zeros up to a multiple of
`ROW_MULTIPLE`. Those rows are then dealt out like cards into `STRIPES` stripes, which lie end to
end in turn. So a device that holds a range of the matrix holds an even share of every table, and
not a few whole ones that take most of a batch's ids.
"""

import functools
import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.types import INT32, Shape, Size
from jaxlp._rows.bags.plain import striped
from jaxlp._rows.types import BAD_ID, PADDING, Feature

STRIPE_BITS = 6
STRIPES = 2**STRIPE_BITS
ROW_MULTIPLE = 1536  # The common counts of devices divide it: powers of two, and three times those.


@dataclass(frozen=True)
class Group:
    """`tables` holds each table's name and its count of rows, in the order of the names."""

    width: int
    tables: tuple[tuple[str, int], ...]

    @property
    def name(self) -> str:
        """Its key in a state. That changes with the tables, so no other set's state fits."""
        return f"width{self.width}_{self.checksum:08x}"

    @property
    def checksum(self) -> int:
        return zlib.crc32(json.dumps(self.tables).encode())

    @property
    def largest(self) -> str:
        """The name of the table with the most rows."""
        return max(self.tables, key=lambda table: table[1])[0]

    @property
    def used_count(self) -> int:
        return sum(count for _, count in self.tables)

    @property
    def row_count(self) -> int:
        return max(math.ceil(self.used_count / ROW_MULTIPLE), 1) * ROW_MULTIPLE

    @property
    def shape(self) -> Shape:
        return self.row_count, self.width

    def spans(self) -> dict[str, range]:
        """Each table's rows, before they are dealt out."""
        spans = {}
        first = 0
        for name, count in self.tables:
            spans[name] = range(first, first + count)
            first += count
        return spans


@dataclass(frozen=True)
class Carried:
    """The rows of the tables that two groups share, laid end to end. `target` has all of them."""

    origin: Group
    target: Group

    @functools.cached_property
    def spans(self) -> dict[str, range]:
        """Each such table's part of those rows."""
        kept = self.target.spans()
        tables = tuple((name, count) for name, count in self.origin.tables if name in kept)
        return Group(self.origin.width, tables).spans()

    @property
    def count(self) -> int:
        return sum(map(len, self.spans.values()))

    def stored_in(self, group: Group, ids: Array) -> Array:
        """Where either group holds some of those rows."""
        starts, own = [span.start for span in self.spans.values()], group.spans()
        shifts = np.array(
            [own[name].start - span.start for name, span in self.spans.items()], INT32
        )
        stored = striped(ids + by_range(ids, starts, shifts), group.row_count, STRIPE_BITS)
        return jnp.where(ids < self.count, stored, BAD_ID)


def by_range(ids: Array, starts: Sequence[int], values: np.ndarray) -> Array:
    """For each id, the value of the last range that starts at or before it. The first is at 0."""
    differs = np.append(True, values[1:] != values[:-1])
    bounds, values = np.array(starts, INT32)[differs][1:], values[differs]
    if len(values) == 1:
        return jnp.full_like(ids, values[0], values.dtype)
    return jnp.asarray(values)[jnp.searchsorted(bounds, ids, "right", method="scan_unrolled")]


def stored_rows(ids: Array, span: range, row_count: Size) -> Array:
    """Where a group holds the rows that `ids` name in one of its tables."""
    stored = striped(span.start + ids, row_count, STRIPE_BITS)
    invalid = jnp.where(ids == PADDING, ids, BAD_ID)
    return jnp.where((ids >= 0) & (ids < len(span)), stored, invalid)


def in_matrix(feature: Feature, row_count: Size) -> Feature:
    """The same bags, with ids that name the rows of the matrix as it is stored."""
    assert feature.span is not None
    return replace(feature, ids=stored_rows(feature.ids, feature.span, row_count), span=None)

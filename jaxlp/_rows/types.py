"""How a list of slots names rows. cc/rows/args.h defines the kernels in the same words.

A slot is one use of a row, such as one id of a batch. Matrices are `[*stack, rows, width]`, where
`stack` is the first few axes of the slots. Without ids they are `[*stack, width]`: each matrix is
one row, which all its slots name.
"""

from typing import NamedTuple

import numpy as np
from jax import Array

from jaxlp._core.types import Shape

# Ids with a special meaning.
PADDING = -1
BAD_ID = -2
ELSEWHERE = -3


class Side(NamedTuple):
    """How ids name the rows of one stack of matrices.

    Attributes:
      padding_id: an id that names no row.
      ascending: the ids are all valid and never decrease, as those of bags do.
      elsewhere_id: in bags, an id that counts in the divisor, but whose row another device adds.
    """

    padding_id: int | None = None
    ascending: bool = False
    elsewhere_id: int | None = None


class Source(NamedTuple):
    """Rows that slots read."""

    matrices: Array
    ids: Array | None
    side: Side = Side()


class Sink(NamedTuple):
    """Rows that slots add to."""

    shape: Shape
    dtype: np.dtype
    ids: Array | None
    side: Side = Side()


class Feature(NamedTuple):
    """Bags whose ids name `rows` rows of a table, from `first_row` on. None stands for all rows.

    The last axis of `ids` is one bag, or with `offsets` a list of them.
    """

    ids: Array
    offsets: Array | None = None
    weights: Array | None = None
    mode: str = "sum"
    first_row: int = 0
    rows: int | None = None

    @property
    def shape(self) -> Shape:
        """Of the bags."""
        lists = self.ids.shape[:-1]
        return lists if self.offsets is None else (*lists, self.offsets.shape[-1] - 1)

"""How a list of slots names rows. cc/rows/args.h defines the kernels in the same words.

A slot is one use of a row, such as one id of a batch. Matrices are `[*stack, rows, width]`, where
`stack` is the first few axes of the slots. Without ids they are `[*stack, width]`: each matrix is
one row, which all its slots name.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.records import record, static
from jaxlp._core.types import Shape
from jaxlp._rows.quantized import Matrices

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


@record
class Source:
    """Rows that slots read."""

    matrices: Matrices
    ids: Array | None = None
    side: Side = static(default=Side())


class BagSource(NamedTuple):
    """Rows that bags read.

    Attributes:
      shrinks: for a single feature, the factors that limit the norm of each slot's row.
      stripe_bits: the table's rows are dealt out into `2**stripe_bits` stripes.
    """

    table: Matrices
    side: Side
    shrinks: Array | None = None
    stripe_bits: int = 0


class Sink(NamedTuple):
    """Rows that slots add to."""

    shape: Shape
    dtype: np.dtype
    ids: Array | None
    side: Side = Side()


@record
class Feature:
    """Bags whose ids count from the start of `span`, a range of a matrix's rows. None is all rows.

    The last axis of `ids` is one bag, or with `offsets` a list of them.
    """

    ids: Array
    offsets: Array | None = None
    weights: Array | None = None
    mode: str = static(default="sum")
    span: range | None = static(default=None)

    @property
    def bags_shape(self) -> Shape:
        lists = self.ids.shape[:-1]
        return lists if self.offsets is None else (*lists, self.offsets.shape[-1] - 1)


def is_id(ids: Array, special: int | None) -> Array:
    """Where the ids equal a special one, such as that of padding. None equals no id."""
    return jnp.zeros_like(ids, bool) if special is None else ids == special


def slots_shape(*per_slot: Array | None) -> Shape:
    """The shape of arrays that have a value for each slot. At least one must be present."""
    return next(array.shape for array in per_slot if array is not None)

"""What the kernels of a group's gradient take."""

from jax import Array

from jaxlp._core.records import record, static
from jaxlp._rows.tables.optimizers import Rule, Trained
from jaxlp._rows.types import Feature


@record
class Gradient:
    """The gradient of a group's matrix, or of the range of it that a device holds.

    Attributes:
      of_bags: one array for each feature, all of one dtype.
      row_count: the rows of the whole matrix.
      first_row: the start of the range, as `[1]`, or None for 0.
    """

    of_bags: tuple[Array, ...]
    features: tuple[Feature, ...]
    row_count: int = static()
    first_row: Array | None = None

    @property
    def width(self) -> int:
        return self.of_bags[0].shape[-1]


@record
class Update:
    """One step of an optimizer.

    Attributes:
      factors: what `Rule.factors` gives.
      seeds: with these, 16-bit weights are rounded stochastically.
    """

    old: Trained
    gradient: Gradient
    factors: Array
    seeds: Array | None
    rule: Rule = static()

"""One table of a set, with its own settings."""

import functools
from dataclasses import KW_ONLY, dataclass

from jax.typing import DTypeLike

from jaxlp._core import arguments
from jaxlp._rows.tables.optimizers import Optimizer, check_optimizer, not_negative


@dataclass(frozen=True)
class Table:
    """Stands in place of `(rows, width)` in a `TableSet`, and overrides the set's settings.

    Attributes:
      rows: The number of rows.
      width: The length of a row.
      optimizer: An optimizer from `jaxlp.optim`, by default the set's.
      dtype: The dtype of the table, by default the set's.
      init_std: The deviation of the normal values that `init` and `migrate` draw, by default
        `1 / sqrt(width)`. With 0, the table starts from zeros.
      frozen: Whether it never moves, whatever its optimizer and its gradients. It then has no
        moments, and no part in `gradient_norm`.

    Example:
      >>> shapes = {"item": (1000, 16), "word": jaxlp.Table(500, 16, init_std=0, frozen=True)}
      >>> tables = jaxlp.TableSet(shapes, optimizer=jaxlp.optim.adam(0.01))
      >>> tables.to_arrays(tables.init(jax.random.key(0)))["word"].any().item()
      False
    """

    rows: int
    width: int
    _: KW_ONLY
    optimizer: Optimizer | None = None
    dtype: DTypeLike | None = None
    init_std: float | None = None
    frozen: bool = False

    def __post_init__(self) -> None:
        define = functools.partial(object.__setattr__, self)
        rows, width = check_sizes("a Table's size", self.rows, self.width)
        define("rows", rows)
        define("width", width)
        check_optimizer(self.optimizer)
        if self.dtype is not None:
            define("dtype", arguments.float_dtype("dtype", self.dtype))
        if self.init_std is not None:
            define("init_std", not_negative("init_std", self.init_std))
        define("frozen", arguments.flag("frozen", self.frozen))


def check_sizes(name: str, *sizes: object) -> tuple[int, int]:
    rows, width = (arguments.optional_integer(name, size) for size in sizes)
    if rows is None or width is None or rows < 0 or width < 1:
        raise ValueError(f"{name} must have rows >= 0 and width >= 1; got {sizes}")
    arguments.check_count(name, width, "columns")
    return rows, width

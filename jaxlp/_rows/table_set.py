"""Many tables, looked up and updated together."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core import arguments
from jaxlp._core.arguments import Data, Sharding, compiled
from jaxlp._core.types import BF16, F16, INT32, Arrays, sum_dtype
from jaxlp._rows import packing, table_arguments, table_state
from jaxlp._rows.features import Bags, Reading, shape_of_bags
from jaxlp._rows.group import Group
from jaxlp._rows.optimizers import Optimizer
from jaxlp._rows.pool_features import pool_features
from jaxlp._rows.rounding import seeds_of
from jaxlp._rows.step_rows import step_rows
from jaxlp._rows.table_state import State, StateLayout

_Features: TypeAlias = tuple[tuple[str, tuple[str, str]], ...]


@dataclasses.dataclass(frozen=True, init=False)
class TableSet:
    """Describes embedding tables, the features that read them, and their optimizer.

    A training step calls `lookup`, differentiates the model in the pooled features, and gives those
    gradients to `update`. Only the rows that the batch names are touched, and each of the two
    methods makes one call for all the tables of a width.

    The set is static and hashable. Its arrays are in a separate `state`, which is a pytree of
    dictionaries whose layout does not depend on the devices.

    Args:
      shapes: A mapping from each table's name to its `(rows, width)`.
      features: A mapping from each feature's name to its `(table, mode)`, where `mode` is `"sum"`,
        `"mean"` or `"sqrtn"` as in `embedding_bag`. Features may share a table. By default, each
        table has one `"sum"` feature of its own name.
      optimizer: An optimizer from `jaxlp.optim`.
      dtype: The dtype of the tables. The optimizer's moments are always f32.
      rounding: How `update` rounds bf16 and fp16 weights. `"stochastic"` rounds up or down at
        random, so that updates smaller than the spacing of the numbers are right on average.
        `"nearest"` loses those below half the spacing.

    Example:
      >>> tables = jaxlp.TableSet({"item": (3, 1)}, optimizer=jaxlp.optim.sgd(0.5))
      >>> state = tables.from_arrays({"item": jnp.array([[1.0], [2.0], [4.0]])})
      >>> batch = {"item": jnp.array([[0, 2], [2, -1]])}  # Two bags, and -1 is padding.
      >>> tables.lookup(state, batch)["item"].tolist()
      [[5.0], [4.0]]
      >>> state = tables.update(state, batch, {"item": jnp.ones((2, 1))})
      >>> tables.to_arrays(state)["item"].tolist()
      [[0.5], [2.0], [3.0]]
    """

    optimizer: Optimizer
    dtype: np.dtype
    rounding: str
    _groups: tuple[Group, ...]
    _features: _Features

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, int]],
        features: Mapping[str, tuple[str, str]] | None = None,
        *,
        optimizer: Optimizer,
        dtype: DTypeLike = jnp.bfloat16,
        rounding: str = "stochastic",
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must come from jaxlp.optim; got {type(optimizer).__name__}")
        define = functools.partial(object.__setattr__, self)
        define("optimizer", optimizer)
        define("dtype", arguments.float_dtype("dtype", dtype))
        define("rounding", arguments.choice("rounding", rounding, "stochastic", "nearest"))
        define("_groups", table_arguments.check_shapes(shapes))
        define("_features", table_arguments.check_features(features, shapes))

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Each table's `(rows, width)`."""
        return {name: (rows, group.width) for group in self._groups for name, rows in group.tables}

    @property
    def features(self) -> dict[str, tuple[str, str]]:
        """Each feature's `(table, mode)`."""
        return dict(self._features)

    def init(self, key: Array, out_sharding: Sharding | None = None) -> State:
        """Returns a state whose tables are drawn from N(0, 1 / width), and whose moments are 0.

        Args:
          key: A PRNG key.
          out_sharding: The `PartitionSpec` or `NamedSharding` of a `[rows, width]` table. It does
            not change the values.
        """
        seeds = seeds_of(key, 4 * len(self._groups)).reshape(-1, 4)
        wish = arguments.sharding("out_sharding", out_sharding, ndim=2)
        return table_state.drawn(self._layout, seeds, wish)

    def from_arrays(
        self, arrays: Mapping[str, Data], out_sharding: Sharding | None = None
    ) -> State:
        """Returns a state with a copy of these tables. Its moments and step count are 0.

        Args:
          arrays: A mapping from each table's name to its `[rows, width]` floats.
          out_sharding: As in `init`. By default, the tables of each width and their moments are
            split as the largest of those tables is.
        """
        checked = table_arguments.check_floats("arrays", arrays, self.shapes)
        wish = arguments.sharding("out_sharding", out_sharding, ndim=2)
        return table_state.from_arrays(self._layout, self._packed, checked, wish)

    def to_arrays(self, state: State, out_sharding: Sharding | None = None) -> Arrays:
        """Returns a dictionary with a `[rows, width]` copy of each table.

        Args:
          state: The set's state. Only `state["tables"]` is read.
          out_sharding: As in `init`. By default, the tables are split as the state is. A table
            whose rows the mesh does not divide is split by columns, or failing that replicated.
        """
        tables = table_arguments.check_tables(state, self._layout.types())
        wish = arguments.sharding("out_sharding", out_sharding, ndim=2)
        return table_state.to_arrays(self._layout, self._unpacked, tables, wish)

    def lookup(
        self, state: State, batch: Mapping[str, Data | Bags], dtype: DTypeLike | None = None
    ) -> Arrays:
        """Pools each feature's bags, as `embedding_bag` does.

        It is differentiable in the weights of `Bags`, and in the tables, whose gradient is dense.

        Args:
          state: The set's state. Only `state["tables"]` is read.
          batch: A mapping from any of the features to `[..., L]` ids or to `Bags`. An id of -1 is
            padding. Any other id outside the feature's own table makes its bag NaN.
          dtype: The dtype of the results, by default the tables'.

        Returns:
          A dictionary with `[..., width]` values for each feature of the batch.
        """
        return _lookup(
            self._pool_features,
            self._groups,
            self._features,
            table_arguments.check_tables(state, self._layout.types()),
            table_arguments.check_batch(batch, self.features),
            arguments.float_dtype("dtype", self.dtype if dtype is None else dtype),
        )

    def update(
        self,
        state: State,
        batch: Mapping[str, Data | Bags],
        gradients: Mapping[str, Data],
        key: Array | None = None,
    ) -> State:
        """Takes one step of the optimizer on the rows that a batch names.

        A row's gradient is summed in f32 over all its uses in all features, and the row is rounded
        once. Under `jax.jit`, a donated state is updated in place.

        Where a gradient, a new moment or a rounded weight is not finite, that element and its
        moments stay as they are. With a `row_wise` optimizer, its whole row does.

        Args:
          state: A state from `init`, `from_arrays` or an earlier update.
          batch: The batch given to `lookup`. Padding, bad ids and bad offsets move no row.
          gradients: The gradients of the results of `lookup`.
          key: A PRNG key, which chooses other random bits for stochastic rounding. The bits also
            depend on the step count, so no key is needed, and one key can serve every step. With
            `rounding="nearest"` it has no effect.

        Returns:
          The new state.
        """
        state = table_arguments.check_state("state", state, self._layout.types())
        bags = table_arguments.check_batch(batch, self.features)
        shapes = {
            name: (*shape_of_bags(bags[name]), group.width)
            for group, readings in _readings(self._groups, self._features, bags)
            for name in readings
        }
        checked = table_arguments.check_floats("gradients", gradients, shapes)
        rate = self.optimizer.rate(state["step"])
        seeds = None if key is None else seeds_of(key)
        is_stochastic = self.rounding == "stochastic" and self.dtype in (BF16, F16)
        static = self._step_rows, self._layout, self._features, is_stochastic
        return _update(*static, state, bags, checked, rate, seeds)

    # What `jaxlp.reference` replaces.
    _packed = staticmethod(packing.packed)
    _unpacked = staticmethod(packing.unpacked)
    _pool_features = staticmethod(pool_features)
    _step_rows = staticmethod(step_rows)

    @property
    def _layout(self) -> StateLayout:
        return StateLayout(self._groups, self.optimizer.rule, self.dtype)


# The set itself is not a static argument of these. Its learning rate would be part of the program.


@compiled("pool", "groups", "features", "dtype")
def _lookup(
    pool: Callable[..., list[Array]],
    groups: tuple[Group, ...],
    features: _Features,
    tables: Arrays,
    batch: dict[str, Bags],
    dtype: np.dtype,
) -> Arrays:
    pooled: Arrays = {}
    for group, readings in _readings(groups, features, batch):
        bags = [batch[name] for name in readings]
        found = pool(tables[group.name], tuple(readings.values()), bags, dtype)
        pooled.update(zip(readings, found, strict=True))
    return pooled


@compiled("step_group", "layout", "features", "is_stochastic")
def _update(
    step_group: Callable[..., Arrays],
    layout: StateLayout,
    features: _Features,
    is_stochastic: bool,
    state: State,
    batch: dict[str, Bags],
    gradients: Arrays,
    rate: Array,
    seeds: Array | None,
) -> State:
    step = state["step"]
    stepped = {part: dict(state[part]) for part in state if part != "step"}
    for group, readings in _readings(layout.groups, features, batch):
        dtypes = {gradients[name].dtype for name in readings}
        common = dtypes.pop() if len(dtypes) == 1 else sum_dtype(*dtypes)
        found = step_group(
            {part: state[part][group.name] for part in stepped},
            layout.rule,
            tuple(readings.values()),
            [batch[name] for name in readings],
            [gradients[name].astype(common) for name in readings],
            rate,
            step,
            _seeds_for(group, seeds) if is_stochastic else None,
        )
        for part, array in found.items():
            stepped[part][group.name] = array
    return stepped | {"step": jnp.minimum(step, arguments.MAX_COUNT - 1) + 1}


def _seeds_for(group: Group, of_key: Array | None) -> Array:
    """Without a key, the checksum keeps a group's bits apart from those of other sets."""
    if of_key is not None:
        return of_key
    return jnp.asarray(np.array([0, group.checksum], np.uint32).view(INT32))


def _readings(
    groups: tuple[Group, ...], features: _Features, batch: Mapping[str, Bags]
) -> Iterator[tuple[Group, dict[str, Reading]]]:
    """Each group that the batch reads, and how each of its features does."""
    for group in groups:
        spans = group.spans()
        readings = {
            name: Reading(spans[table], mode)
            for name, (table, mode) in features
            if name in batch and table in spans
        }
        if readings:
            yield group, readings

"""Many tables, looked up and updated together."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core import arguments
from jaxlp._core.arguments import Data, Sharding
from jaxlp._core.types import BF16, F16, Arrays
from jaxlp._rows.rounding import seeds_of
from jaxlp._rows.tables import calls, checks, migration, packing, pooling, stepping
from jaxlp._rows.tables.calls import Readers, Step
from jaxlp._rows.tables.checks import Bags, Reading
from jaxlp._rows.tables.optimizers import Optimizer, check_optimizer
from jaxlp._rows.tables.schema import Schema, schemas_of
from jaxlp._rows.tables.state import State, drawn, from_arrays, to_arrays, types_of
from jaxlp._rows.tables.table import Table
from jaxlp._rows.types import Feature


@dataclass(frozen=True, init=False)
class TableSet:
    """Describes embedding tables, the features that read them, and their optimizers.

    A training step calls `lookup`, differentiates the model in the pooled features, and gives those
    gradients to `update`. Only the rows that the batch names are touched, and each of the two
    methods makes one call for all the tables that agree in their width, dtype and optimizer.

    The set is static and hashable. Its arrays are in a separate `state`, which is a pytree of
    dictionaries whose layout does not depend on the devices.

    Args:
      shapes: A mapping from each table's name to its `(rows, width)`, or to a `Table`.
      features: A mapping from each feature's name to its `(table, mode)`, where `mode` is `"sum"`,
        `"mean"` or `"sqrtn"` as in `embedding_bag`, or `None` for a feature that is not pooled.
        Features may share a table. By default, each table has one `"sum"` feature of its own name.
      optimizer: An optimizer from `jaxlp.optim`, for each table that has none and is not frozen.
      dtype: The dtype of each table that has none. The optimizer's moments are always f32.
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

    optimizer: Optimizer | None
    dtype: np.dtype
    rounding: str
    _tables: tuple[tuple[str, Table], ...]
    _features: tuple[tuple[str, Reading], ...]
    _schemas: tuple[Schema, ...]

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, int] | Table],
        features: Mapping[str, Reading] | None = None,
        *,
        optimizer: Optimizer | None = None,
        dtype: DTypeLike = jnp.bfloat16,
        rounding: str = "stochastic",
    ) -> None:
        check_optimizer(optimizer)
        define = functools.partial(object.__setattr__, self)
        define("optimizer", optimizer)
        define("dtype", arguments.float_dtype("dtype", dtype))
        define("rounding", arguments.choice("rounding", rounding, "stochastic", "nearest"))
        tables = checks.check_tables_of_set(shapes, optimizer, self.dtype)
        define("_tables", tuple(tables.items()))
        define("_features", checks.check_features(features, tables))
        define("_schemas", schemas_of(tables))

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """Each table's `(rows, width)`."""
        return {name: (table.rows, table.width) for name, table in self._tables}

    @property
    def features(self) -> dict[str, Reading]:
        """Each feature's `(table, mode)`."""
        return dict(self._features)

    def init(self, key: Array, out_sharding: Sharding | None = None) -> State:
        """Returns a new state. A table is drawn from N(0, 1 / width), unless it has an `init_std`.

        Args:
          key: A PRNG key.
          out_sharding: The `PartitionSpec` or `NamedSharding` of a `[rows, width]` table. It does
            not change the values. A width that its mesh axes do not divide is left whole.
        """
        seeds = self._seeds(key)
        wish = arguments.sharding("out_sharding", out_sharding, ndim=2)
        return drawn(self._schemas, seeds, wish)

    def from_arrays(
        self, arrays: Mapping[str, Data], out_sharding: Sharding | None = None
    ) -> State:
        """Returns a state with a copy of these tables. Its moments and step count start anew.

        Args:
          arrays: A mapping from each table's name to its `[rows, width]` floats.
          out_sharding: As in `init`. By default, the tables that share a matrix and their
            moments are split as the largest of those tables is.
        """
        checked = checks.check_floats("arrays", arrays, self.shapes)
        wish = arguments.sharding("out_sharding", out_sharding, ndim=2)
        return from_arrays(self._schemas, self._packed, checked, wish)

    def to_arrays(self, state: State, out_sharding: Sharding | None = None) -> Arrays:
        """Returns a dictionary with a `[rows, width]` copy of each table.

        Args:
          state: The set's state. Only `state["tables"]` is read.
          out_sharding: As in `init`. By default, the tables are split as the state is. A table
            whose rows the mesh does not divide is split by columns, or failing that replicated.
        """
        tables = checks.check_tables(state, types_of(self._schemas))
        wish = arguments.sharding("out_sharding", out_sharding, ndim=2)
        return to_arrays(self._schemas, self._unpacked, tables, wish)

    def lookup(
        self, state: State, batch: Mapping[str, Data | Bags], dtype: DTypeLike | None = None
    ) -> Arrays:
        """Pools each feature's bags, as `embedding_bag` does.

        It is differentiable in the weights of `Bags`, and in the tables, whose gradient is dense.

        Args:
          state: The set's state. Only `state["tables"]` is read.
          batch: A mapping from any of the features to `[..., L]` ids or to `Bags`. An id of -1 is
            padding. Any other id outside the feature's own table makes its bag NaN. A feature that
            is not pooled takes `[...]` ids, and its padding reads zeros.
          dtype: The dtype of the results, by default that of each table.

        Returns:
          A dictionary with `[..., width]` values for each feature of the batch.
        """
        tables = checks.check_tables(state, types_of(self._schemas))
        features = self._batch(batch)
        given = None if dtype is None else arguments.float_dtype("dtype", dtype)
        of_groups = tuple(
            (readers, schema.dtype if given is None else given)
            for schema, readers in self._readers(features)
        )
        return calls.lookup(self._pool_features, of_groups, tables, features)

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
          gradients: The gradients of the results of `lookup`. Those of a frozen table's features
            may be left out.
          key: A PRNG key, which chooses other random bits for stochastic rounding. The bits also
            depend on the step count, so no key is needed, and one key can serve every step. With
            `rounding="nearest"` it has no effect.

        Returns:
          The new state.
        """
        state = checks.check_state("state", state, types_of(self._schemas))
        features, checked = self._moving(batch, gradients)
        steps = self._steps(features)
        optimizers = dict.fromkeys(table.optimizer for _, table in self._tables)
        of_each = {each: each.rates(state["step"]) for each in optimizers if each}
        rates = [of_each[optimizer] for _, optimizer in steps]
        seeds = None if key is None else seeds_of(key)
        static = self._step_rows, tuple(step for step, _ in steps)
        return calls.update(*static, rates, state, features, checked, seeds)

    def gradient_norm(
        self, batch: Mapping[str, Data | Bags], gradients: Mapping[str, Data]
    ) -> Array:
        """Returns the f32 L2 norm of the dense gradient of the tables that are not frozen.

        That is not the norm of `gradients`, since a row adds up those of all its uses. It holds no
        array of a table's size, and none with a row for each id. To clip the tables' gradient to a
        `limit`, multiply `gradients` by `minimum(1, limit / norm)`. The squares are summed in f32,
        so a norm above about 1e19 is infinite.

        Args:
          batch: As in `update`.
          gradients: As in `update`.

        Example:
          >>> tables = jaxlp.TableSet({"item": (3, 1)}, optimizer=jaxlp.optim.sgd(0.5))
          >>> batch = {"item": jnp.array([[0, 0, 0], [2, -1, -1]])}
          >>> print(tables.gradient_norm(batch, {"item": jnp.array([[1.0], [4.0]])}))
          5.0
        """
        features, checked = self._moving(batch, gradients)
        readers = tuple(readers for _, readers in self._readers(features))
        return calls.gradient_norm(self._sum_of_squares, readers, features, checked)

    def migrate(self, old_tables: "TableSet", old_state: State, key: Array | None = None) -> State:
        """Returns this set's state, from that of another set.

        A table that both sets have keeps its rows, cast to its new dtype as by `astype`. It keeps
        its moments if its optimizer is still SGD, Adagrad or Adam as before, with the same
        `row_wise`. The step count and the sharding carry over. A table may be dropped or gain rows,
        but may not lose any or change its width.

        Args:
          old_tables: The set that `old_state` belongs to.
          old_state: Its state, which stays as it is.
          key: A PRNG key that `init` has not used, from which new tables and new rows are drawn.
            None is needed if there are none, or if they start from zeros.
        """
        if not isinstance(old_tables, TableSet):
            raise TypeError(f"old_tables must be a TableSet; got {type(old_tables).__name__}")
        old = old_tables._schemas
        old_state = checks.check_state("old_state", old_state, types_of(old))
        migration.check_migration(old, self._schemas, has_key=key is not None)
        seeds = None if key is None else self._seeds(key)
        return migration.migrated(old, old_state, self._schemas, self._carried_over, seeds)

    # What `jaxlp.reference` replaces.
    _packed = staticmethod(packing.packed)
    _unpacked = staticmethod(packing.unpacked)
    _carried_over = staticmethod(packing.carried_over)
    _pool_features = staticmethod(pooling.pool_features)
    _step_rows = staticmethod(stepping.step_rows)
    _sum_of_squares = staticmethod(stepping.sum_of_squares)

    def _seeds(self, key: Array) -> Array:
        return seeds_of(key, 4 * len(self._schemas)).reshape(-1, 4)

    def _batch(self, batch: Mapping[str, Data | Bags]) -> dict[str, Feature]:
        return checks.check_batch(batch, self.features, [schema.group for schema in self._schemas])

    def _moving(
        self, batch: Mapping[str, Data | Bags], gradients: Mapping[str, Data]
    ) -> tuple[dict[str, Feature], Arrays]:
        """The features of the tables that are not frozen, and their gradients."""
        tables = self._table_of_each_feature()
        frozen = [name for name, table in tables.items() if table.frozen]
        features = {name: x for name, x in self._batch(batch).items() if not tables[name].frozen}
        shapes = {name: (*x.bags_shape, tables[name].width) for name, x in features.items()}
        return features, checks.check_gradients(gradients, shapes, frozen)

    def _table_of_each_feature(self) -> dict[str, Table]:
        tables = dict(self._tables)
        return {name: tables[table] for name, (table, _) in self._features}

    def _readers(self, batch: Collection[str]) -> list[tuple[Schema, Readers]]:
        """For each group that the batch reads."""
        found = []
        for schema in self._schemas:
            tables = dict(schema.group.tables)
            names = tuple(n for n, (table, _) in self._features if n in batch and table in tables)
            if names:
                found.append((schema, Readers(schema.group, names)))
        return found

    def _steps(self, batch: Collection[str]) -> list[tuple[Step, Optimizer]]:
        """One for each optimizer of each group."""
        tables = self._table_of_each_feature()
        steps = []
        for schema, (group, names) in self._readers(batch):
            is_stochastic = self.rounding == "stochastic" and schema.dtype in (BF16, F16)
            for optimizer in dict.fromkeys(tables[name].optimizer for name in names):
                assert optimizer is not None
                own = Readers(group, tuple(n for n in names if tables[n].optimizer == optimizer))
                steps.append((Step(own, optimizer.rule, is_stochastic), optimizer))
        return steps

"""Many tables, looked up and updated together."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from jaxlp._core import arguments
from jaxlp._core.arguments import Data, Sharding, compiled
from jaxlp._core.specs import Spec, part_of
from jaxlp._core.types import F32, INT32, Arrays, Shape, sum_dtype
from jaxlp._rows import table_arguments
from jaxlp._rows.features import Bags, Reading, shape_of_bags
from jaxlp._rows.group import Group
from jaxlp._rows.optimizers import Optimizer
from jaxlp._rows.pool_features import pool_features
from jaxlp._rows.rounding import mix, seeds_of
from jaxlp._rows.step_rows import step_rows

State: TypeAlias = dict[str, Any]

_Tree = TypeVar("_Tree")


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
    _groups: tuple[Group, ...]
    _features: tuple[tuple[str, tuple[str, str]], ...]

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, int]],
        features: Mapping[str, tuple[str, str]] | None = None,
        *,
        optimizer: Optimizer,
        dtype: DTypeLike = jnp.bfloat16,
    ) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must come from jaxlp.optim; got {type(optimizer).__name__}")
        define = functools.partial(object.__setattr__, self)
        define("optimizer", optimizer)
        define("dtype", arguments.float_dtype("dtype", dtype))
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
        return self._placed(TableSet._drawn, seeds, out_sharding)

    def from_arrays(
        self, arrays: Mapping[str, Data], out_sharding: Sharding | None = None
    ) -> State:
        """Returns a state with a copy of these tables. Its moments and step count are 0.

        Args:
          arrays: A mapping from each table's name to its `[rows, width]` floats.
          out_sharding: As in `init`.
        """
        checked = table_arguments.check_floats("arrays", arrays, self.shapes)
        return self._placed(TableSet._packed, checked, out_sharding)

    def to_arrays(self, state: State) -> Arrays:
        """Returns a dictionary with a `[rows, width]` copy of each table."""
        return self._unpacked(table_arguments.check_tables(state, self._types()))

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
        return self._lookup(
            table_arguments.check_tables(state, self._types()),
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

        Args:
          state: A state from `init`, `from_arrays` or an earlier update.
          batch: The batch given to `lookup`. Padding, bad ids and bad offsets move no row.
          gradients: The gradients of the results of `lookup`. A NaN in them reaches the tables.
          key: A PRNG key. With one, 16-bit tables are rounded stochastically, so that updates
            smaller than their spacing still move them on average. The step count is mixed into it,
            so one key can serve every step.

        Returns:
          The new state.
        """
        state = table_arguments.check_state("state", state, self._types())
        bags = table_arguments.check_batch(batch, self.features)
        shapes = {
            name: (*shape_of_bags(bags[name]), group.width)
            for group, readings in self._readings(bags)
            for name in readings
        }
        checked = table_arguments.check_floats("gradients", gradients, shapes)
        return self._update(state, bags, checked, None if key is None else seeds_of(key))

    # What `jaxlp.reference` replaces.
    _pool_features = staticmethod(pool_features)
    _step_rows = staticmethod(step_rows)

    @compiled("self", "dtype")
    def _lookup(self, tables: Arrays, batch: dict[str, Bags], dtype: np.dtype) -> Arrays:
        pooled: Arrays = {}
        for group, readings in self._readings(batch):
            bags = [batch[name] for name in readings]
            found = self._pool_features(tables[group.name], tuple(readings.values()), bags, dtype)
            pooled.update(zip(readings, found, strict=True))
        return pooled

    @compiled("self")
    def _update(
        self, state: State, batch: dict[str, Bags], gradients: Arrays, seeds: Array | None
    ) -> State:
        step = state["step"]
        factors = self.optimizer.factors(step)
        stepped = {part: dict(state[part]) for part in state if part != "step"}
        for group, readings in self._readings(batch):
            dtypes = {gradients[name].dtype for name in readings}
            common = dtypes.pop() if len(dtypes) == 1 else sum_dtype(*dtypes)
            found = self._step_rows(
                {part: state[part][group.name] for part in stepped},
                self.optimizer.rule,
                tuple(readings.values()),
                [batch[name] for name in readings],
                [gradients[name].astype(common) for name in readings],
                factors,
                None if seeds is None else _own_seeds(seeds, step, group.width),
            )
            for part, array in found.items():
                stepped[part][group.name] = array
        return stepped | {"step": jnp.minimum(step, arguments.MAX_COUNT - 1) + 1}

    def _readings(self, batch: Mapping[str, Bags]) -> Iterator[tuple[Group, dict[str, Reading]]]:
        """Each group that the batch reads, and how each of its features does."""
        for group in self._groups:
            spans = group.spans()
            readings = {
                name: Reading(spans[table], mode)
                for name, (table, mode) in self._features
                if name in batch and table in spans
            }
            if readings:
                yield group, readings

    def _types(self) -> State:
        """The layout of a state."""
        types: State = {"step": jax.ShapeDtypeStruct((), INT32), "tables": {}}
        for group in self._groups:
            moments = self.optimizer.rule.moment_shapes(group.rows, group.width)
            shapes: dict[str, Shape] = {"tables": (group.rows, group.width), **moments}
            for part, shape in shapes.items():
                dtype = self.dtype if part == "tables" else F32
                types.setdefault(part, {})[group.name] = jax.ShapeDtypeStruct(shape, dtype)
        return types

    def _started(self, tables: Arrays) -> State:
        zeros = jax.tree.map(lambda type_: jnp.zeros(type_.shape, type_.dtype), self._types())
        return zeros | {"tables": tables}

    def _drawn(self, seeds: Array) -> State:
        pairs = zip(self._groups, seeds, strict=True)
        return self._started({group.name: group.drawn(own, self.dtype) for group, own in pairs})

    def _packed(self, arrays: Arrays) -> State:
        return self._started({g.name: g.packed(arrays, self.dtype) for g in self._groups})

    @compiled("self")
    def _unpacked(self, tables: Arrays) -> Arrays:
        found = [group.unpacked(tables[group.name]) for group in self._groups]
        return {name: array for arrays in found for name, array in arrays.items()}

    def _placed(
        self, make: Callable[["TableSet", _Tree], State], source: _Tree, wish: Sharding | None
    ) -> State:
        sharding = arguments.sharding("out_sharding", wish, ndim=2)
        if sharding is None:
            return compiled("self")(make)(self, source)
        return _made_in_parts(functools.partial(make, self), source, self._types(), sharding)


def _made_in_parts(
    make: Callable[[_Tree], State], source: _Tree, types: State, sharding: jax.NamedSharding
) -> State:
    """Each device makes only its own part of the state, which has these `types`."""
    mesh, spec = sharding.mesh, sharding.spec.partitions

    def shardings(mesh: Mesh | AbstractMesh, spec: Spec) -> State:
        return jax.tree.map(lambda x: jax.NamedSharding(mesh, jax.P(*spec[: x.ndim])), types)

    def on_auto_axes(source: _Tree) -> State:
        auto = jax.sharding.get_abstract_mesh() if mesh.explicit_axes else mesh
        return jax.lax.with_sharding_constraint(make(source), shardings(auto, spec))

    function = on_auto_axes
    if mesh.explicit_axes:
        explicit = part_of(sharding.spec, mesh.explicit_axes).partitions
        function = jax.sharding.auto_axes(function, out_sharding=shardings(mesh, explicit))
    if isinstance(mesh, Mesh):  # It need not be set, so this is how `jit` learns its devices.
        return jax.jit(function, out_shardings=shardings(mesh, spec))(source)
    return jax.jit(function)(source)


def _own_seeds(seeds: Array, step: Array, width: int) -> Array:
    """Other seeds for each step and each group."""
    salt = mix(mix(step.view(jnp.uint32)) + np.uint32(width))
    return mix(seeds.view(jnp.uint32) + salt).view(INT32)

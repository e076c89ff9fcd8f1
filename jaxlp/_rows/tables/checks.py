"""What a `TableSet` is given, and the checks of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array

from jaxlp._core import arguments
from jaxlp._core.arguments import Data, compiled
from jaxlp._core.records import omit
from jaxlp._core.types import Arrays, Shape, is_float
from jaxlp._rows.lookup import check_bags, check_weights
from jaxlp._rows.tables.group import Group
from jaxlp._rows.tables.optimizers import Optimizer
from jaxlp._rows.tables.table import Table, check_sizes
from jaxlp._rows.types import PADDING, Feature

Reading: TypeAlias = tuple[str, str | None]  # A feature's table and mode.


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Bags:
    """Holds one feature of a `TableSet`'s batch, when its bags are ragged or have weights.

    It is a pytree, and its arrays mean what they do in `embedding_bag`.

    Attributes:
      ids: `[..., L]` integers for bags of `L` ids each, or `[..., n]` with `offsets`.
      offsets: `[..., B + 1]` integers. Bag `b` is `ids[offsets[b]:offsets[b + 1]]`.
      weights: Factors shaped like `ids`, which are 1 by default. A feature that is not pooled may
        have them too.
    """

    ids: Any
    offsets: Any = None
    weights: Any = None


jax.export.register_pytree_node_serialization(
    Bags,
    serialized_name="jaxlp.Bags",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def _require_mapping(name: str, value: object) -> None:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise TypeError(f"{name} must be a mapping whose keys are strings; got {value!r:.80}")


def _require_keys(
    name: str, value: Mapping[str, Any], keys: Collection[str], why: str = ""
) -> None:
    _require_mapping(name, value)
    if set(value) != set(keys):
        raise ValueError(f"{name} must have the keys {sorted(keys)}; got {sorted(value)}{why}")


def _two_values(name: str, value: Any, described: str) -> Sequence[Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name} must be a pair {described}; got {value!r}")
    return value


def check_tables_of_set(
    shapes: Mapping[str, tuple[int, int] | Table], optimizer: Optimizer | None, dtype: np.dtype
) -> dict[str, Table]:
    """Each with its dtype, and with its optimizer unless it is frozen."""
    _require_mapping("shapes", shapes)
    tables = {}
    for key, table in sorted(shapes.items()):
        name = f"shapes[{key!r}]"
        if not isinstance(table, Table):
            table = Table(
                *check_sizes(name, *_two_values(name, table, "(rows, width), or a Table"))
            )
        own = None if table.frozen else table.optimizer or optimizer
        if own is None and not table.frozen:
            raise TypeError(f"optimizer must be given to the set or to {name}, which is not frozen")
        tables[key] = replace(
            table, optimizer=own, dtype=dtype if table.dtype is None else table.dtype
        )
    return tables


def check_features(
    features: Mapping[str, Reading] | None, tables: Collection[str]
) -> tuple[tuple[str, Reading], ...]:
    """Each feature's table and mode, in the order of the tables' rows."""
    if features is None:
        features = {table: (table, "sum") for table in tables}
    _require_mapping("features", features)
    checked = []
    for feature, entry in features.items():
        name = f"features[{feature!r}]"
        table, mode = _two_values(name, entry, "(table, mode)")
        if not isinstance(table, str) or table not in tables:
            raise ValueError(f"the table of {name} must be one of {sorted(tables)}; got {table!r}")
        if mode is not None:
            arguments.choice(
                f"the mode of {name}, unless it is None,", mode, "sum", "mean", "sqrtn"
            )
        checked.append((table, feature, mode))
    return tuple((feature, (table, mode)) for table, feature, mode in sorted(checked))


def check_batch(
    batch: Mapping[str, Data | Bags],
    features: Mapping[str, Reading],
    groups: Sequence[Group],
) -> dict[str, Feature]:
    _require_mapping("batch", batch)
    spans = {table: span for group in groups for table, span in group.spans().items()}
    checked = {}
    for feature, entry in batch.items():
        if feature not in features:
            raise ValueError(f"batch must have keys among {sorted(features)}; got {feature!r}")
        bags = entry if isinstance(entry, Bags) else Bags(entry)
        table, mode = features[feature]
        try:
            ids, _ = arguments.indices("ids", bags.ids, PADDING)
            found = (
                check_bags(ids, bags.offsets, bags.weights, mode) if mode else _unpooled(ids, bags)
            )
        except (TypeError, ValueError) as error:
            raise type(error)(f"batch[{feature!r}]: {error}") from None
        checked[feature] = replace(found, span=spans[table])
    return checked


def _unpooled(ids: Array, bags: Bags) -> Feature:
    """Each id is a bag of its own."""
    if bags.offsets is not None:
        raise ValueError("offsets need a mode that pools; got None")
    weights = None if bags.weights is None else check_weights(bags.weights, ids)
    return _bags_of_one(ids, weights)


@compiled()
def _bags_of_one(ids: Array, weights: Array | None) -> Feature:
    return Feature(ids[..., None], None, None if weights is None else weights[..., None])


def check_floats(name: str, arrays: Mapping[str, Data], shapes: Mapping[str, Shape]) -> Arrays:
    """Floats of these shapes. NumPy's stay on the host, since a table may not fit one device."""
    _require_keys(name, arrays, shapes)
    checked = {key: _floats(f"{name}[{key!r}]", arrays[key]) for key in shapes}
    for key, shape in shapes.items():
        if checked[key].shape != shape:
            raise ValueError(f"{name}[{key!r}] must have shape {shape}; got {checked[key].shape}")
    return checked


def check_gradients(
    gradients: Mapping[str, Data], shapes: Mapping[str, Shape], frozen: Collection[str]
) -> Arrays:
    """Those of `frozen` features may be there or not, and are not looked at."""
    _require_mapping("gradients", gradients)
    return check_floats("gradients", omit(gradients, frozen), shapes)


def _floats(name: str, value: Data) -> Any:
    if isinstance(value, np.ndarray) and arguments.are_floats(value.dtype):
        return np.asarray(value, jax.dtypes.canonicalize_dtype(value.dtype))
    return arguments.float_array(name, value)


def check_state(name: str, state: Any, types: Any) -> Any:
    """Arrays that have `types`, which is a `ShapeDtypeStruct` or dictionaries of them."""
    if isinstance(types, Mapping):
        _require_keys(name, state, types, ". Is it the state of other tables or another optimizer?")
        return {key: check_state(f"{name}[{key!r}]", state[key], types[key]) for key in types}
    convert = arguments.parameter if is_float(types.dtype) else arguments.real_array
    array = convert(name, state)
    if (array.shape, array.dtype) != (types.shape, types.dtype):
        raise ValueError(
            f"{name} must be {types.dtype} of shape {types.shape}; "
            f"got {array.dtype} of shape {array.shape}"
        )
    return array


def check_tables(state: Mapping[str, Any], types: Mapping[str, Any]) -> Arrays:
    """The matrices of a state, which may lack its other entries."""
    _require_mapping("state", state)
    return check_state("state['tables']", state.get("tables"), types["tables"])

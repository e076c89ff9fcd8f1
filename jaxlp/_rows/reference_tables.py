"""What a `TableSet` means. This takes a dense gradient of all the tables, and steps every row."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp import _rows
from jaxlp._core.arithmetic import positions
from jaxlp._core.specs import resharded, spec_of
from jaxlp._core.types import Arrays, sum_dtype
from jaxlp._rows.features import Bags, Reading
from jaxlp._rows.group import stored_rows
from jaxlp._rows.optimizers import Rule
from jaxlp._rows.reference import embedding_bag
from jaxlp._rows.rounding import rounded
from jaxlp._rows.types import PADDING


def _pool_features(
    table: Array, readings: Sequence[Reading], batch: Sequence[Bags], dtype: np.dtype
) -> list[Array]:
    return [
        embedding_bag(
            table,
            stored_rows(bags.ids, reading.span, table.shape[0]),
            bags.offsets,
            mode=reading.mode,
            weights=bags.weights,
            dtype=dtype,
            padding_idx=PADDING,
        )
        for reading, bags in zip(readings, batch, strict=True)
    ]


def _step_rows(
    state: Arrays,
    rule: Rule,
    readings: Sequence[Reading],
    batch: Sequence[Bags],
    gradients: Sequence[Array],
    factors: Array,
    seeds: Array | None,
) -> Arrays:
    table = state["tables"]
    wide = sum_dtype(table.dtype, gradients[0].dtype)

    def pulled(readings: Sequence[Reading], batch: Sequence[Bags], terms: Sequence[Array]) -> Array:
        zeros = jnp.zeros(table.shape, wide)
        pooled, pull = jax.vjp(lambda x: _pool_features(x, readings, batch, wide), zeros)
        pairs = zip(terms, pooled, strict=True)
        (gradient,) = pull([resharded(term.astype(wide), spec_of(x)) for term, x in pairs])
        return gradient

    uses = pulled(
        [reading._replace(mode="sum") for reading in readings],
        [Bags(bags.ids, bags.offsets) for bags in batch],
        [jnp.ones_like(gradient) for gradient in gradients],
    )
    whole = jax.tree.map(resharded, state)
    moved = rule.stepped(whole, pulled(readings, batch, gradients), factors)
    moved["tables"] = rounded(moved["tables"], table.dtype, seeds, positions(table.shape, 0))

    def where_named(part: str) -> Array:
        old = whole[part]
        is_named = (uses if old.ndim == 2 else uses[:, 0]) > 0
        return resharded(
            jnp.where(is_named, moved[part].astype(old.dtype), old), spec_of(state[part])
        )

    return {part: where_named(part) for part in state}


class TableSet(_rows.TableSet):
    __doc__ = _rows.TableSet.__doc__
    _pool_features = staticmethod(_pool_features)
    _step_rows = staticmethod(_step_rows)

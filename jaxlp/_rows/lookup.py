"""What the options of a lookup mean, for `embedding` and `embedding_bag` alike."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core import arguments
from jaxlp._core.arguments import Data, Sharding
from jaxlp._core.sharding.specs import NO_SPEC, part_of, resharded, spec_of
from jaxlp._core.sharding.split import Split
from jaxlp._rows.quantized import Matrices, Quantized, check_matrix
from jaxlp._rows.slots import SinkType
from jaxlp._rows.sums.operations import SumRows, Terms, rows_or_zeros
from jaxlp._rows.sums.updates import compact_ids
from jaxlp._rows.types import BAD_ID, Feature, Side, Source, is_id


@dataclass(frozen=True)
class Lookup:
    dtype: np.dtype
    padding_id: int | None
    max_norm: float | None
    scale_grad_by_freq: bool
    vocabulary: Split
    sharding: jax.NamedSharding | None = None

    def placing(self, out_sharding: Sharding | None, ndim: int) -> "Lookup":
        """The same lookup, with this sharding for a result that has `ndim` axes."""
        return replace(self, sharding=arguments.sharding("out_sharding", out_sharding, ndim))

    def spec(self, table: Matrices) -> jax.P:
        """The result's spec on Explicit axes, so that an operation sends each part there."""
        mesh = jax.typeof(jax.tree.leaves(table)[0]).sharding.mesh
        if self.sharding is None or self.sharding.mesh.abstract_mesh != mesh:
            return NO_SPEC
        return part_of(self.sharding.spec, mesh.explicit_axes) if mesh.explicit_axes else NO_SPEC

    def is_kept(self, ids: Array) -> Array:
        """Whether each id is anything but padding."""
        return ~is_id(ids, self.padding_id)

    def agreed(self, ids: Array) -> Array:
        """Makes bad ids of those that differ between the devices that split the vocabulary."""
        return self.vocabulary.agreed(ids, BAD_ID - 1 if self.padding_id == BAD_ID else BAD_ID)

    def inverse_counts(self, ids: Array, dtype: np.dtype) -> Array:
        """For each id, one over the number of times that it occurs."""
        # Under `vmap`, each example has its own counts, so they must not be as many as the rows.
        ids, row_count = compact_ids(ids, self.vocabulary.total)
        count = SumRows(SinkType(Side(), 0, row_count, dtype), linear=True)
        counts = count(Terms(Source(jnp.ones(1, dtype)), sink_ids=ids))
        return 1 / jnp.maximum(rows_or_zeros(counts, ids, dtype)[..., 0], 1)


def check_lookup(
    table: Data | Quantized,
    ids: Data,
    dtype: DTypeLike | None,
    padding_idx: int | None,
    max_norm: float | None = None,
    scale_grad_by_freq: bool = False,
    vocab_axis_name: Hashable | None = None,
) -> tuple[Matrices, Array, Lookup]:
    table = check_matrix("table", table)
    by_frequency = arguments.flag("scale_grad_by_freq", scale_grad_by_freq)
    padding_idx = arguments.optional_integer("padding_idx", padding_idx)
    ids, padding_id = arguments.indices("ids", ids, padding_idx)
    lookup = Lookup(
        dtype=arguments.float_dtype("dtype", table.dtype if dtype is None else dtype),
        padding_id=padding_id,
        max_norm=arguments.optional_positive("max_norm", max_norm),
        scale_grad_by_freq=by_frequency and not isinstance(table, Quantized),
        vocabulary=arguments.vocabulary(vocab_axis_name, table.shape[0]),
    )
    return table, ids, lookup


def check_bags(ids: Array, offsets: Data | None, weights: Data | None, mode: str) -> Feature:
    arguments.choice("mode", mode, "sum", "mean", "sqrtn", "max")
    if ids.ndim == 0:
        raise ValueError("ids must have shape [..., L]; got a scalar")
    if offsets is not None:
        offsets, _ = arguments.indices("offsets", offsets)
        if offsets.ndim == 0 or offsets.shape[-1] == 0:
            raise ValueError(f"offsets must have shape [..., B + 1]; got {offsets.shape}")
        if offsets.shape[:-1] != ids.shape[:-1]:
            raise ValueError(
                f"offsets must have the leading axes of ids, {ids.shape[:-1]}; got {offsets.shape}"
            )
        arguments.check_count("ids", ids.size + offsets.size, "elements together with offsets")
        offsets = resharded(offsets, (*spec_of(ids)[:-1], None))
    if weights is None:
        return Feature(ids, offsets, None, mode)
    if mode == "max":
        raise ValueError("weights need mode 'sum', 'mean' or 'sqrtn'; got 'max'")
    return Feature(ids, offsets, check_weights(weights, ids), mode)


def check_weights(weights: Data, ids: Array) -> Array:
    weights = arguments.real_array("weights", weights)
    if weights.shape != ids.shape:
        raise ValueError(f"weights must have the ids' shape {ids.shape}; got {weights.shape}")
    return resharded(weights, spec_of(ids))

"""One device's share of a vocabulary that is split, in order, over mesh axes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxlp._dense.cross_entropy import NO_LABEL, SKIP_ROW, Classes, Statistics, Sums
from jaxlp._dense.rows import BAD_ID, PADDING
from jaxlp._types import MeshAxes


@dataclasses.dataclass(frozen=True)
class Share:
    """The rows of a table, or the columns of logits, that this device holds.

    Attributes:
      axes: the mesh axes, major first. With none, this device has the whole vocabulary.
      length: how many rows or columns each device holds.
      total: how many of all those are real. The rest is padding.
    """

    axes: MeshAxes
    length: Any
    total: Any

    @property
    def start(self) -> Any:
        return jax.lax.axis_index(self.axes) * self.length if self.axes else 0

    def ids(self, ids: Array, padding_id: int | None, *, read_padding: bool = False) -> Array:
        """Ids into this share. Padding, and rows that other devices hold, become PADDING."""
        valid = (ids >= 0) & (ids < self.total)
        local = self._local(ids, jnp.where(valid, PADDING, BAD_ID))
        if padding_id is None:
            return local
        return jnp.where((ids == padding_id) & ~(valid & read_padding), PADDING, local)

    def classes(self, labels: Array, class_weights: Array) -> Classes:
        """Takes the whole vocabulary's labels and weights."""
        if not self.axes:
            return Classes(labels, class_weights, jnp.zeros(0, jnp.int32))
        if class_weights.shape[-1] != 0:
            padding = self.length * jax.lax.axis_size(self.axes) - self.total
            padded = jnp.pad(class_weights, [(0, 0)] * (class_weights.ndim - 1) + [(0, padding)])
            class_weights = jax.lax.dynamic_slice_in_dim(padded, self.start, self.length, -1)
        labels = self._local(labels, jnp.where(labels == SKIP_ROW, SKIP_ROW, NO_LABEL))
        return Classes(
            labels, class_weights, jnp.clip(self.total - self.start, 0, self.length)[None]
        )

    def number(self, own: Statistics) -> Statistics:
        """Counts `argmax` from the start of the whole vocabulary."""
        return own._replace(argmax=own.argmax + self.start)

    def merge(
        self, own: Statistics, class_weights: Array, over: MeshAxes, smoothing: bool
    ) -> Statistics:
        """The statistics of the shares along `over`, from each one's own. Differentiable."""
        if not over:
            return own
        row_max = jax.lax.pmax(own.max, over)
        rise = row_max - own.max
        rest, label_logit, gap = own.sums
        if smoothing:
            _, weights, limit = self.classes(own.argmax, class_weights)
            weight = weights.sum(-1) if weights.shape[-1] != 0 else limit[0].astype(gap.dtype)
            weight = jnp.expand_dims(weight, range(weight.ndim, gap.ndim))
            gap += jnp.where(weight == 0, 0, weight * rise)
        sums = jax.lax.psum(jnp.stack([rest * jnp.exp(-rise), label_logit, gap]), over)
        first = jax.lax.pmin(jnp.where(rise == 0, own.argmax, jnp.iinfo(jnp.int32).max), over)
        return Statistics(row_max, Sums(*sums), first)

    def _local(self, indices: Array, elsewhere: Array) -> Array:
        local = indices - self.start
        here = (indices >= 0) & (indices < self.total) & (local >= 0) & (local < self.length)
        return jnp.where(here, local, elsewhere).astype(jnp.int32)

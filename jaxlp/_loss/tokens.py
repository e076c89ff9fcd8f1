"""What a call says about each token: whether it counts, its label, weight and temperature."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arithmetic import mean_of
from jaxlp._core.specs import resharded, rows_at, spec_of, varying_axes, varying_over
from jaxlp._core.total import TOTAL
from jaxlp._core.types import Arrays, pick
from jaxlp._core.weighting import is_dropped, over_the_rest, weighted
from jaxlp._loss.logits import Source
from jaxlp._loss.temperature import scales_of
from jaxlp._loss.types import NO_LABEL, RowOptions, Shaping


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """`given` holds the checked arguments that do not have their defaults.

    `sharding` is that of the tokens over Explicit mesh axes, if any array has one.
    """

    source: Source
    given: Arrays
    ignore_index: int | None = dataclasses.field(default=None, metadata={"static": True})
    sharding: jax.NamedSharding | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def skip_label(self) -> int:
        """Usually `ignore_index`, so that the kernels can take the labels as they come."""
        return self.ignore_index if self.ignore_index is not None and self.ignore_index < 0 else -1

    def each(self, name: str) -> Array:
        """An argument with a value for each token."""
        return jnp.broadcast_to(self.given[name], self.source.tokens)

    @property
    def labels(self) -> Array:
        """`skip_label` where the token is ignored. Without labels, the others hold NO_LABEL."""
        labels = jnp.broadcast_to(
            np.int32(NO_LABEL), self.source.tokens, out_sharding=self.sharding
        )
        if "labels" in self.given:
            labels = self._marked(self.given["labels"])
        if "labels" in self.given and self.has_weights:  # A weight of 0 excuses a bad label.
            counts = self.source.classes.contains(labels) | (self.each("weights") != 0)
            labels = jnp.where(counts, labels, self.skip_label)
        if "ids" in self.given and self.picks.shape[-1] != 0:
            labels = jnp.where((self.picks == self.skip_label).all(-1), self.skip_label, labels)
        for name in self._masks:
            labels = jnp.where(self.each(name).astype(bool), labels, self.skip_label)
        return self.source.classes.agreed(labels, NO_LABEL)

    @property
    def has_weights(self) -> bool:
        """Bool weights are only a mask."""
        return "weights" in self.given and self.given["weights"].dtype != bool

    @property
    def _masks(self) -> list[str]:
        return [*pick(self.given, ["mask"] if self.has_weights else ["mask", "weights"])]

    @property
    def may_skip(self) -> bool:
        excuses = "labels" in self.given and self.has_weights
        return self.ignore_index is not None or bool(self._masks) or excuses

    @property
    def picks(self) -> Array:
        """The ids, with an axis for them."""
        ids = self.source.classes.agreed(self._marked(self.given["ids"]), NO_LABEL)
        return ids[..., None] if ids.ndim == len(self.source.tokens) else ids

    def _marked(self, labels: Array) -> Array:
        if self.ignore_index == self.skip_label:
            return labels
        others = jnp.where(labels < 0, NO_LABEL, labels)
        if self.ignore_index is None:
            return others
        return jnp.where(labels == self.ignore_index, self.skip_label, others)

    @property
    def kept(self) -> Array:
        return self.labels != self.skip_label

    @property
    def class_weights(self) -> Array | None:
        if "class_weights" not in self.given:
            return None
        weights = jax.lax.stop_gradient(self.given["class_weights"]).astype(self.source.wide)
        return self.source.classes.agreed(resharded(weights), jnp.nan)

    @property
    def label_weights(self) -> Array:
        """The class weight of each token's label. Any other token counts as 1."""
        if self.class_weights is None or "labels" not in self.given:
            return jnp.ones_like(self.labels, self.source.wide)
        is_class = self.source.classes.contains(self.labels)
        at_label = rows_at(self.class_weights, jnp.where(is_class, self.labels, 0))
        return jnp.where(is_class, at_label, 1)

    def weights(self, reduction: str) -> Array:
        """0 where the token is ignored. For a mean, they are divided by their total size."""
        wide = self.source.wide
        weights = (
            self.each("weights").astype(wide) if "weights" in self.given else jnp.ones((), wide)
        )
        weights = self.source.classes.agreed(jnp.where(self.kept, weights, 0), jnp.nan)
        if reduction != "mean":
            return weights
        return mean_of(weights, (abs(weights) * self.label_weights).sum())

    def dropped_share(self, losses: Array, reduction: str) -> Array | None:
        """The part of a mean's divisor that comes from weights of 0 on infinite `losses`."""
        if reduction != "mean" or not self.has_weights:
            return None
        weights = self.weights(reduction)
        shares = resharded(weights * self.label_weights, spec_of(losses))
        return jnp.where(is_dropped(weights, losses), shares, 0).sum()

    def reduced(self, found: Arrays, reduction: str) -> Array:
        """From each token's `loss`. A loop may have found their weighted sum already, as TOTAL."""
        losses = found["loss"]
        if TOTAL in found:
            return over_the_rest(found[TOTAL], self.dropped_share(losses, reduction))
        counted = self
        if self.has_weights:
            counted = self.without(is_dropped(self.weights("sum"), losses))
        terms = weighted(counted.weights(reduction), losses)
        return terms if reduction == "none" else terms.sum()

    def without(self, dropped: Array) -> "Tokens":
        kept = self.kept
        mask = kept & ~resharded(dropped, spec_of(kept))
        return dataclasses.replace(self, given=self.given | {"mask": mask})

    def scalar(self, name: str) -> Array:
        return self.source.classes.agreed(self.given[name].astype(self.source.wide), jnp.nan)

    def scales(self, factor: float = 1.0) -> Arrays:
        """The SCALES for `factor / temperature`. Nothing, if that is just 1."""
        wide = self.source.wide
        if "temperature" not in self.given:
            return {"row_scale": jnp.full_like(self.labels, factor, wide)} if factor != 1 else {}
        temperature = jnp.where(self.kept, self.each("temperature").astype(wide), 1)
        return scales_of(self.source.classes.agreed(temperature, jnp.nan), factor)

    @property
    def _folds_scale(self) -> bool:
        """In `row_scale`, a positive scale costs the kernels nothing."""
        return self.source.shaping.softcap is None and self.source.shaping.scale > 0

    def row_options(self, around_top: bool) -> RowOptions:
        return RowOptions(
            self.source.classes,
            Shaping() if self._folds_scale else self.source.shaping,
            smoothing="label_smoothing" in self.given,
            around_top=around_top,
            skip_label=self.skip_label,
            may_skip=self.may_skip,
        )

    def row_operands(self) -> Arrays:
        """The small operands of a softmax with `row_options`."""
        x = {"labels": self.labels}
        x |= self.scales(self.source.shaping.scale if self._folds_scale else 1)
        if "ids" in self.given:
            x["picks"] = self.picks
        weights = self.class_weights
        if weights is not None and ("label_smoothing" in self.given or "targets" in self.given):
            x["class_weights"] = weights
        return x


def own_logits(source: Source) -> Array:
    """Typed as this device's own, so that its gradient is too."""
    return varying_over(varying_axes(source.classes.start), source.arrays["logits"])

"""What a call says about each token: whether it counts, its label, weight and temperature."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core.arguments import Constant
from jaxlp._core.arithmetic import mean_of
from jaxlp._core.specs import resharded, rows_at, varying_axes, varying_over
from jaxlp._core.types import Arrays, pick
from jaxlp._loss.logits import Source
from jaxlp._loss.types import NO_LABEL, RowOptions, Shaping

Given = dict[str, Array | Constant]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tokens:
    """`given` holds the checked arguments that do not have their defaults.

    `sharding` is that of the tokens over Explicit mesh axes, if any array has one.
    """

    source: Source
    given: Given
    ignore_index: int | None = dataclasses.field(default=None, metadata={"static": True})
    sharding: jax.NamedSharding | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def skip_label(self) -> int:
        """Usually `ignore_index`, so that the kernels can take the labels as they come."""
        return self.ignore_index if self.ignore_index is not None and self.ignore_index < 0 else -1

    def array(self, name: str) -> Array:
        value = self.given[name]
        return jnp.asarray(value.value, self.source.wide) if isinstance(value, Constant) else value

    def each(self, name: str) -> Array:
        """An argument with a value for each token."""
        return jnp.broadcast_to(self.array(name), self.source.tokens)

    @property
    def labels(self) -> Array:
        """`skip_label` where the token is ignored. Without labels, the others hold NO_LABEL."""
        labels = jnp.broadcast_to(
            np.int32(NO_LABEL), self.source.tokens, out_sharding=self.sharding
        )
        if "labels" in self.given:
            labels = self._marked(self.array("labels"))
        if "ids" in self.given and self.picks.shape[-1] != 0:
            labels = jnp.where((self.picks == self.skip_label).all(-1), self.skip_label, labels)
        for name in self._masks:
            labels = jnp.where(self.each(name).astype(bool), labels, self.skip_label)
        return self.source.classes.agreed(labels, NO_LABEL)

    @property
    def _masks(self) -> list[str]:
        bool_weights = "weights" in self.given and self.array("weights").dtype == bool
        return [*pick(self.given, ["mask", "weights"] if bool_weights else ["mask"])]

    @property
    def may_skip(self) -> bool:
        return self.ignore_index is not None or bool(self._masks)

    @property
    def picks(self) -> Array:
        """The ids, with an axis for them."""
        ids = self.source.classes.agreed(self._marked(self.array("ids")), NO_LABEL)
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
        weights = jax.lax.stop_gradient(self.array("class_weights")).astype(self.source.wide)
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
        """0 where the token is ignored. For a mean, they are divided by their total."""
        wide = self.source.wide
        weights = (
            self.each("weights").astype(wide) if "weights" in self.given else jnp.ones((), wide)
        )
        weights = self.source.classes.agreed(jnp.where(self.kept, weights, 0), jnp.nan)
        if reduction != "mean":
            return weights
        return mean_of(weights, (weights * self.label_weights).sum())

    def scalar(self, name: str) -> Array:
        return self.source.classes.agreed(self.array(name).astype(self.source.wide), jnp.nan)

    def row_scale(self, factor: float = 1.0) -> Arrays:
        """`factor / temperature`, and NaN where that is not positive. Nothing, if it is just 1."""
        wide = self.source.wide
        if "temperature" not in self.given:
            return {"row_scale": jnp.full_like(self.labels, factor, wide)} if factor != 1 else {}
        temperature = jnp.where(self.kept, self.each("temperature").astype(wide), 1)
        scale = self.source.classes.agreed(factor / temperature, jnp.nan)
        return {"row_scale": jnp.where((scale > 0) & jnp.isfinite(scale), scale, jnp.nan)}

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
        x |= self.row_scale(self.source.shaping.scale if self._folds_scale else 1)
        if "ids" in self.given:
            x["picks"] = self.picks
        weights = self.class_weights
        if weights is not None and ("label_smoothing" in self.given or "targets" in self.given):
            x["class_weights"] = weights
        return x


def own_logits(source: Source) -> Array:
    """Typed as this device's own, so that its gradient is too."""
    return varying_over(varying_axes(source.classes.start), source.arrays["logits"])

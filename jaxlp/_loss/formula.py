"""The cross-entropy of each token, from an array or from a head."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxlp._core.arithmetic import nan_unless
from jaxlp._core.body import Chunk, DTypes
from jaxlp._core.types import INT32, Arrays, omit, sum_dtype
from jaxlp._core.weighting import factored
from jaxlp._loss.distribution import Distribution
from jaxlp._loss.head import HeadLoss
from jaxlp._loss.one_pass import with_gradient
from jaxlp._loss.tokens import Tokens


def loss_factors(tokens: Tokens) -> Arrays:
    """The FACTORS of each token. Those of a bad label are NaN."""
    classes = tokens.source.classes
    valid = jnp.full_like(tokens.labels, True, bool)
    if "labels" in tokens.given:
        valid = classes.contains(tokens.labels)
    factors = {"per_nll": tokens.label_weights}
    if "label_smoothing" in tokens.given:
        smoothing = tokens.scalar("label_smoothing")
        valid &= (smoothing >= 0) & (smoothing <= 1)
        factors["per_nll"] = factored(1 - smoothing, tokens.label_weights)
        factors["per_spread"] = smoothing / classes.total
    if "z_loss" in tokens.given:
        factors["per_lse_squared"] = tokens.scalar("z_loss") * tokens.label_weights
    return {name: nan_unless(valid | ~tokens.kept, factor) for name, factor in factors.items()}


def token_losses(distribution: Distribution, return_aux: bool) -> Arrays:
    """Each token's `loss` before its weight, and the fields of `Aux`."""
    results = {"loss": distribution.cross_entropy()}
    if return_aux:
        results["nll"] = distribution.nll()
        results["lse"] = distribution.lse
        results["entropy"] = distribution.entropy()
        results["argmax"] = distribution.argmax()
    return results


@dataclasses.dataclass(frozen=True)
class HeadCrossEntropy(HeadLoss):
    return_aux: bool

    @property
    def results(self) -> DTypes:
        wide = sum_dtype(self.projection.dtype)
        if not self.return_aux:
            return {"loss": wide}
        return dict.fromkeys(("loss", "nll", "lse", "entropy"), wide) | {"argmax": INT32}

    def formula(self, distribution: Distribution, x: Arrays) -> Arrays:
        return token_losses(distribution, self.return_aux)

    def pull_logits(
        self, chunk: Chunk, x: Arrays, cotangents: Arrays, others: Arrays
    ) -> tuple[Arrays, Arrays]:
        """The loss's own gradient needs no second read of the logits."""
        if others or list(cotangents) != ["loss"] or "targets" in x or chunk.vocabulary.axes:
            return super().pull_logits(chunk, x, cotangents, others)
        weights: Array = jnp.where(x["labels"] == self.rows.skip_label, 0, cotangents["loss"])
        found = with_gradient(x, weights, self.rows_in(chunk), in_place=True)
        results = self.of_statistics(chunk, x, omit(found, ["d_logits"]))
        return results, {"logits": found["d_logits"]}

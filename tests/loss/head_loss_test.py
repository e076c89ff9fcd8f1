"""A loss that is only a formula gets its derivatives from the core, in its own inputs too."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import jaxlp
from jaxlp._core.body import TOKENS
from jaxlp._loss.head import HeadLoss
from jaxlp._loss.logits import Source
from jaxlp._loss.over_head import over_head
from jaxlp._loss.types import RowOptions
from tests import oracle, support
from tests.support import F32


@dataclasses.dataclass(frozen=True)
class Scaled(HeadLoss):
    @property
    def results(self):
        return {"loss": F32}

    @property
    def axes(self):
        return {**super().axes, "each": (TOKENS,), "all": ()}

    def formula(self, distribution, x):
        return {"loss": distribution.nll() * x["each"] * x["all"]}


def scaled_loss(x, labels, chunk_size=None):
    source = Source.of(jaxlp.Logits(x["hidden"], x["head"], chunk_size=chunk_size))
    loss = Scaled(source.projection, RowOptions(source.classes, skip_label=-100))
    return over_head(loss, source, x | {"labels": labels}, weights=jnp.ones(len(labels)))["total"]


class HeadLossTest(support.TestCase):
    def point(self):
        shapes = {"hidden": (5, 2), "head": (7, 2), "each": 5, "all": ()}
        return {name: self.normal(shape, mean=1) for name, shape in shapes.items()}

    @parameterized.parameters(None, 2)
    def test_gradients_beside_an_ignored_token_that_holds_nan(self, chunk_size):
        x, labels = self.point(), np.array([0, -100, 6, 3, 3])
        exact = oracle.LinearCrossEntropy(x["hidden"], x["head"], 0, labels, reduction="none")
        expected = {
            "head": exact.gradients(x["each"] * oracle.f64(x["all"]))[1],
            "each": exact.loss * x["all"],
            "all": exact.loss @ x["each"],
        }
        x["each"][1] = x["hidden"][1] = np.nan
        gradients = jax.jit(jax.grad(scaled_loss), static_argnums=2)(x, labels, chunk_size)
        for name, gradient in expected.items():
            self.assert_close(gradients[name].ravel(), np.ravel(gradient))

    def test_input_without_axes_is_named(self):
        with self.assertRaisesRegex(ValueError, "lacks .'other'."):
            scaled_loss(self.point() | {"other": 1.0}, np.zeros(5, np.int32))


if __name__ == "__main__":
    absltest.main()

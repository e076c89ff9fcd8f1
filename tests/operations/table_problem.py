"""A small recommender, which the tests of a `TableSet` share."""

import functools

import jax
import numpy as np

import jaxlp
from jaxlp import Bags, optim
from tests import support
from tests.support import F32

SHAPES = {"user": (50, 8), "item": (1600, 8), "tag": (5, 4)}
FEATURES = {
    "user": ("user", "sum"),
    "history": ("item", "mean"),
    "target": ("item", "sqrtn"),
    "tags": ("tag", "mean"),
}
TABLES = jaxlp.TableSet(SHAPES, FEATURES, optimizer=optim.adam(0.1, row_wise=True))


def loss_of(pooled):
    return sum(((x.astype(F32) - 2) ** 2).sum() for x in pooled.values())


def train(tables, state, batch, key=None):
    loss, gradients = jax.value_and_grad(loss_of)(tables.lookup(state, batch, F32))
    return tables.update(state, batch, gradients, key), loss


class TableSetTestCase(support.TestCase):
    def batch(self):
        offsets = np.sort(self.integers((4, 3), 11))
        return {
            "user": self.integers((8, 1), 50),
            "history": Bags(
                self.integers((4, 10), 1601) - 1, offsets, 1 + self.rng.random((4, 10), F32)
            ),
            "target": 100 * self.integers((8, 3), 16),
            "tags": Bags(self.integers(12, 6) - 1, np.int32([0, 5, 11])),
        }

    def assert_trees_same(self, actual, expected):
        jax.tree.map(
            functools.partial(np.testing.assert_array_equal, strict=True), actual, expected
        )

"""What the sharding tests share: each function as a loss on four host devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType

import jaxlp
from tests import hlo, support
from tests.operations import mesh_oracle
from tests.operations.mesh_oracle import OPTIONS
from tests.support import F32

TOKENS, CLASSES, DEPTH = 24, 400, 16
# The mesh axes of the tokens, the vocabulary and the hidden axis.
SPLITS = {
    "tokens": (("x", "y"), None, None),
    "vocabulary": (None, ("x", "y"), None),
    "both": ("x", "y", None),
    "hidden": ("x", None, "y"),
    "fsdp": ("x", "x", None),
    "columns": ("x", None, "x"),
    "sequence": (("x", "y"), "y", "x"),
}
TYPES = {
    "auto": 2 * (AxisType.Auto,),
    "explicit": 2 * (AxisType.Explicit,),
    "mixed": (AxisType.Explicit, AxisType.Auto),
}


def make_mesh(kind):
    return jax.make_mesh((2, 2), ("x", "y"), TYPES[kind], devices=jax.devices("cpu"))


def derivatives(loss):
    """Of a scalar function of `point`: its value, tangent, gradient and Hessian-vector product."""

    def run(point, tangent, *constants):
        def at(point):
            return loss(point, *constants)

        return *jax.jvp(at, (point,), (tangent,)), *jax.jvp(jax.grad(at), (point,), (tangent,))

    return run


def loss_of_logits(logits, labels, class_weights, api=jaxlp, **options):
    classes = len(class_weights)
    loss, aux = api.cross_entropy(
        logits,
        labels,
        class_weights=class_weights,
        num_classes=classes,
        return_aux=True,
        **OPTIONS,
        **options,
    )
    return loss + (aux.argmax * aux.lse).sum() * 1e-4


def linear_loss(point, labels, class_weights, api=jaxlp, **options):
    hidden, head, bias = point
    options |= {"class_weights": class_weights, "num_classes": len(class_weights), **OPTIONS}
    loss, aux = api.linear_cross_entropy(
        hidden, head, labels, bias=bias, chunk_size=5, return_aux=True, **options
    )
    return loss.sum() + aux.argmax.sum() * 1e-3


def lookup_loss(table, ids, api=jaxlp, **options):
    return (api.embedding(table, ids, padding_idx=1, **options) ** 2).sum()


def bag_loss(point, ids, offsets=None, api=jaxlp, mode="mean", **options):
    table, weights = point
    weights = None if mode == "max" else weights
    return (
        api.embedding_bag(table, ids, offsets, weights=weights, mode=mode, padding_idx=1, **options)
        ** 2
    ).sum()


def exact_form(loss):
    """Of one of the losses above, with its options."""
    if isinstance(loss, functools.partial):
        return functools.partial(exact_form(loss.func), **loss.keywords)
    return getattr(mesh_oracle, loss.__name__)


def with_harmful_padding(arrays, specs):
    """XLA pads with zeros or with what it finds. After `log` those are no longer harmless."""
    arrays = jax.tree.map(lambda x: jnp.exp(x) if x.dtype == F32 else x, arrays)
    arrays = jax.lax.with_sharding_constraint(arrays, specs)
    arrays = jax.tree.map(lambda x: jnp.log(x) if x.dtype == F32 else x, arrays)
    return jax.lax.with_sharding_constraint(arrays, specs)


class ShardingTestCase(support.TestCase):
    def problem(self, name, split, tokens=TOKENS, classes=CLASSES, depth=DEPTH):
        """A loss, its point and constants, and their specs."""
        t, v, d = SPLITS[split]
        table, labels = self.normal((classes, depth), scale=0.5), self.integers(tokens, classes - 3)
        labels[:3], class_weights = (-100, 0, classes - 4), 1 + self.rng.random(classes - 3, F32)
        ids, weights = self.integers((tokens, 3), classes), 1 + self.rng.random((tokens, 3), F32)
        ids[:2] = (1, 0, classes - 1)
        if name == "loss":
            arrays, specs = (
                (self.normal((tokens, classes)), labels, class_weights),
                (P(t, None if v == t else v), P(t), P()),
            )
            return loss_of_logits, arrays, specs
        if name.startswith("linear"):
            arrays = (
                (self.normal((tokens, depth)), table, self.normal(classes)),
                labels,
                class_weights,
            )
            hidden = P(t, d if split == "hidden" else None)
            loss = functools.partial(
                linear_loss, reduction="none" if name == "linear, per token" else "mean"
            )
            return loss, arrays, ((hidden, P(v, d), P(v)), P(t), P())
        if name == "lookup":
            return lookup_loss, (table, ids), (P(v, d), P(t))
        if name == "ragged bags":
            offsets = np.array([1, 7, 7, 30, 3 * tokens - 2], np.int32)
            return (
                bag_loss,
                ((table, weights.ravel()), ids.ravel(), offsets),
                ((P(v, d), P(t)), P(t), P()),
            )
        if name == "lists of bags":
            offsets = self.rng.choice(
                np.int32([[0, 0, 3], [0, 3, 3], [0, 2, 2], [1, 1, 3]]), tokens
            )
            return bag_loss, ((table, weights), ids, offsets), ((P(v, d), P(t)), P(t), P(t))
        return bag_loss, ((table, weights), ids), ((P(v, d), P(t)), P(t))

    def with_tangent(self, arrays, specs):
        tangent = jax.tree.map(lambda x: x + self.normal(x.shape, scale=0.1), arrays[0])
        return (arrays[0], tangent, *arrays[1:]), (specs[0], *specs)

    def assert_as_on_one_device(self, actual, loss, arrays):
        self.assert_derivatives(actual, exact_form(loss), arrays)

    def assert_derivatives(self, actual, exact, arrays):
        """`actual` is from `derivatives`, and `exact` is a function as in mesh_oracle.py."""
        *first, products = mesh_oracle.derivatives(exact, *arrays)

        def is_head(array):
            return np.shape(array) == (CLASSES, DEPTH) and len(arrays[0]) == 3

        for found, expected in zip(*map(jax.tree.leaves, (actual[:3], first)), strict=True):
            allowance = None
            if is_head(expected):
                allowance = "f32 gradient of a head of many classes"
            elif np.shape(expected) == np.shape(arrays[2]) != ():  # A weight for each id of a bag.
                allowance = "weights of a mean"
            self.assert_close(np.ravel(found), np.ravel(expected), allowance=allowance)
        for found, expected in zip(*map(jax.tree.leaves, (actual[3], products)), strict=True):
            allowance = "f32 head of many classes" if is_head(expected) else "f32 higher derivative"
            self.assert_close(np.ravel(found), np.ravel(expected), allowance=allowance)

    def run_sharded(self, function, mesh, arrays, specs):
        with jax.set_mesh(mesh):
            arrays = jax.device_put(arrays, specs)
            jitted = jax.jit(function)
            compiled = jitted.lower(*arrays).compile()
            self.assertNotEmpty(support.kernels_in(compiled.as_text()))
            # On jax 0.10, `compiled` itself refuses any int4 array that is on a device.
            return jitted(*arrays), hlo.transfers(compiled)


PROBLEMS = ("loss", "lookup", "bags", "ragged bags", "linear", "linear, per token")

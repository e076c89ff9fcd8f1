"""The losses of meshes.py in NumPy's float64. Each returns its value and its gradient."""

import jax
import numpy as np

from tests import oracle

OPTIONS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0, "logit_scale": 0.8}


def loss_of_logits(logits, labels, class_weights, **options):
    options |= {"class_weights": class_weights, "num_classes": len(class_weights), **OPTIONS}
    found = oracle.CrossEntropy(logits, labels, **options)
    shares = found.argmax * 1e-4
    d_lse = found.softmax.of_logits(found.softmax.p * shares[..., None])
    return found.loss + (shares * found.lse).sum(), found.gradient() + d_lse


def linear_loss(point, labels, class_weights, **options):
    options |= {"class_weights": class_weights, "num_classes": len(class_weights), **OPTIONS}
    found = oracle.LinearCrossEntropy(*point, labels, **options)
    return found.loss.sum() + found.argmax.sum() * 1e-3, found.gradients()


def lookup_loss(table, ids):
    bags = oracle.Bags(table, ids, [(i, i + 1) for i in range(ids.size)], padding_idx=1)
    padding = (ids == 1).sum() * (table[1].real ** 2).sum()  # A lookup reads it, as a constant.
    return (bags.pooled**2).sum() + padding, bags.gradients(2 * bags.pooled)[0]


def bag_loss(point, ids, offsets=None, mode="mean", **options):
    table, weights = point
    bounds = oracle.bounds_of(ids, offsets)
    if options.get("scale_grad_by_freq") and np.iscomplexobj(table):  # It scales tangents too.
        counts = np.bincount(ids.ravel()[bounds[0][0] : bounds[-1][1]], minlength=len(table))
        table = table.real + 1j * table.imag / np.maximum(counts, 1)[:, None]
    shares = None if mode == "max" else weights
    bags = oracle.Bags(table, ids, bounds, shares, mode=mode, padding_idx=1, **options)
    d_table, d_weights = bags.gradients(2 * bags.pooled)
    d_weights = 0 * weights if mode == "max" else d_weights.reshape(weights.shape)
    return (bags.pooled**2).sum(), (d_table, d_weights)


def derivatives(exact, point, tangent, *constants):
    """The value, tangent, gradient and Hessian-vector product, by a complex step."""
    step = 1e-40
    moved = jax.tree.map(lambda x, dx: oracle.f64(x) + 1j * step * oracle.f64(dx), point, tangent)
    value, gradient = exact(moved, *constants)
    return (
        np.real(value),
        np.imag(value) / step,
        jax.tree.map(np.real, gradient),
        jax.tree.map(lambda x: np.imag(x) / step, gradient),
    )

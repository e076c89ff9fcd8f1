"""Every comparison that gets more room than `assert_accurate`'s default, in roundings, and why."""

import numpy as np

ALLOWANCES = {
    # Sums of terms of both signs, each with an f32 kernel's error, in which the terms cancel.
    "f32 higher derivative": 512,
    # The gradient of an entropy or a divergence is a probability times a difference, which passes
    # through 0 somewhere in each row. There a probable class has the error of its two terms.
    "f32 gradient that changes sign": 512,
    # Most second derivatives of a divergence are products of two small probabilities, so the median
    # element is a thousandth of the terms that cancel.
    "f32 higher derivative of a divergence": 4096,
    # In the head's gradient the labels' terms are hundreds of times the median element. Two of them
    # may cancel down to it, and in a Hessian product most do.
    "f32 gradient of a head of many classes": 512,
    "f32 head of many classes": 4096,
    # The gradient of a weighted mean in a weight is a row's inner product less the mean's. In a bag
    # of one, the two cancel exactly.
    "weights of a mean": 512,
    # The gradient through `max_norm` is a cotangent less its part along the row. Where the
    # cotangent lies nearly along the row, the two cancel.
    "across a limited row": 512,
    # XLA adds the thousands of terms of a product in one chain, whose error grows with its length.
    "long sums by XLA": 256,
    # The contract rounds the logits' gradient to 16 bits before the backward products. An element
    # is then a sum of rounded terms, which may be several times larger than itself.
    "products of a rounded gradient": 8,
}


def changes_sign(array):
    """The allowance for a gradient of `array` that changes sign. In 16 bits it needs none."""
    return "f32 gradient that changes sign" if array.dtype == np.float32 else None

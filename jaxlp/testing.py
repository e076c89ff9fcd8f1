"""A test of accuracy that knows about rounding."""

from typing import Any

import jax.numpy as jnp
import numpy as np

__all__ = ["assert_accurate"]

# A 16-bit result is an f32 one rounded once. Wider results show the arithmetic's own errors too:
# `exp(x)` turns one rounding of `x` into `|x|` roundings of the result.
_DEFAULT_ROUNDINGS = {"bfloat16": 1.1, "float16": 1.1, "float32": 64.0, "float64": 256.0}


def assert_accurate(actual: Any, expected_f64: Any, *, roundings: float | None = None) -> None:
    """Asserts that every element is about as close to the exact answer as its dtype allows.

    It measures errors in roundings. One rounding is the largest error of rounding an expected value
    to `actual`'s dtype, whose spacing at 1 is `eps`. Each element has to satisfy::

        abs(actual - expected) <= roundings * eps / 2 * max(abs(expected), median)

    Here `median` is that of the nonzero `abs(expected)` along the last axis, which allows for sums
    that cancel. There is no absolute tolerance, so small gradients count as much as large ones.
    NaNs and infinities must match.

    Args:
      actual: An array of bf16, fp16, f32 or f64 values.
      expected_f64: The exact answer in float64, of the same shape.
      roundings: How many roundings an element may be off. The default is 1.1 for 16-bit types, 64
        for f32 and 256 for f64.

    Raises:
      AssertionError: If the shapes differ or an element is too far off. It names the worst one.

    Example:
      >>> jaxlp.testing.assert_accurate(jnp.bfloat16(1 / 3), 1 / 3)
    """
    actual, expected = np.asarray(actual), np.asarray(expected_f64)
    if actual.dtype.name not in _DEFAULT_ROUNDINGS:
        raise TypeError(f"actual must be bfloat16, float16, float32 or float64; got {actual.dtype}")
    if expected.dtype != np.float64 and expected.dtype.kind not in "iu":
        raise TypeError(f"expected_f64 must be float64; got {expected.dtype}")
    if roundings is None:
        roundings = _DEFAULT_ROUNDINGS[actual.dtype.name]
    if not 0 <= roundings < np.inf:
        raise ValueError(f"roundings must be a finite number, at least 0; got {roundings}")
    if actual.shape != expected.shape:
        raise AssertionError(f"shape is {actual.shape}; expected {expected.shape}")

    errors = _errors_in_roundings(np.atleast_1d(actual), np.atleast_1d(expected).astype(np.float64))
    if (wrong := np.count_nonzero(errors > roundings)) > 0:
        worst = tuple(map(int, np.unravel_index(errors.argmax(), actual.shape)))
        raise AssertionError(
            f"{wrong} of {actual.size} {actual.dtype} elements are more than {roundings:g} "
            f"roundings off. The worst, at {worst}, is {float(actual[worst])!r} for "
            f"{float(expected[worst])!r}: {errors.max():.3g} roundings."
        )


def _errors_in_roundings(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if actual.size == 0:
        return np.zeros(actual.shape)
    info = jnp.finfo(actual.dtype)
    size = np.where(np.isfinite(expected), np.abs(expected), 0)
    middle = size.shape[-1] - 1 - np.count_nonzero(size, axis=-1, keepdims=True) // 2
    median = np.take_along_axis(np.sort(size), middle, axis=-1)
    # Below the smallest normal number, floats are evenly spaced.
    scale = np.maximum(np.maximum(size, median), float(info.tiny))
    with np.errstate(invalid="ignore", over="ignore"):
        wide = actual.astype(np.float64)
        errors = np.abs(wide - expected) / scale / (float(info.eps) / 2)
        overflows_alike = np.isinf(wide) & (actual == expected.astype(actual.dtype))
    errors[overflows_alike | (np.isnan(wide) & np.isnan(expected))] = 0
    return np.where(np.isnan(errors), np.inf, errors)

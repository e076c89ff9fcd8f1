"""Checks an index into a `Logits`."""

from typing import Any

import jax.numpy as jnp

from jaxlp._core.jax_internals.tracing import is_traced
from jaxlp._core.types import Shape, is_symbolic


def token_index(index: Any, shape: Shape) -> tuple[Any, ...]:
    """The same index without any `...`, once it is known to leave the last axis alone."""
    entries = list(index) if isinstance(index, tuple) else [index]
    for entry in entries:
        if not (entry is None or entry is ... or isinstance(entry, slice) or _is_integer(entry)):
            raise TypeError(
                f"a Logits takes integers, slices, ... and None as indices; got {entry!r}"
            )
    named = sum(entry is not None and entry is not ... for entry in entries)
    gaps = [place for place, entry in enumerate(entries) if entry is ...]
    if len(gaps) > 1 or named > len(shape):
        raise IndexError(f"too many indices for a Logits of shape {shape}; got {index!r}")
    gap = gaps[0] if gaps else len(entries)
    entries[gap : gap + 1] = [slice(None)] * (len(shape) - named)

    *tokens, classes = entries
    if not isinstance(classes, slice) or classes != slice(None):
        raise IndexError(
            f"an index into a Logits must leave its classes whole and last; got {index!r}. "
            "[..., :-1, :] cuts the last axis of tokens, and num_classes leaves out padding."
        )
    for entry, size in zip((entry for entry in tokens if entry is not None), shape, strict=False):
        is_known = _is_integer(entry) and not is_traced(entry) and not is_symbolic(entry, size)
        if is_known and not -size <= int(entry) < size:
            raise IndexError(f"index {entry} is out of bounds for an axis of {size} tokens")
    return tuple(jnp.asarray(entry) if is_symbolic(entry) else entry for entry in tokens)


def _is_integer(entry: Any) -> bool:
    """It may be traced or symbolic."""
    if isinstance(entry, int) or is_symbolic(entry):
        return not isinstance(entry, bool)
    return getattr(entry, "shape", None) == () and jnp.issubdtype(entry.dtype, jnp.integer)

"""Chooses between the kernels and plain `jax.numpy`."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from jaxlp._dense import rows as dense_rows
from jaxlp._primitives import rows as primitive_rows

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_in_reference = contextvars.ContextVar("in_reference", default=False)


def use_kernels(*dtypes: Any) -> bool:
    """Call this outside the `jit` that it decides for, whose cache does not see the context."""
    return not _in_reference.get() and all(dtype != np.float64 for dtype in dtypes)


def row_operations(kernels: bool) -> Any:
    """A module with `gather`, `sum_rows`, `add_rows` and `distinct`."""
    return primitive_rows if kernels else dense_rows


def without_kernels(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    @functools.wraps(function)
    def plain(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        token = _in_reference.set(True)
        try:
            return function(*args, **kwargs)
        finally:
            _in_reference.reset(token)

    plain.__module__ = "jaxlp.reference"
    return plain

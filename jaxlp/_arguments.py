"""Checks and conversions of the public functions' arguments."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._types import MeshAxes, mesh_axes

MAX_COUNT = 2**31 - 1
_FLOATS = tuple(map(np.dtype, (jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64)))
_F32 = np.finfo(np.float32)


def float_dtype(name: str, dtype: Any) -> np.dtype:
    try:
        known = np.dtype(dtype) in _FLOATS
    except TypeError:
        known = False
    if not known:
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64; got {dtype}")
    return jax.dtypes.canonicalize_dtype(dtype)


def array(name: str, value: Any) -> Array:
    try:
        converted = jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be a numeric array; got {type(value).__name__}") from error
    if (spec := jax.typeof(converted).sharding.spec).reduced or spec.unreduced:
        raise ValueError(f"{name} must have no reduced or unreduced mesh axes; got {spec}")
    return converted


def float_array(name: str, value: Any) -> Array:
    converted = array(name, value)
    float_dtype(name, converted.dtype)
    return converted


def real_array(name: str, value: Any) -> Array:
    converted = array(name, value)
    if jnp.iscomplexobj(converted):
        raise TypeError(f"{name} must be real; got {converted.dtype}")
    return converted


def table(value: Any, name: str = "table") -> Array:
    converted = float_array(name, value)
    if converted.ndim != 2:
        raise ValueError(f"{name} must be a matrix; got shape {converted.shape}")
    check_count(name, converted.shape[0], "rows")
    check_count(name, converted.shape[1], "columns")
    return converted


def integer(name: str, value: Any) -> int | None:
    """An optional Python integer."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python int or None; got {value!r}")
    return int(value)


def number(name: str, value: Any) -> float:
    """A Python number that f32 can hold."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a Python number; got {value!r}")
    if value != 0 and not float(_F32.tiny) <= abs(float(value)) <= float(_F32.max):
        raise ValueError(f"{name} must be finite and within float32's range; got {value!r}")
    return float(value)


def positive(name: str, value: Any) -> float | None:
    if value is not None and number(name, value) <= 0:
        raise ValueError(f"{name} must be positive or None; got {value!r}")
    return None if value is None else float(value)


def choice(name: str, value: Any, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def vocabulary(vocab_axis_name: Any, local_size: Any) -> tuple[MeshAxes, Any]:
    """The mesh axes that split the vocabulary, and its whole size."""
    axes = mesh_axes(vocab_axis_name)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not all(axis in manual for axis in axes):
        raise ValueError(
            f"vocab_axis_name must name an axis of an enclosing shard_map, here {manual}; "
            f"got {vocab_axis_name!r}. Under plain jit, leave it out."
        )
    return axes, local_size * jax.lax.axis_size(axes) if axes else local_size


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a Python bool; got {value!r}")
    return bool(value)


def check_count(name: str, count: Any, what: str) -> None:
    """The kernels index with int32. They check symbolic sizes themselves, when they run."""
    if not jax.export.is_symbolic_dim(count) and count > MAX_COUNT:
        raise ValueError(f"{name} has {count} {what}; one call takes at most {MAX_COUNT}")


def indices(name: str, value: Any, special: int | None) -> tuple[Array, int | None]:
    """Narrows ids or labels to int32, along with the one value that has a special meaning.

    A value that int32 cannot hold becomes a negative one: it never wraps into range.
    """
    # Host data is narrowed by NumPy, since JAX would wrap it when x64 is off.
    traced = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))
    xp: Any = jnp if traced else np
    try:
        wide = xp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an integer array; got {type(value).__name__}") from error
    if wide.size == 0 and isinstance(value, list | tuple):
        wide = wide.astype(np.int32)
    if not jnp.issubdtype(wide.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype; got {wide.dtype}")

    check_count(name, wide.size, "elements")

    limits = jnp.iinfo(wide.dtype)
    if special is not None and not limits.min <= special <= limits.max:
        special = None
    if limits.max <= MAX_COUNT:
        return jnp.asarray(wide.astype(np.int32)), special
    narrow = xp.where((wide >= 0) & (wide <= MAX_COUNT), wide.astype(np.int32), -2)
    if special is not None and not 0 <= special <= MAX_COUNT:
        narrow, special = xp.where(wide == wide.dtype.type(special), -1, narrow), -1
    return jnp.asarray(narrow, jnp.int32), special

"""Checks and conversions of the public functions' arguments."""

import functools
import inspect
import numbers
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any, ParamSpec, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxlp._core.jax_internals.tracing import is_traced
from jaxlp._core.sharding.specs import mesh_axes, plainly_typed
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import BF16, F16, F32, F64, Shape, Size, is_symbolic

Data: TypeAlias = ArrayLike | Sequence["Data"]
Sharding: TypeAlias = jax.P | jax.NamedSharding

MAX_COUNT = 2**31 - 1
FLOATS = (BF16, F16, F32, F64)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def compiled(
    *static: str, unless: Callable[..., bool] = lambda _: False
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """`jax.jit`, also under `disable_jit`, where `debug_nans` would stop at NaNs that go unused.

    `unless` says from the first argument that a call is to be traced in line.
    """

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        jitted = jax.jit(function, static_argnames=static, inline=True)

        @functools.wraps(function)
        def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            # The arrays that `traceable` makes have to follow the others to their devices.
            with jax.disable_jit(False), jax.transfer_guard_device_to_device("allow"):
                return (function if unless(args[0]) else jitted)(*args, **kwargs)

        return run

    return decorate


def specifies(
    public: Callable[_Arguments, _Result],
) -> Callable[[Callable[..., object]], Callable[_Arguments, _Result]]:
    """Gives a function of `jaxlp.reference` the arguments, defaults and docstring of `public`."""

    def decorate(specification: Callable[..., object]) -> Callable[_Arguments, _Result]:
        @functools.wraps(public)
        def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            bound = inspect.signature(public).bind(*args, **kwargs)
            bound.apply_defaults()
            # Few of `jax.numpy`'s functions take `reduced` arrays.
            plain = {name: _without_reduced(value) for name, value in bound.arguments.items()}
            return specification(**plain)  # type: ignore[return-value]

        run.__module__ = "jaxlp.reference"
        return run

    return decorate


def _without_reduced(value: object) -> object:
    return jax.tree.map(lambda x: plainly_typed(x) if isinstance(x, Array) else x, value)


def are_floats(*dtypes: DTypeLike | None) -> bool:
    """Whether jaxlp takes all of those that are given."""
    return all(dtype is None or np.dtype(dtype) in FLOATS for dtype in dtypes)


def is_dtype_among(dtype: DTypeLike, dtypes: Sequence[np.dtype]) -> bool:
    try:
        return np.dtype(dtype) in dtypes
    except TypeError:
        return False


def float_dtype(name: str, dtype: DTypeLike) -> np.dtype:
    if not is_dtype_among(dtype, FLOATS):
        raise TypeError(f"{name} must be bfloat16, float16, float32 or float64; got {dtype}")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def numeric_array(name: str, value: Data) -> Array:
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be a numeric array; got {type(value).__name__}") from error
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        raise TypeError(f"{name} must be a numeric array; got {array.dtype}")
    _check_reductions(name, jax.typeof(array).sharding)
    return plainly_typed(array)


def _check_reductions(name: str, sharding: jax.NamedSharding) -> None:
    """Beside other kinds of axes, JAX itself can add up such an array twice, or abort."""
    mesh, spec = sharding.mesh, sharding.spec
    if (spec.reduced or spec.unreduced) and not mesh.are_all_axes_explicit:
        raise ValueError(
            f"{name} must have no reduced or unreduced axes unless all mesh axes are Explicit; "
            f"got {spec} on {mesh}"
        )


def real_array(name: str, value: Data) -> Array:
    return _real(name, numeric_array(name, jax.tree.map(_float_if_too_wide, value)))


def _float_if_too_wide(leaf: object) -> object:
    """With x64 off, JAX would wrap a NumPy integer that needs more than 32 bits."""
    if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype not in (np.int64, np.uint64):
        return leaf
    return leaf if np.all(leaf == leaf.astype(np.int32)) else leaf.astype(F64)


def _real(name: str, array: Array) -> Array:
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real; got {array.dtype}")
    return array


def float_array(name: str, value: Data) -> Array:
    array = _real(name, numeric_array(name, value))
    float_dtype(name, array.dtype)
    return array


def parameter(name: str, value: Data) -> Array:
    """Floats that only operations read. So they can stay `reduced`, and their gradient unsummed."""
    array = float_array(name, value)
    return value if isinstance(value, Array) and jax.typeof(value).sharding.spec.reduced else array


def matrix(name: str, value: Data) -> Array:
    array = parameter(name, value)
    check_is_matrix(name, array)
    return array


def check_is_matrix(name: str, array: Array) -> None:
    if array.ndim != 2:
        raise ValueError(f"{name} must be a matrix; got shape {array.shape}")
    check_count(name, array.shape[0], "rows")
    check_count(name, array.shape[1], "columns")


def _scalar(name: str, value: object, kind: type, described: str) -> object:
    """A Python value of this kind, also from an array of one that is not traced."""
    if is_traced(value):
        raise TypeError(f"{name} must be {described}, not a traced value; got {value!r}")
    if isinstance(value, Array | np.ndarray | np.generic) and value.ndim == 0:
        value = jax.device_get(value).item()
    if not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
        raise TypeError(f"{name} must be {described}; got {value!r}")
    return value


def flag(name: str, value: object) -> bool:
    return bool(_scalar(name, value, bool, "a Python bool"))


def optional_integer(name: str, value: object) -> int | None:
    if value is None:
        return None
    return int(_scalar(name, value, numbers.Integral, "a Python int or None"))  # type: ignore[call-overload]


def number(name: str, value: object) -> float:
    """A number that f32 can hold."""
    real: float = _scalar(name, value, numbers.Real, "a Python number")  # type: ignore[assignment]
    limits = np.finfo(F32)
    if real != 0 and not float(limits.tiny) <= abs(real) <= float(limits.max):
        raise ValueError(f"{name} must be finite and within float32's range; got {value!r}")
    return float(real)


def optional_positive(name: str, value: object) -> float | None:
    if value is None:
        return None
    positive = number(name, value)
    if positive <= 0:
        raise ValueError(f"{name} must be positive or None; got {value!r}")
    return positive


def traceable(name: str, value: Data) -> tuple[Array, float | None]:
    """An option that may be traced, and the number that it holds if that is known now.

    It is always an array, so that a new value compiles nothing again.
    """
    if is_traced(value) or isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
        return real_array(name, value), None
    known = number(name, value)
    return jax.device_put(np.asarray(known, jax.dtypes.canonicalize_dtype(F64))), known


def prng_key(key: Array) -> Array:
    try:
        jax.eval_shape(jax.random.bits, key)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be one PRNG key; got {key!r}") from error
    return key


def is_literally(value: object, default: float) -> bool:
    """Whether an option is its default as a Python number, so that its work can be left out."""
    return type(value) in (int, float) and value == default


def broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, needed) for size, needed in pairs)


def choice(name: str, value: object, *choices: str) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def sharding(name: str, value: Sharding | None, ndim: int) -> jax.NamedSharding | None:
    """For an array with `ndim` axes. The result's spec has an entry for each."""
    if value is None:
        return None
    if isinstance(value, jax.P):
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            raise ValueError(f"{name} must be a NamedSharding where no mesh is set; got {value}")
        value = jax.NamedSharding(mesh, value)
    if not isinstance(value, jax.NamedSharding):
        raise TypeError(f"{name} must be a PartitionSpec, a NamedSharding or None; got {value!r}")
    _check_reductions(name, value)
    entries = value.spec.partitions
    if len(entries) > ndim:
        raise ValueError(f"{name} must have at most {ndim} entries; got {value.spec}")
    if any(axis in value.mesh.manual_axes for entry in entries for axis in mesh_axes(entry)):
        raise ValueError(f"{name} must name no axis of an enclosing shard_map; got {value.spec}")
    padding = [None] * (ndim - len(entries))
    return value.update(spec=value.spec.update(partitions=(*entries, *padding)))


def vocabulary(vocab_axis_name: Hashable, length: Size) -> Split:
    """The vocabulary of which this device holds `length` entries."""
    axes = mesh_axes(vocab_axis_name)
    manual = jax.sharding.get_abstract_mesh().manual_axes
    if not all(axis in manual for axis in axes) or len(set(axes)) < len(axes):
        raise ValueError(
            f"vocab_axis_name must name distinct axes of an enclosing shard_map, here {manual}; "
            f"got {vocab_axis_name!r}. Under plain jit, leave it out."
        )
    total = length * jax.lax.axis_size(axes) if axes else length
    check_count("the vocabulary", total, "entries")
    return Split(axes, length, total)


def check_count(name: str, count: Size, what: str) -> None:
    """The kernels index with int32. They check symbolic sizes themselves, when they run."""
    if not is_symbolic(count) and count > MAX_COUNT:
        raise ValueError(f"{name} has {count} {what}; one call takes at most {MAX_COUNT}")


def indices(name: str, value: Data, special: int | None = None) -> tuple[Array, int | None]:
    """Narrows ids or labels to int32, along with the one value that has a special meaning.

    A value that int32 cannot hold becomes a negative one: it never wraps into range.
    """
    on_device = any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value))
    if on_device and isinstance(value, list | tuple):
        return _stacked_indices(name, value, special)
    wide = _integer_array(name, value)
    check_count(name, wide.size, "elements")
    limits = jnp.iinfo(wide.dtype)
    if special is not None and not limits.min <= special <= limits.max:
        special = None
    if limits.max <= MAX_COUNT:
        return jnp.asarray(wide.astype(np.int32)), special
    narrow = _narrowed_on_device if isinstance(wide, Array) else _narrowed
    if _keeps_its_value(special):
        return jnp.asarray(narrow(wide, None)), special
    return jnp.asarray(narrow(wide, special)), -1


def clipped_indices(name: str, value: Data) -> Array:
    """Narrows integers to int32. A negative one stays negative, and a huge one stays huge."""

    def clipped(leaf: Any) -> Any:
        if isinstance(leaf, int) and not isinstance(leaf, bool):
            return max(min(leaf, MAX_COUNT), -1)
        is_integer = jnp.issubdtype(getattr(leaf, "dtype", float), jnp.integer)
        is_wide = is_integer and jnp.iinfo(leaf.dtype).max > MAX_COUNT
        if not is_wide:
            return leaf
        return _clipped_on_device(leaf) if isinstance(leaf, Array) else np.minimum(leaf, MAX_COUNT)

    if type(value) is int:  # As in `traceable`, a transfer guard allows this.
        return jax.device_put(np.int32(clipped(value)))
    return indices(name, jax.tree.map(clipped, value))[0]


def _keeps_its_value(special: int | None) -> bool:
    return special is None or 0 <= special <= MAX_COUNT


def _stacked_indices(name: str, parts: Data, special: int | None) -> tuple[Array, int | None]:
    """Each part is narrowed by itself, since JAX would wrap them into one dtype."""
    keeps = _keeps_its_value(special)

    def narrowed(part: Data) -> Array:
        narrow, own_special = indices(name, part, special)
        return narrow if keeps else jnp.asarray(_narrowed_on_device(narrow, own_special))

    stacked = numeric_array(name, jax.tree.map(narrowed, parts))
    check_count(name, stacked.size, "elements")
    return stacked, special if keeps else -1


def _integer_array(name: str, value: Data) -> Array | np.ndarray:
    """Host data stays in NumPy, since JAX would wrap it when x64 is off."""
    try:
        array = jnp.asarray(value) if isinstance(value, Array) else np.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an integer array; got {type(value).__name__}") from error
    if array.size == 0 and isinstance(value, list | tuple):
        return array.astype(np.int32)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype; got {array.dtype}")
    return array


def _narrowed(wide: Array | np.ndarray, special: int | None) -> Array | np.ndarray:
    """`special` becomes -1, and any other value outside `[0, MAX_COUNT]` becomes -2."""
    xp: ModuleType = jnp if isinstance(wide, Array) else np
    narrow = xp.where((wide >= 0) & (wide <= MAX_COUNT), wide.astype(np.int32), -2)
    return narrow if special is None else xp.where(wide == wide.dtype.type(special), -1, narrow)


_narrowed_on_device = compiled("special")(_narrowed)
_clipped_on_device = compiled()(lambda wide: jnp.minimum(wide, MAX_COUNT))

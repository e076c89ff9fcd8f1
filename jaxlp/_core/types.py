"""The dtypes and sizes of arrays, and the mappings that hold arrays by name."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.typing import DTypeLike

Arrays = dict[str, Array]
Types = Mapping[str, ShapedArray]
Size = int  # Under `jax.export` it may be symbolic.
Shape = tuple[Size, ...]

BF16 = np.dtype(jax.numpy.bfloat16)
F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)
INT32 = np.dtype(np.int32)

_Value = TypeVar("_Value")


def pick(values: Mapping[str, _Value], names: Iterable[str]) -> dict[str, _Value]:
    """The values with these names, as far as there are any."""
    return {name: values[name] for name in names if name in values}


def omit(values: Mapping[str, _Value], names: Iterable[str]) -> dict[str, _Value]:
    unwanted = set(names)
    return {name: value for name, value in values.items() if name not in unwanted}


@dataclasses.dataclass(frozen=True)
class Marker:
    """Keeps arrays and their derivatives in one mapping, by a prefix on the latter's names."""

    prefix: str

    def joined(
        self, values: Mapping[str, _Value], derivatives: Mapping[str, _Value]
    ) -> dict[str, _Value]:
        return {**values, **{self.prefix + name: x for name, x in derivatives.items()}}

    def parted(self, both: Mapping[str, _Value]) -> tuple[dict[str, _Value], dict[str, _Value]]:
        marked = [name for name in both if name.startswith(self.prefix)]
        return omit(both, marked), {name.removeprefix(self.prefix): both[name] for name in marked}


def sum_dtype(*dtypes: DTypeLike) -> np.dtype:
    return F64 if F64 in dtypes else F32


def is_float(dtype: DTypeLike) -> bool:
    return jax.dtypes.issubdtype(dtype, np.floating)


def jvp_of(function: Callable[[Arrays], Arrays], x: Arrays, dx: Arrays) -> tuple[Arrays, Arrays]:
    """`jax.jvp`, with tangents for some of the inputs. Only float results get one."""
    if not dx:
        return function(x), {}
    y, dy = jax.jvp(lambda moved: function(x | moved), (pick(x, dx),), (dx,))
    return y, {name: dy[name] for name in y if is_float(y[name].dtype)}


def is_symbolic(*sizes: Size) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))

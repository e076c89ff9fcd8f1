"""The dtypes and sizes of arrays."""

from collections.abc import Mapping

import jax
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core.jax_internals.tracing import ShapedArray

Arrays = dict[str, Array]
Types = Mapping[str, ShapedArray]
Size = int  # Under `jax.export` it may be symbolic.
Shape = tuple[Size, ...]

BF16 = np.dtype(jax.numpy.bfloat16)
F16 = np.dtype(np.float16)
F32 = np.dtype(np.float32)
F64 = np.dtype(np.float64)
INT32 = np.dtype(np.int32)


def sum_dtype(*dtypes: DTypeLike) -> np.dtype:
    return F64 if F64 in dtypes else F32


def is_float(dtype: DTypeLike) -> bool:
    return jax.dtypes.issubdtype(dtype, np.floating)


def is_key(dtype: DTypeLike) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_symbolic(*sizes: Size) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))

"""Checks of the kernels that read a quantized matrix. XLA decides how int4 reaches them."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxlp._check.check import Check, Draw, Trial
from jaxlp._check.oracle import f64
from jaxlp._rows import Quantized, embedding, embedding_bag

_ROWS, _BLOCKS = 300, 3


def _table(draw: Draw, code: DTypeLike, block: int) -> tuple[Quantized, np.ndarray]:
    values = draw.normal(_ROWS, _BLOCKS * block, scale=3, dtype=np.float32).clip(-8, 7).astype(code)
    scales = draw.factors(_ROWS, _BLOCKS)
    exact = f64(values) * f64(scales).repeat(block, 1)
    return Quantized(jnp.asarray(values), jnp.asarray(scales)), exact


def _lookup_in_int4_of_odd_width(draw: Draw) -> Trial:
    (table, exact), ids = _table(draw, jnp.int4, block=11), draw.ids(200, below=_ROWS)
    return Trial(embedding, (table, ids), exact[ids])


def _bags_in_fp8(draw: Draw) -> Trial:
    (table, exact), ids = _table(draw, jnp.float8_e4m3fn, block=32), draw.ids(60, 7, below=_ROWS)
    return Trial(embedding_bag, (table, ids), exact[ids].sum(1))


CHECKS = (
    Check("jaxlp_gather", _lookup_in_int4_of_odd_width),
    Check("jaxlp_pool_rows", _bags_in_fp8, exported_on_cpu=True),
)

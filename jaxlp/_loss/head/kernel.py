"""The custom call of a head's product, and when it runs. cc/ffi/decode_product.h reads it."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlp._core import backends
from jaxlp._core.loop.body import TOKENS, VOCABULARY
from jaxlp._core.operation.kernel import Buffer, call
from jaxlp._core.sharding.signature import Shard
from jaxlp._core.sharding.split import Split
from jaxlp._core.types import BF16, F32, is_symbolic
from jaxlp._loss.head import plain
from jaxlp._loss.head.operands import MATRICES, Multiplied, Projection
from jaxlp._rows.quantized import Quantized, kernel_operands

_TARGET = "jaxlp_head_product"
# With up to this many tokens, widening a quantized head for XLA takes longer than the kernel does.
_FEW_TOKENS = 64


def has_product_kernel(shard: Shard) -> bool:
    return backends.cpu_products == "jaxlp" and shard.has_kernel(_TARGET, portable=False)


def product(
    shard: Shard, x: Multiplied, projection: Projection, classes: Split, result: Buffer
) -> Array:
    if has_product_kernel(shard) or _widens_faster_than_xla(shard, x):
        return _kernel_product(shard, x, projection, classes, result).astype(result.dtype)
    return plain.product(shard, x, projection, classes, result).astype(result.dtype)


def _widens_faster_than_xla(shard: Shard, x: Multiplied) -> bool:
    tokens = x.kept.shape[0]
    has_few = not is_symbolic(tokens) and tokens <= _FEW_TOKENS
    return isinstance(x.head, Quantized) and has_few and shard.has_kernel(_TARGET, portable=False)


def _kernel_product(
    shard: Shard, x: Multiplied, projection: Projection, classes: Split, result: Buffer
) -> Array:
    left, right = x.factors.values()
    rounding = np.int64(projection.dtype == BF16)
    if rounding and projection.head_dtype == BF16 and x.head is not None:
        right = right.astype(BF16)  # XLA cancels this against a higher derivative's widening.
    width = shard.sizes[VOCABULARY] if x.start is None else result.shape[-1]
    scratch = backends.cpu.product_scratch_bytes(shard.sizes[TOKENS], shard.sizes["depth"], width)
    dtype = result.dtype if x.addend is None else F32
    found, _ = call(
        _TARGET,
        operands={
            "left": left,
            **kernel_operands("right", right),
            "addend": x.addend,
            "kept": x.kept.astype(jnp.uint8),
            "class_limit": classes.real_length[None],
            "scale": None if x.scale is None else x.scale[None],
            "class_start": None if x.start is None else x.start[None],
        },
        results=(Buffer(result.shape, dtype, in_place_of="addend"), Buffer((scratch,), jnp.uint8)),
        attributes={
            "result": np.int64(MATRICES.index(x.result)),
            "head_transposed": projection.layout == "dv",
            "round_left": rounding,
            "round_right": rounding,
        },
    )
    return found

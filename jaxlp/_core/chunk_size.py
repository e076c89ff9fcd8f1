"""How the loop cuts the tokens into chunks."""

import math
from collections.abc import Sequence

from jax.core import min_dim

from jaxlp._core.body import TOKENS, VOCABULARY, Body
from jaxlp._core.signature import Shard, Sizes
from jaxlp._core.types import Size, is_symbolic

# Each chunk reads and writes the f32 totals. On a GPU that takes as long as the products of about
# 300 tokens, so chunks have to be several thousand.
_GPU_BYTES = 3 * 2**29
_CPU_BYTES = 208 * 2**20
# With fewer tokens than these, matrix products wait for memory.
_GPU_FEWEST = 512
_CPU_FEWEST = 256
_TILE = 128


def choose_chunk_size(
    body: Body, shard: Shard, sizes: Sizes, count: Size, inputs: Sequence[str], asked: int | None
) -> Size:
    on_cpu = shard.platform == "cpu"
    fewest = _CPU_FEWEST if on_cpu else _GPU_FEWEST
    if asked is not None or is_symbolic(*sizes.values()):
        return min_dim(asked or 2 * fewest, count)

    # The bytes for each token: what the body holds, and what the loop copies in and out.
    held = 4 * body.floats_held(shard, body.derivatives)
    rows = [name for name in (*inputs, *body.results) if body.is_per_token(name)]
    copied = 4 * sum(_length(body, name, sizes) for name in rows)
    totals = [name for name in body.results if not body.is_per_token(name)]
    # A single chunk needs no copy of its tokens, and no f32 total for a narrower result.
    narrow = [name for name in totals if body.results[name].itemsize < 4]
    spared = 4 * sum(_length(body, name, sizes) for name in narrow)
    if count * held <= spared:
        return count

    budget = _CPU_BYTES if on_cpu else _GPU_BYTES
    size = count if count * held <= budget else max(budget // max(held, copied), 1)
    # Plain JAX may hold everything in 16 bits. A part of it in f32 takes no more room, unless the
    # copies outweigh what is saved. On a CPU they also take too long.
    if copied < held or (copied < 2 * held and not on_cpu):
        parts = 3 if 2 * copied < held else 4
        size = min(size, max(-(-count // parts), fewest))
    if _TILE < size < count:  # Whole tiles of the products, shared evenly among the chunks.
        chunks = -(-count // (size - size % _TILE))
        size = -(-count // (_TILE * chunks)) * _TILE
    return min(size, count)


def packing_pays(body: Body, shard: Shard, sizes: Sizes, inputs: Sequence[str]) -> bool:
    """Whether to move the kept tokens together, so that the others take no chunks."""
    if shard.platform != "cpu":  # A GPU would have to wait for the host to count them.
        return False
    if is_symbolic(*sizes.values()):
        return True
    # Moving a row as long as the vocabulary costs about as much as the work on it.
    rows = [name for name in (*inputs, *body.results) if body.is_per_token(name)]
    return all(_length(body, name, sizes) < sizes[VOCABULARY] for name in rows)


def _length(body: Body, name: str, sizes: Sizes) -> int:
    """The elements of an array, or of one token's row of it."""
    return math.prod(sizes[axis] for axis in body.axes[name] if axis != TOKENS)

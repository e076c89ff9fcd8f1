"""How the loop cuts the tokens into chunks."""

import math
from collections.abc import Sequence

from jaxlp._core.arithmetic import ceil_div
from jaxlp._core.jax_internals.tracing import min_dim
from jaxlp._core.loop.body import TOKENS, VOCABULARY
from jaxlp._core.loop.passes import Pass
from jaxlp._core.sharding.signature import Shard, Sizes
from jaxlp._core.types import Size, is_symbolic

# Each chunk reads and writes the f32 totals. On a GPU that takes as long as the products of about
# 300 tokens, so chunks have to be several thousand.
_GPU_BYTES = 3 * 2**29
_CPU_BYTES = 208 * 2**20
# With fewer tokens than these, matrix products wait for memory.
_GPU_FEWEST = 512
_CPU_FEWEST = 256
# Where a token's own rows outweigh its logits, larger chunks only make larger copies.
_CPU_COPIED_BYTES = 16 * 2**20
# Without a head to read for each chunk, small chunks cost little and stay in the cache.
_SHARE_WITHOUT_A_HEAD = 8
_TILE = 128
# To skip tokens, a GPU and its host wait for each other once. That is lost in a pass whose
# products have this many multiplications each, and so take about two milliseconds together.
GPU_PACKING_WORK = 2**38
# The loops that a GPU chooses from. Each is one more copy of the body to compile.
GPU_MOST_LOOPS = 8


def choose_chunk_size(
    work: Pass,
    shard: Shard,
    sizes: Sizes,
    count: Size,
    inputs: Sequence[str],
    asked: Size | None,
    row_totals: Sequence[str] = (),
) -> Size:
    """`row_totals` are per-token results that each chunk sums in f32, over examples."""
    on_cpu = shard.platform == "cpu"
    fewest = _CPU_FEWEST if on_cpu else _GPU_FEWEST
    if asked is not None or is_symbolic(*sizes.values()):
        return min_dim(asked or 2 * fewest, count)

    # The bytes for each token: what the body holds, and what the loop copies in and out.
    held = 4 * (work.floats_held(shard) + sum(_length(work, name, sizes) for name in row_totals))
    rows = [name for name in (*inputs, *work.results) if work.is_per_token(name)]
    copied = 4 * sum(_length(work, name, sizes) for name in rows)
    totals = [name for name in work.results if not work.is_per_token(name)]
    # A single chunk needs no copy of its tokens, and no f32 total for a narrower result.
    narrow = [name for name in totals if work.results[name].itemsize < 4]
    spared = 4 * sum(_length(work, name, sizes) for name in narrow)
    if count * held <= spared:
        return count

    budget = _CPU_BYTES if on_cpu else _GPU_BYTES
    if all(work.is_per_token(name) for name in inputs if VOCABULARY in work.axes[name]):
        budget //= _SHARE_WITHOUT_A_HEAD
    size = count if count * held <= budget else max(budget // max(held, copied), 1)
    # Plain JAX may hold everything in 16 bits. A part of it in f32 takes no more room, unless the
    # copies outweigh what is saved. On a CPU they also take too long.
    if copied < held or (copied < 2 * held and not on_cpu):
        parts = 3 if 2 * copied < held else 4
        size = min(size, max(ceil_div(count, parts), fewest))
    if on_cpu and size < count and copied > 4 * sizes[VOCABULARY] and copied >= held:
        size = min(size, max(_CPU_COPIED_BYTES // copied, fewest))
    if _TILE < size < count:  # Whole tiles of the products, shared evenly among the chunks.
        chunks = ceil_div(count, size - size % _TILE)
        size = ceil_div(count, _TILE * chunks) * _TILE
    return min(size, count)


def packing_pays(
    work: Pass, shard: Shard, sizes: Sizes, inputs: Sequence[str], count: Size
) -> bool:
    """Whether to move the kept tokens together, so that the others take no chunks."""
    if shard.platform is None or not work.underived.body.may_ignore:
        return False
    if is_symbolic(*sizes.values()):
        return shard.platform == "cpu"
    # A token meets each element of the largest shared input, such as a head, a few times.
    largest = max((_length(work, n, sizes) for n in inputs if not work.is_per_token(n)), default=0)
    if shard.platform == "cuda" and count * largest < GPU_PACKING_WORK:
        return False

    def is_short(name: str) -> bool:
        return not work.is_per_token(name) or _length(work, name, sizes) < sizes[VOCABULARY]

    # A long row takes about as long to move as to work on. One that is only read may still pay.
    cheap_inputs = all(is_short(n) or 64 * _length(work, n, sizes) <= largest for n in inputs)
    return cheap_inputs and all(map(is_short, work.results))


def shorter_loops(count: int, size: int) -> list[tuple[int, int]]:
    """The number and size of chunks in each loop that a GPU has for fewer than `count` tokens.

    They are evenly spaced, and ascend. Sizes are few, since XLA tunes the products of each.
    """
    chunks = ceil_div(count, size)
    shares = range(1, GPU_MOST_LOOPS)
    loops = {(ceil_div(chunks * share, GPU_MOST_LOOPS), size) for share in shares}
    # Few chunks leave long steps. A smaller last chunk would do too, but outside a loop XLA may
    # give its product an f32 head of its own.
    if chunks + 2 <= GPU_MOST_LOOPS and size >= 2 * _GPU_FEWEST:
        half = ceil_div(size, 2 * _TILE) * _TILE
        loops |= {(1, half), (3, half)}
    return sorted((loop for loop in loops if math.prod(loop) < count), key=math.prod)


def _length(work: Pass, name: str, sizes: Sizes) -> int:
    """The elements of an array, or of one token's row of it."""
    return math.prod(sizes[axis] for axis in work.axes[name] if axis != TOKENS)

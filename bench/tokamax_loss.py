"""Tokamax's linear loss as a peer. It has gradients, but no forward mode.

It is imported when a peer is first called, so that without it the peer is recorded as missing.
"""

import functools

import jax
import jax.numpy as jnp

from bench.linear_in_jax import PEERS_CHUNK_SIZE, Loss, in_f32

# The most tokens and the classes of a chunk. No other size was faster than its default on a CPU.
_DEFAULT_CHUNK = 1024, 2048
_LARGE_CHUNK = PEERS_CHUNK_SIZE["cuda"], 16384


def _loss(
    hidden: jax.Array,
    head: jax.Array,
    labels: jax.Array,
    any_ignored: bool,
    chunk: tuple[int, int] | None = None,
) -> jax.Array:
    from tokamax import linear_softmax_cross_entropy_loss
    from tokamax._src.ops.linear_softmax_cross_entropy_loss import chunked_xla

    implementation = "xla"
    if chunk is not None:  # It would pad fewer tokens to a whole chunk.
        sizes = chunked_xla.Config(b_block_size=min(chunk[0], len(hidden)), v_block_size=chunk[1])
        implementation = chunked_xla.ChunkedXlaLinearSoftmaxCrossEntropyLoss(config=sizes)
    loss = functools.partial(
        linear_softmax_cross_entropy_loss, hidden, labels, head.T, implementation=[implementation]
    )
    if not any_ignored:
        return loss(reduction="mean")
    return loss(reduction="none").mean(dtype=jnp.float32, where=labels >= 0)


def losses(device: str, any_ignored: bool) -> dict[str, Loss]:
    """The contenders on "cpu" or "cuda", by name."""
    loss = functools.partial(_loss, any_ignored=any_ignored)
    found: dict[str, Loss] = {
        "Tokamax": loss,
        "Tokamax in chunks": functools.partial(loss, chunk=_DEFAULT_CHUNK),
    }
    if device == "cuda":
        return found | {"Tokamax in large chunks": functools.partial(loss, chunk=_LARGE_CHUNK)}
    return found | {"Tokamax in f32": in_f32(loss)}

"""How quantized.bin was made. It is stored data: never replace it.

It ran on jaxlp 0.4.0, with jax 0.10.2 and flatbuffers:

    python -m tests.stored.version3.make_quantized
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxlp
from tests.stored.version3.make_generating import save

SHAPE, GRID, RANK = (40, 6), (40, 2), 2
IDS, OFFSETS, MAX_NORM = np.int32([3, 39, 0, 3, 17]), np.int32([0, 2, 5]), 1.5


def quantized(logits, weights):
    """It reads the head as a table too, with each kernel that takes a quantized one."""

    def bags(weights, **options):
        return jaxlp.embedding_bag(logits.head, IDS, OFFSETS, weights=weights, **options)

    rows = jaxlp.embedding(logits.head, IDS), bags(None, mode="max", max_norm=MAX_NORM)
    derivatives = *jax.jvp(bags, [weights], [weights]), jax.grad(lambda w: bags(w).sum())(weights)
    return logits.dense(), *rows, *derivatives


def main():
    jax.config.update("jax_traceback_in_locations_limit", 0)  # No source paths in the bytes.
    head = jaxlp.Quantized(jnp.zeros(SHAPE, jnp.int4), jnp.zeros(GRID), jnp.zeros(GRID, jnp.int4))
    low_rank = jnp.zeros((3, RANK)), jnp.zeros((SHAPE[0], RANK))
    save(quantized, (jaxlp.Logits(jnp.zeros((3, SHAPE[1])), head, low_rank=low_rank), jnp.zeros(5)))


if __name__ == "__main__":
    main()

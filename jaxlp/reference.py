"""What each function means, in plain `jax.numpy`. It favours clarity over time and memory."""

from jaxlp._loss.reference import cross_entropy, divergence, linear_cross_entropy, log_probs, top_k
from jaxlp._rows.reference import add_rows, embedding, embedding_bag, take_rows

__all__ = [
    "add_rows",
    "cross_entropy",
    "divergence",
    "embedding",
    "embedding_bag",
    "linear_cross_entropy",
    "log_probs",
    "take_rows",
    "top_k",
]

"""What each function means, in plain `jax.numpy`. It favours clarity over time and memory."""

from jaxlp._loss.reference import cross_entropy, divergence, linear_cross_entropy, log_probs, top_k
from jaxlp._rows.reference import add_rows, embedding, embedding_bag, set_rows, take_rows
from jaxlp._rows.reference_tables import TableSet

__all__ = [
    "TableSet",
    "add_rows",
    "cross_entropy",
    "divergence",
    "embedding",
    "embedding_bag",
    "linear_cross_entropy",
    "log_probs",
    "set_rows",
    "take_rows",
    "top_k",
]

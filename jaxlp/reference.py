"""What each function means, in plain `jax.numpy`. It favours clarity over time and memory."""

from jaxlp._loss.reference import cross_entropy, linear_cross_entropy
from jaxlp._rows.reference import add_rows, embedding, embedding_bag, set_rows, take_rows
from jaxlp._rows.reference_tables import TableSet

__all__ = [
    "TableSet",
    "add_rows",
    "cross_entropy",
    "embedding",
    "embedding_bag",
    "linear_cross_entropy",
    "set_rows",
    "take_rows",
]

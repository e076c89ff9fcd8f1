"""The specification of jaxlp's functions and `TableSet`, in plain `jax.numpy`.

Each name here takes the same arguments as its namesake in `jaxlp`, and runs no kernel. Use one to
check a result. They hold all the logits and the whole of a split table, so they are not meant for
training.

Example:
  >>> logits, labels = jnp.array([[2.0, 0.0, 0.0]]), jnp.array([0])
  >>> print(f"{jaxlp.reference.cross_entropy(logits, labels):.4f}")
  0.2395
"""

from jaxlp._loss.reference import (
    cross_entropy,
    divergence,
    fisher_product,
    linear_cross_entropy,
    log_probs,
    map_logits,
    top_k,
)
from jaxlp._loss.reference_sample import sample
from jaxlp._rows.reference import add_rows, embedding, embedding_bag, set_rows, take_rows
from jaxlp._rows.reference_quantized import quantize
from jaxlp._rows.reference_tables import TableSet

__all__ = [
    "TableSet",
    "add_rows",
    "cross_entropy",
    "divergence",
    "embedding",
    "embedding_bag",
    "fisher_product",
    "linear_cross_entropy",
    "log_probs",
    "map_logits",
    "quantize",
    "sample",
    "set_rows",
    "take_rows",
    "top_k",
]

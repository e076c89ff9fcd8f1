"""Low-precision embedding and cross-entropy kernels for JAX."""

from jaxlp import reference, testing
from jaxlp._cross_entropy import cross_entropy
from jaxlp._embedding import embedding
from jaxlp._embedding_bag import embedding_bag
from jaxlp._linear_cross_entropy import linear_cross_entropy
from jaxlp._primitives.backends import export_checks
from jaxlp._sparse import add_rows, take_rows

__all__ = [
    "add_rows",
    "cross_entropy",
    "embedding",
    "embedding_bag",
    "export_checks",
    "linear_cross_entropy",
    "reference",
    "take_rows",
    "testing",
]

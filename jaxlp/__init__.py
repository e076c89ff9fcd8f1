"""Low-precision embedding and cross-entropy kernels for JAX."""

from jaxlp import reference, testing
from jaxlp._cross_entropy import cross_entropy
from jaxlp._embedding import embedding
from jaxlp._primitives.backends import export_checks

__all__ = ["cross_entropy", "embedding", "export_checks", "reference", "testing"]

"""Low-precision embedding and cross-entropy kernels for JAX."""

import importlib.util
import types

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


def __getattr__(name: str) -> types.ModuleType:
    """Imports the Flax layers, and so Flax, on first use."""
    if name not in ("linen", "nnx"):
        raise AttributeError(f"module 'jaxlp' has no attribute {name!r}")
    if importlib.util.find_spec("flax") is None:
        raise ImportError(f"jaxlp.{name} needs Flax: pip install flax")
    return importlib.import_module(f"jaxlp.{name}")

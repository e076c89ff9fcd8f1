"""Low-precision embedding and cross-entropy kernels for JAX.

At a model's input, `embedding` and `embedding_bag` look up rows of a table. `TableSet`,
`take_rows`, `add_rows` and `set_rows` train only the rows that a batch names.

At its output, `cross_entropy`, `log_probs`, `divergence`, `top_k` and `sample` take an array of
logits, or a `Logits` that stands for hidden states and a head. `linear_cross_entropy` is short for
the loss of such a `Logits`. `map_logits` does the same for a loss of your own, and `fisher_product`
gives the Gauss-Newton product. At either end, a `Quantized` stands for a frozen matrix in 8 or 4
bits.

All of them work under JAX's transformations, in forward and reverse mode. They compute in f32 and
round once. A mistake in a shape, dtype or option raises an error, and a bad id or label gives NaN.
"""

import importlib.util
import pkgutil
import types

# In a source folder, this finds the kernels that `pip install .` has put elsewhere.
__path__ = pkgutil.extend_path(__path__, __name__)

from jaxlp import optim, reference, testing
from jaxlp._core.backends import export_checks
from jaxlp._loss import (
    Aux,
    Logits,
    LogProbs,
    Sample,
    cross_entropy,
    divergence,
    fisher_product,
    linear_cross_entropy,
    log_probs,
    map_logits,
    sample,
    top_k,
)
from jaxlp._rows import (
    Bags,
    Quantized,
    Table,
    TableSet,
    add_rows,
    embedding,
    embedding_bag,
    quantize,
    set_rows,
    take_rows,
)

__version__ = "0.4.0"

__all__ = [
    "Aux",
    "Bags",
    "LogProbs",
    "Logits",
    "Quantized",
    "Sample",
    "Table",
    "TableSet",
    "add_rows",
    "cross_entropy",
    "divergence",
    "embedding",
    "embedding_bag",
    "export_checks",
    "fisher_product",
    "linear_cross_entropy",
    "log_probs",
    "map_logits",
    "optim",
    "quantize",
    "reference",
    "sample",
    "set_rows",
    "take_rows",
    "testing",
    "top_k",
]


def __getattr__(name: str) -> types.ModuleType:
    """Imports the Flax layers, and so Flax, on first use."""
    if name not in ("linen", "nnx"):
        raise AttributeError(f"module 'jaxlp' has no attribute {name!r}")
    if importlib.util.find_spec("flax") is None:
        raise ImportError(f"jaxlp.{name} needs Flax: pip install flax")
    return importlib.import_module(f"jaxlp.{name}")

"""The same functions in plain `jax.numpy`: the same arguments and meaning, and no custom calls."""

from jaxlp import _cross_entropy, _embedding, _embedding_bag, _linear_cross_entropy, _sparse
from jaxlp._route import without_kernels

__all__ = [
    "add_rows",
    "cross_entropy",
    "embedding",
    "embedding_bag",
    "linear_cross_entropy",
    "take_rows",
]

add_rows = without_kernels(_sparse.add_rows)
cross_entropy = without_kernels(_cross_entropy.cross_entropy)
embedding = without_kernels(_embedding.embedding)
embedding_bag = without_kernels(_embedding_bag.embedding_bag)
linear_cross_entropy = without_kernels(_linear_cross_entropy.linear_cross_entropy)
take_rows = without_kernels(_sparse.take_rows)

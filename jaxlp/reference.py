"""The same functions in plain `jax.numpy`: the same arguments and meaning, and no custom calls."""

from jaxlp import _cross_entropy, _embedding, _route

__all__ = ["cross_entropy", "embedding"]

cross_entropy = _route.without_kernels(_cross_entropy.cross_entropy)
embedding = _route.without_kernels(_embedding.embedding)

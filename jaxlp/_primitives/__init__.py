"""The kernels as JAX primitives, with their differentiation and batching rules."""

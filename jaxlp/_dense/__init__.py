"""What the kernels compute, in `jax.numpy`. See cc/*/args.h for the definitions.

This serves `jaxlp.reference`, platforms without kernels, and the second derivatives of the loss.
"""

"""Every use of JAX's internals, which any release may change.

tests/operations/jax_internals_test.py has a test for each function here.
"""

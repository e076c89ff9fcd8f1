"""The tests that every build of the kernels must pass. tests/variants_test.py repeats them."""

"""The AVX-512 kernels on any x86-64 CPU. `make test-avx512` builds them and runs these."""

"""Evidence for the CUDA kernels that needs no GPU. `make test-cuda` builds what these use."""

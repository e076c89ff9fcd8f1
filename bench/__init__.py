"""Benchmarks against PyTorch and plain JAX. See docs/performance.md."""

import os

# PyTorch's best setting on the CPU. It reads this once, on import.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Quiets the profiler that counts its bytes.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The libraries share the GPU.

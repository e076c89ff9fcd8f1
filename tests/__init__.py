"""Sets up JAX for the suite, before any test imports it.

JAXLP_TEST_EMULATOR may name a module that stands in for the CPU kernels: the CUDA sources on their
emulator, or the build whose AVX-512 is emulated. JAXLP_TEST_CUDA may name a CUDA module, such as
the one that `make test-cuda` builds for every card.
"""

import gc
import importlib.util
import os
import sys

import jax

gc.set_threshold(50_000)  # Tracing makes many objects that soon die without a collection.
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # Reruns share the cache.
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
os.environ.setdefault("JAXLP_CPU_PRODUCTS", "jaxlp")  # The default depends on the CPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test processes share the GPU.

for name, variable in {"_cpu": "JAXLP_TEST_EMULATOR", "_cuda": "JAXLP_TEST_CUDA"}.items():
    if path := os.environ.get(variable):
        spec = importlib.util.spec_from_file_location(f"jaxlp.{name}", path)
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])

from jaxlp._loss import on_rows  # noqa: E402  It loads the kernels.

# On a GPU, small cases have to reach the kernels too.
FEW_CLASSES, on_rows.FEW_CLASSES = on_rows.FEW_CLASSES, 0

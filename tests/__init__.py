"""Sets up JAX for the suite, before any test imports it.

JAXLP_TEST_EMULATOR may name a module that stands in for the CPU kernels: the CUDA sources on their
emulator, or the build whose AVX-512 is emulated.
"""

import importlib.util
import os
import sys

import jax

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # Reruns share the cache.
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
os.environ.setdefault("JAXLP_CPU_PRODUCTS", "jaxlp")  # The default depends on the CPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test processes share the GPU.

if emulator := os.environ.get("JAXLP_TEST_EMULATOR"):
    spec = importlib.util.spec_from_file_location("jaxlp._cpu", emulator)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])

"""Loads the compiled kernels and registers them with XLA."""

import functools
import hashlib
import importlib
import importlib.util
import os
import pathlib
import re
import warnings
from types import ModuleType

import jax
import jaxlib.version

REBUILD_WITH_CUDA = "JAXLP_CUDA=pypi pip install --force-reinstall --no-deps --no-cache-dir ."

# jaxlp uses private parts of JAX, which any release may change.
OLDEST_JAX = "0.10.2"
NEWEST_TESTED_JAX = "0.12.2"

_PACKAGE = pathlib.Path(__file__).parent.parent


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _check_jax(version: str) -> None:
    if _release(version) < _release(OLDEST_JAX):
        raise ImportError(f"jaxlp needs jax {OLDEST_JAX} or later, but found {version}.")
    if _release(version) > _release(NEWEST_TESTED_JAX):
        warnings.warn(
            f"jaxlp has been tested with jax {OLDEST_JAX} to {NEWEST_TESTED_JAX}, but not with "
            f"{version}. If it fails, upgrade jaxlp or install 'jax<={NEWEST_TESTED_JAX}'.",
            RuntimeWarning,
            stacklevel=2,
        )


def _load(name: str, platform: str) -> ModuleType:
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"jaxlp was imported from {_PACKAGE}, but its kernels have not been built for this "
            "Python. Run `pip install .` or `make kernels` in its source folder."
        ) from error
    # XLA would otherwise fail at the first operation, with a message that does not name jaxlp.
    built = module.built_with_jaxlib
    installed = jaxlib.version.__version__
    if _release(built) > _release(installed):
        raise ImportError(
            f"jaxlp was built with jaxlib {built} and cannot run on the older {installed}. "
            "Reinstall jaxlp, or upgrade jaxlib."
        )
    for target, handler in module.handlers.items():
        jax.ffi.register_ffi_target(target, handler, platform=platform)
    return module


_check_jax(jax.__version__)
cpu = _load("jaxlp._cpu", "cpu")
cuda = _load("jaxlp._cuda", "CUDA") if importlib.util.find_spec("jaxlp._cuda") else None


def _choose_cpu_products() -> str:
    """From jaxlib 0.12 on, XLA gives all three bf16 products to AMX. jaxlp has no such code."""
    has_amx = cpu.variant == "avx512_bf16" and cpu.has_amx
    xla_has_amx = has_amx and _release(jaxlib.version.__version__) >= [0, 12]
    chosen = os.environ.get("JAXLP_CPU_PRODUCTS") or ("xla" if xla_has_amx else "jaxlp")
    if chosen not in ("jaxlp", "xla"):
        raise ImportError(f"JAXLP_CPU_PRODUCTS is {chosen!r}; it must be 'jaxlp' or 'xla'")
    return chosen


cpu_products = _choose_cpu_products()


def has_code_for(architectures: str, compute_capability: str) -> bool:
    """Whether a build for these architectures, in CMake's notation, runs on a card."""
    card = int(compute_capability.replace(".", ""))
    listed = re.findall(r"(\d+)[af]?(-real)?", architectures)
    for number, machine_code_only in listed:
        same_generation = int(number) // 10 == card // 10
        if int(number) <= card and (same_generation or not machine_code_only):
            return True
    return not listed  # Such as "native".


@functools.cache
def build_digest() -> str:
    """Changes with any of jaxlp's code, and with the instruction set and products in use."""
    modules = [pathlib.Path(str(module.__file__)) for module in (cpu, cuda) if module]
    digest = hashlib.sha256(f"{cpu.variant} {cpu_products}".encode())
    for path in [*sorted(_PACKAGE.rglob("*.py")), *modules]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """Returns the `disabled_checks` that `jax.export.export` needs for a function that uses jaxlp.

    The process that runs the exported function must import jaxlp.
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in cpu.handlers]

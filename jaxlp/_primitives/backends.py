"""Loads the compiled kernels, registers them with XLA, and calls them."""

import importlib
import importlib.util
import re
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import jax
import jaxlib.version
from jax import Array

from jaxlp import _types

REBUILD_WITH_CUDA = "JAXLP_CUDA=pypi pip install --force-reinstall --no-deps --no-cache-dir ."

Type = tuple[Sequence[Any], Any]  # A shape and a dtype.


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


def _load(name: str, platform: str) -> ModuleType:
    module = importlib.import_module(name)
    # XLA would otherwise fail at the first operation, with a message that does not name jaxlp.
    built, installed = module.built_with_jaxlib, jaxlib.version.__version__
    if _release(built) > _release(installed):
        raise ImportError(
            f"jaxlp was built with jaxlib {built} and cannot run on the older {installed}. "
            "Reinstall jaxlp, or upgrade jaxlib."
        )
    for target, handler in module.handlers.items():
        jax.ffi.register_ffi_target(target, handler, platform=platform)
    return module


cpu = _load("jaxlp._cpu", "cpu")
cuda = _load("jaxlp._cuda", "CUDA") if importlib.util.find_spec("jaxlp._cuda") else None


def call(
    kernel: str,
    operands: Sequence[Array],
    results: Sequence[Type],
    scratch: Sequence[Type] = (),
    aliases: Mapping[int, int] | None = None,
    **attributes: Any,
) -> list[Array]:
    """The custom call. cc/ffi/decode_*.h says what each kernel takes."""
    types = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in (*results, *scratch)]
    run = jax.ffi.ffi_call(f"jaxlp_{kernel}", types, input_output_aliases=dict(aliases or {}))
    varying = _types.varying_axes(*operands)  # `ffi_call` does not pass these on.
    return [_types.varying_over(varying, x) for x in run(*operands, **attributes)[: len(results)]]


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """Returns the `disabled_checks` that `jax.export.export` needs for a function that uses jaxlp.

    The process that runs the exported function must import jaxlp.
    """
    return [jax.export.DisabledSafetyCheck.custom_call(target) for target in cpu.handlers]

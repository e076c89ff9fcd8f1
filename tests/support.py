"""What the test files share."""

import contextlib
import functools
import gc
import os
import pathlib
import re
import subprocess
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import parameterized
from jax.experimental.compilation_cache import compilation_cache

import jaxlp
from jaxlp._core import backends
from jaxlp.testing import assert_accurate
from tests import compiler
from tests.allowances import ALLOWANCES

ROOT = pathlib.Path(__file__).parent.parent
BF16, F16, F32 = (np.dtype(dtype) for dtype in (jnp.bfloat16, jnp.float16, jnp.float32))
DTYPES = (BF16, F16, F32)
APIS = (jaxlp, jaxlp.reference)
ON_EMULATOR = backends.cpu.variant == "emulator"
# The tests that each back end has to pass.
KERNEL_TESTS = ("tests/loss", "tests/rows", "tests/stored", "tests/operations/handlers_test.py")


def product_kernels():
    """Where there is no such kernel, XLA multiplies."""
    on_cpu = jax.default_backend() == "cpu"
    chosen = backends.cpu_products == "jaxlp" and "jaxlp_head_product" in backends.cpu.handlers
    return {"head_product"} if on_cpu and chosen else set()


def kernels_in(program):
    """The jaxlp custom calls in the text of a lowered or compiled program, without the prefix.

    The CPU's own form of a kernel, which differs only in its scratch, counts as that kernel.
    """
    targets = re.findall(r'(?:custom_call @|custom_call_target=")jaxlp_(\w+)', program)
    return {target.removesuffix("_on_cpu") for target in targets}


def kernel_jobs(program):
    """The same, where a kernel that also finds something else counts as the one that does not."""
    return {name.partition("_with_")[0] for name in kernels_in(program)}


def run(*command, **environment):
    """Runs a program in the source folder."""
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "timeout": 1800,
    }
    return subprocess.run([*map(str, command)], cwd=ROOT, env=environment, **options)


@contextlib.contextmanager
def configured(**settings):
    before = {name: jax.config.values[f"jax_{name}"] for name in settings}
    try:
        for name, value in settings.items():
            jax.config.update(f"jax_{name}", value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(f"jax_{name}", value)


@contextlib.contextmanager
def compilation_cache_in(folder):
    """With None, there is no persistent cache."""
    try:
        with configured(compilation_cache_dir=folder):
            compilation_cache.reset_cache()
            yield
    finally:
        compilation_cache.reset_cache()


@contextlib.contextmanager
def compilations():
    """Gives a list that gets an entry for each program that is compiled or loaded."""
    events = []

    def listener(event, _, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def with_dtypes(*cases):
    """Parameterizes a test over `(dtype, *case)`, or over the dtypes alone."""
    return parameterized.parameters(*((d, *case) for d in DTYPES for case in cases or [()]))


def with_seeds(on_kernels, on_reference):
    """Parameterizes a test over `(seed, api)`, with so many seeds for each."""
    apis = on_kernels * [jaxlp] + on_reference * [jaxlp.reference]
    return parameterized.parameters(*enumerate(apis))


class TestCase(parameterized.TestCase):
    optimized = False  # Whether XLA compiles as it does for users.

    def setUp(self):
        super().setUp()
        other_kernels = os.environ.get("JAXLP_TEST_EMULATOR") or os.environ.get("JAXLP_CPU_ISA")
        # The id shows a test's parameters.
        if other_kernels and re.search(r"jaxlp\.reference|'(reference|stand-ins)'", self.id()):
            self.skipTest("the reference runs no kernels")
        compiler.set_quick(not self.optimized and jax.default_backend() == "cpu")

    @property
    def seed(self):
        """From the test's name, so that no test depends on which others ran."""
        return zlib.crc32(f"{type(self).__name__}.{self._testMethodName}".encode())

    @functools.cached_property
    def rng(self):
        return np.random.default_rng(self.seed)

    def freeze_garbage(self):
        """The check for leaked tracers collects garbage often. It need not visit older objects."""
        gc.freeze()
        self.addCleanup(gc.unfreeze)

    def normal(self, shape, dtype=F32, mean=0.0, scale=1.0):
        return np.asarray(mean + scale * self.rng.standard_normal(shape)).astype(dtype)

    def integers(self, shape, limit):
        return np.asarray(self.rng.integers(0, limit, shape, np.int32))

    def uphill(self, gradient, dtype=F32):
        """A random tangent whose inner product with `gradient` does not cancel to nothing."""
        return self.normal(np.shape(gradient), dtype, mean=3 * np.sign(gradient))

    def run_kernels(self, kernels, function, *arguments):
        """Runs `function` under jit, and asserts that its program calls exactly these kernels."""
        lowered = jax.jit(function).lower(*arguments)
        self.assertEqual(kernels_in(lowered.as_text()), set(kernels))
        return lowered.compile()(*arguments)

    def assert_succeeds(self, *command, **environment):
        finished = run(*command, **environment)
        self.assertEqual(finished.returncode, 0, finished.stdout[-6000:])
        return finished.stdout

    def assert_close(self, actual, expected, *, dtype=None, allowance=None):
        if dtype is not None:
            self.assertEqual(actual.dtype, dtype)
        roundings = None if allowance is None else ALLOWANCES[allowance]
        assert_accurate(actual, np.asarray(expected, np.float64), roundings=roundings)

    def assert_product(self, actual, expected, dtype):
        """Products in `dtype` bound the accuracy, whatever type holds the result."""
        if dtype == F32:
            return self.assert_close(actual, expected)
        allowance = "products of a rounded gradient"
        self.assert_close(actual.astype(dtype), expected, allowance=allowance)

    def assert_same(self, actual, expected):
        """Exactly the same values, with NaN equal to NaN."""
        actual, expected = (np.asarray(x).astype(np.float64) for x in (actual, expected))
        np.testing.assert_array_equal(actual, expected, strict=True)

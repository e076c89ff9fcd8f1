"""What a check consists of, and how it is judged."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxlp._core.backends import export_checks
from jaxlp.testing import assert_accurate

# A stochastic rounding may go to the farther neighbour, which doubles the usual error.
STOCHASTIC_ROUNDINGS = 2.1


class Draw:
    """Random inputs, which are the same in every run."""

    def __init__(self) -> None:
        self._rng = np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 1, dtype: DTypeLike = jnp.bfloat16) -> np.ndarray:
        return (scale * self._rng.standard_normal(shape, np.float32)).astype(dtype)

    def factors(self, *shape: int) -> np.ndarray:
        return self._rng.uniform(0.5, 2, shape).astype(np.float32)

    def ids(self, *shape: int, below: int) -> np.ndarray:
        """The low ones repeat often, as words do."""
        return (below ** self._rng.random(shape) - 1).astype(np.int32)


class Trial(NamedTuple):
    """A program, its inputs, and what NumPy says that it returns."""

    program: Callable[..., Any]
    inputs: tuple[Any, ...]
    exact: Any
    roundings: float | None = None


def pulled_back(function: Callable[..., Array]) -> Callable[..., Array]:
    """Takes a cotangent and `function`'s arguments, and gives the gradient in the first of them."""

    def gradient(cotangent: Array, first: Array, *others: Array) -> Array:
        _, pull = jax.vjp(lambda first: function(first, *others), first)
        return pull(cotangent)[0]

    return gradient


class Check(NamedTuple):
    """A custom call, and a function that prepares a trial of it.

    Attributes:
      exported_on_cpu: on a CPU, only an exported function makes this call.
    """

    target: str
    prepare: Callable[[Draw], Trial]
    exported_on_cpu: bool = False

    @property
    def name(self) -> str:
        return f"{self.target} ({self.prepare.__name__.replace('_', ' ').strip()})"

    def run(self, device: jax.Device, on_kernels: bool) -> None:
        """Raises an `AssertionError` if a result is wrong, or did not come from the kernel."""
        trial = self.prepare(Draw())
        inputs = jax.device_put(trial.inputs, device)
        program = jax.jit(trial.program)
        if self.exported_on_cpu and device.platform == "cpu":
            export = jax.export.export(program, platforms=["cpu"], disabled_checks=export_checks())
            program = jax.jit(export(*inputs).call)
        compiled = program.lower(*inputs).compile()
        called = set(re.findall(r'custom_call_target="(jaxlp_\w+)"', compiled.as_text() or ""))
        if on_kernels and self.target not in called:
            raise AssertionError("The program does not make this custom call.")
        results = jax.tree.leaves(program(*inputs))  # On jax 0.10, `compiled` refuses int4.
        try:
            for actual, exact in zip(results, jax.tree.leaves(trial.exact), strict=True):
                _compare(np.asarray(actual), exact, trial.roundings)
        except AssertionError as error:
            if others := sorted(called - {self.target}):
                raise AssertionError(f"{error} It also calls {', '.join(others)}.") from error
            raise


def _compare(actual: np.ndarray, exact: np.ndarray, roundings: float | None) -> None:
    if actual.dtype.kind != "i":
        assert_accurate(actual, exact, roundings=roundings)
    elif wrong := np.count_nonzero(actual != exact):
        raise AssertionError(f"{wrong} of {actual.size} indices are wrong.")

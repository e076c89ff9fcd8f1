"""Runs functions in another process, so that a kernel's fault cannot stop the later checks.

A bad address ends a process on a CPU. On a GPU it makes every later call of that process fail.
"""

import faulthandler
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_HANG_SECONDS = 60


class Worker:
    """A process that is replaced after any error but an `AssertionError`."""

    def __init__(self) -> None:
        self._pool = _one_process()

    def call(self, function: Callable[..., _Result], *arguments: Any) -> _Result:
        try:
            return self._pool.submit(_ending_a_hang, _HANG_SECONDS, function, *arguments).result()
        except AssertionError:
            raise
        except Exception:
            self.close()
            self._pool = _one_process()
            raise

    def close(self) -> None:
        self._pool.shutdown()


def _one_process() -> ProcessPoolExecutor:
    # A fork has the very kernels that this process loaded. It is safe until JAX opens a device.
    return ProcessPoolExecutor(1, multiprocessing.get_context("fork"))


def _ending_a_hang(seconds: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
    # Each call restarts this timer. It stays set, since a process may also hang as it exits.
    faulthandler.dump_traceback_later(seconds, exit=True)
    return function(*arguments)

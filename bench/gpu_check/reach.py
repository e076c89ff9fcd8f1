"""A pytest plugin that fails a run unless its compiled programs name every CUDA custom call."""

import os
import pathlib
import re
import shutil
import tempfile
from typing import Any

import jax

_FOLDER = "JAXLP_TEST_PROGRAMS"  # The workers inherit it.
_WORKER = "PYTEST_XDIST_WORKER"


def pytest_configure() -> None:
    if _WORKER not in os.environ:
        os.environ[_FOLDER] = tempfile.mkdtemp()
    # JAX numbers its files from 0 in each process.
    jax.config.update("jax_dump_ir_to", os.path.join(os.environ[_FOLDER], str(os.getpid())))


def pytest_sessionfinish(session: Any) -> None:
    if _WORKER in os.environ:
        return
    from jaxlp._core import backends  # Only now, since the tests choose how it is imported.

    folder = pathlib.Path(os.environ[_FOLDER])
    reached = set()
    for program in folder.rglob("*.mlir"):
        reached |= set(re.findall(r"custom_call @(jaxlp_\w+)", program.read_text()))
    shutil.rmtree(folder)
    targets = set((backends.cuda or backends.cpu).handlers)
    print(f"\nThe tests reach {len(targets & reached)} of {len(targets)} custom calls.")
    if missed := sorted(targets - reached):
        print(f"FAILED to reach {', '.join(missed)}")
        session.exitstatus = 1

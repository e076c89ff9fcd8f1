"""A pytest plugin that reports each test as it ends, and leaves out those of an earlier call."""

import os
from typing import Any

from bench import progress

_NO_TESTS = 5  # pytest's exit status.


def _is_controller() -> bool:
    """It hears of every worker's tests."""
    return "PYTEST_XDIST_WORKER" not in os.environ


def pytest_collection_modifyitems(items: list[Any]) -> None:
    finished = progress.finished_earlier()
    items[:] = [item for item in items if item.nodeid not in finished]


def pytest_runtest_logstart(nodeid: str) -> None:
    if _is_controller():
        progress.note(progress.BEGUN, nodeid)


def pytest_runtest_logreport(report: Any) -> None:
    if not _is_controller():
        return
    if report.failed:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
    if report.when not in ("setup", "call"):  # Its teardown, or its worker's crash.
        progress.note(progress.FINISHED, report.nodeid)


def pytest_sessionfinish(session: Any) -> None:
    if session.exitstatus == _NO_TESTS and progress.finished_earlier():
        session.exitstatus = 0

"""Names the kernels under test, and adds `--share=1,3/6` to run two of six fixed shares."""

import zlib

from jaxlp._core import backends


def pytest_report_header():
    return f"CPU kernels: {backends.cpu.variant}"


def pytest_addoption(parser):
    parser.addoption("--share", default="1/1", metavar="I,J/N", help="run some of N shares")


def pytest_collection_modifyitems(config, items):
    listed, count = config.getoption("share").split("/")
    shares = [int(share) - 1 for share in listed.split(",")]
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % int(count) in shares]

"""`--share=1,3/6` runs the first and third of six fixed shares of the tests."""

import zlib


def pytest_addoption(parser):
    parser.addoption("--share", default="1/1", metavar="I,J/N", help="run some of N shares")


def pytest_collection_modifyitems(config, items):
    listed, count = config.getoption("share").split("/")
    shares = [int(share) - 1 for share in listed.split(",")]
    items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % int(count) in shares]
